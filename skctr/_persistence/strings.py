"""An Arrow string array as two numpy arrays: the lengths, and the concatenated UTF-8 bytes."""

import numpy as np
import pyarrow as pa

from skctr._data.columns import STRING


def dump_strings(strings: pa.Array) -> list[np.ndarray]:
    _, offsets, data = strings.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    lengths = np.diff(offsets)
    return [
        lengths.astype(np.min_scalar_type(lengths.max(initial=0))),
        np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]],
    ]


def load_strings(lengths: np.ndarray, data: np.ndarray) -> pa.Array:
    offsets = np.append(0, lengths.cumsum(dtype=np.int64))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    strings = pa.Array.from_buffers(STRING, len(lengths), buffers)
    strings.validate(full=True)
    return strings
