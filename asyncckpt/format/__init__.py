"""What a checkpoint is made of. Pure: no I/O, no threads, no import of torch."""
