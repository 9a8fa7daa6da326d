"""The checksums that object stores speak, in their own base64."""

from __future__ import annotations

import base64
import hashlib
import zlib

ALGORITHMS = ("CRC32", "MD5", "SHA1", "SHA256")


def checksum(algorithm: str, data: memoryview) -> str:
    if algorithm == "CRC32":
        digest = zlib.crc32(data).to_bytes(4)
    else:
        digest = hashlib.new(algorithm.lower(), data, usedforsecurity=False).digest()
    return base64.b64encode(digest).decode()
