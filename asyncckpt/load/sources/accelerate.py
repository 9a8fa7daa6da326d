"""A reader that has yet to be written. It recognises nothing."""

from asyncckpt.load.sources.contents import Contents
from asyncckpt.load.sources.files import Files


def recognises(files: Files) -> bool:
    return False


def read(files: Files) -> Contents:
    raise NotImplementedError
