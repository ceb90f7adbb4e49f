"""Encodes and decodes DAP's frames: a Content-Length header, and a JSON body."""

from __future__ import annotations

import json
import re
from typing import Any

Json = dict[str, Any]

MAX_EDITOR_FRAME_BYTES = 16 * 1024 * 1024
_MAX_HEADER_BYTES = 1024
_LENGTH = re.compile(rb"^content-length: *([0-9]{1,18}) *\r?$", re.IGNORECASE | re.MULTILINE)
_START = b"content-"


class FramingError(Exception):
    """The stream is not DAP, or breaks a size limit, so nothing more can be read from it."""


def encode(message: Json) -> bytes:
    return frame(json.dumps(message).encode())


def frame(body: bytes) -> bytes:
    return b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


class Decoder:
    """Owns the received bytes that do not yet make a whole frame."""

    def __init__(self, max_bytes: int = MAX_EDITOR_FRAME_BYTES) -> None:
        self.max_bytes = max_bytes
        self._buffer = bytearray()
        self._length: int | None = None

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_message(self) -> Json | None:
        """The next message, or None if more bytes are needed."""
        if self._length is None:
            self._length = self._read_header()
        if self._length is None or len(self._buffer) < self._length:
            return None
        body = bytes(self._buffer[: self._length])
        del self._buffer[: self._length]
        self._length = None
        try:
            message = json.loads(body)
        except (ValueError, RecursionError):
            raise FramingError("a frame is not JSON") from None
        if not isinstance(message, dict):
            raise FramingError("a frame is not a JSON object")
        return message

    def _read_header(self) -> int | None:
        # A web page can make a browser send HTTP here, and its headers would pass for DAP's.
        if not _START.startswith(bytes(self._buffer[: len(_START)]).lower()):
            raise FramingError("this is not the Debug Adapter Protocol")
        end = self._buffer.find(b"\r\n\r\n", 0, _MAX_HEADER_BYTES)
        if end < 0:
            if len(self._buffer) >= _MAX_HEADER_BYTES:
                raise FramingError("a header is too long")
            return None
        match = _LENGTH.search(bytes(self._buffer[:end]))
        if match is None:
            raise FramingError("a header has no Content-Length")
        if int(match[1]) > self.max_bytes:
            raise FramingError(f"a frame is over the limit of {self.max_bytes} bytes")
        del self._buffer[: end + 4]
        return int(match[1])
