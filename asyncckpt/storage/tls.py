"""Reads many TLS records in one call, where Python's ``ssl`` returns one.

Each call gives up the GIL, and beside a busy loop waits 5 ms to get it back, for
16 KiB. OpenSSL's buffering filter loops until a large read is filled, so we put one
on the session. The handshake and its checks remain those of ``ssl``.
"""

from __future__ import annotations

import _ssl
import ctypes
import ssl
import sys
from ctypes import c_int, c_long, c_ulong, c_void_p
from functools import cache
from types import SimpleNamespace

_SET_SSL, _NO_CLOSE = 109, 0  # from OpenSSL's bio.h
_SIGNATURES = {
    "BIO_ctrl": (c_long, c_void_p, c_int, c_long, c_void_p),
    "BIO_f_buffer": (c_void_p,),
    "BIO_f_ssl": (c_void_p,),
    "BIO_free_all": (None, c_void_p),
    "BIO_new": (c_void_p, c_void_p),
    "BIO_push": (c_void_p, c_void_p, c_void_p),
    "BIO_read": (c_int, c_void_p, c_void_p, c_int),
    "ERR_clear_error": (None,),
    "OpenSSL_version_num": (c_ulong,),
    "SSL_get_fd": (c_int, c_void_p),
    "SSL_set_quiet_shutdown": (None, c_void_p, c_int),
}


class BulkReader:
    """Belongs to one blocking socket and one thread at a time. Close it first."""

    def __init__(self, openssl: SimpleNamespace, owner: object, session: int) -> None:
        self._openssl, self._session = openssl, session
        self._owner = owner  # frees the session when it goes
        records = openssl.BIO_new(openssl.BIO_f_ssl())
        self._chain = openssl.BIO_new(openssl.BIO_f_buffer())
        if not (records and self._chain):
            raise MemoryError
        openssl.BIO_ctrl(records, _SET_SSL, _NO_CLOSE, session)
        openssl.BIO_push(self._chain, records)

    @classmethod
    def of(cls, stream: object) -> BulkReader | None:
        """None unless this Python is laid out and linked as we expect."""
        owner = getattr(stream, "_sslobj", None)
        if not (isinstance(stream, ssl.SSLSocket) and owner and (lib := _openssl())):
            return None
        # CPython's object begins with the socket, the session and the context.
        fields = (c_void_p * 3).from_address(id(owner) + object.__basicsize__)
        session = fields[1]
        if not session or fields[2] != id(stream.context):
            return None
        if lib.SSL_get_fd(session) != stream.fileno():
            return None
        return cls(lib, owner, session)

    def read_into(self, out: memoryview) -> int:
        """Fill ``out``. After a 0, the socket's own read will say what is wrong.

        ``out`` must exceed the filter's 4 KiB, or that would keep bytes to itself.
        """
        start = ctypes.c_char.from_buffer(out)
        count = self._openssl.BIO_read(self._chain, ctypes.addressof(start), len(out))
        self._openssl.ERR_clear_error()
        return max(int(count), 0)

    def close(self) -> None:
        chain, self._chain = self._chain, None
        if chain:
            # Some versions would say goodbye here, on a socket that has been cut.
            self._openssl.SSL_set_quiet_shutdown(self._session, 1)
            self._openssl.BIO_free_all(chain)
            self._openssl.ERR_clear_error()


@cache
def _openssl() -> SimpleNamespace | None:
    """The very library that ``ssl`` uses. A static build does not show it."""
    path = getattr(_ssl, "__file__", None)
    is_known = sys.implementation.name == "cpython" and sys.version_info < (3, 14)
    if not (path and is_known and ssl.OPENSSL_VERSION.startswith("OpenSSL")):
        return None
    functions = SimpleNamespace()
    try:
        blocking, quick = ctypes.CDLL(path), ctypes.PyDLL(path)  # PyDLL keeps the GIL
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(blocking if name == "BIO_read" else quick, name)
            function.restype, function.argtypes = result, arguments
            setattr(functions, name, function)
    except (AttributeError, OSError):
        return None
    is_same = functions.OpenSSL_version_num() == ssl.OPENSSL_VERSION_NUMBER
    return functions if is_same else None
