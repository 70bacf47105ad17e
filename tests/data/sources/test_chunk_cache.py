"""The cache of factorized chunks."""

from contextlib import closing

import numpy as np
import pyarrow as pa

from skctr._data.sources.chunk_cache import ChunkCache
from skctr._data.sources.segment_file import SegmentFile


def test_each_value_is_computed_once_although_a_pass_stops_early():
    computed_indices = []

    def compute_chunk(index):
        computed_indices.append(index)
        return np.full(1000, index), pa.array([str(index)])

    with closing(SegmentFile()) as file:
        cache = ChunkCache(file, map(compute_chunk, range(3)), 3)
        next(iter(cache))[0][:] = -1  # a change to a yielded value is not stored
        assert computed_indices == [0]
        for _ in range(2):
            for index, (numbers, strings) in zip(range(3), cache, strict=True):
                np.testing.assert_array_equal(numbers, np.full(1000, index))
                assert numbers.flags.writeable
                assert strings.to_pylist() == [str(index)]
    assert computed_indices == [0, 1, 2]
