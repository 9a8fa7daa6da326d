"""Runs the GPU checks without pytest: ``python -m tests.cuda``."""

import sys
import tempfile
import traceback

import torch

from tests.cuda.checks import CHECKS


def main():
    if not torch.cuda.is_available():
        return "torch finds no GPU."
    failed = 0
    for check in CHECKS:
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(torch.device("cuda", 0), folder)
                print("passed", check.__name__, flush=True)
            except Exception:
                failed += 1
                traceback.print_exc()
                print("FAILED", check.__name__, flush=True)
    print(f"{failed} of {len(CHECKS)} failed on {torch.cuda.get_device_name(0)}")
    return min(failed, 1)


if __name__ == "__main__":
    sys.exit(main())
