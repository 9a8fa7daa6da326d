"""Drop-in support for trainers that run the loop themselves."""
