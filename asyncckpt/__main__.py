"""``python -m asyncckpt``."""

from asyncckpt.cli import main

if __name__ == "__main__":
    main()
