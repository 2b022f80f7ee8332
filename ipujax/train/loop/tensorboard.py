"""The records of a TensorBoard event file: protocol buffers, each framed by its length and two checksums.

The libraries that write them import PyTorch or TensorFlow wherever one is installed, which takes seconds. The
numbers of the fields are those of TensorFlow's `event.proto` and `summary.proto`.
"""

import struct
import time
from collections.abc import Mapping

import google_crc32c
import numpy as np

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5  # the wire types
_STATUS_START = 1
_CHECKSUM_OFFSET = 0xA282EAD8


def opening(step: int) -> bytes:
    """Return a file's first records. They hide the events from `step` on of any earlier file."""
    file_version = _nested(3, b"brain.Event:2")
    session_log = _nested(7, _key(1, _VARINT) + _varint(_STATUS_START))
    return _event(0, file_version) + _event(step, session_log)


def scalars(step: int, metrics: Mapping[str, float]) -> bytes:
    """Return the record of a step's metrics."""
    with np.errstate(over="ignore"):
        values = [
            _nested(1, tag.encode()) + _key(2, _FIXED32) + np.array(value, "<f4").tobytes()
            for tag, value in metrics.items()
        ]
    summary = b"".join(_nested(1, value) for value in values)
    return _event(step, _nested(5, summary))


def _event(step: int, content: bytes) -> bytes:
    wall_time = _key(1, _FIXED64) + struct.pack("<d", time.time())
    event = wall_time + _key(2, _VARINT) + _varint(step) + content
    return _with_checksum(struct.pack("<Q", len(event))) + _with_checksum(event)


def _with_checksum(data: bytes) -> bytes:
    checksum = google_crc32c.value(data)
    rotated = checksum >> 15 | checksum << 17
    return data + struct.pack("<I", (rotated + _CHECKSUM_OFFSET) % 2**32)


def _nested(field: int, content: bytes) -> bytes:
    return _key(field, _BYTES) + _varint(len(content)) + content


def _key(field: int, wire_type: int) -> bytes:
    return _varint(field << 3 | wire_type)


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 128)
    return bytes([low + 128]) + _varint(rest) if rest else bytes([low])
