"""``make gpu-report``: all that one GPU can tell about the CUDA path, in one run."""
