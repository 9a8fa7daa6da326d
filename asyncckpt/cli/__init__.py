"""The command line. Only ``diff`` and ``export`` import torch."""

from asyncckpt.cli.app import main

__all__ = ["main"]
