"""A checksum of plain data that does not depend on how the data was serialized."""

import zlib
from typing import Any

import numpy as np


def compute_checksum(value: Any, running: int = 0) -> int:
    if isinstance(value, np.ndarray):
        running = compute_checksum([value.dtype.str, *value.shape], running)
        buffer = value.tobytes() if value.nbytes < 2**16 else np.ascontiguousarray(value).data
        return zlib.crc32(buffer, running)
    if isinstance(value, dict):
        value = [[key, value[key]] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        for item in value:
            running = compute_checksum(item, running)
        return zlib.crc32(b"]", running)
    return zlib.crc32(f"{value},".encode(errors="replace"), running)
