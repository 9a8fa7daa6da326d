"""What runs on each rank. A trial takes a ``Spec`` and returns its samples."""
