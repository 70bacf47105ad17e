"""The sort-based replacements of ``pd.factorize`` and ``argsort``."""

import numpy as np
import pandas as pd
import pytest

from skctr._hashing import factorize_keys, mix_bits, sort_codes


@pytest.mark.parametrize("dtype", [np.uint64, np.uint32, np.int64])
@pytest.mark.parametrize("n_keys", [0, 1, 2, 3000])
@pytest.mark.parametrize("cardinality", [1, 20, 10**5, 10**15])
def test_factorize_keys_equals_pandas(dtype, n_keys, cardinality):
    keys = np.random.default_rng(0).integers(cardinality, size=n_keys, dtype=np.uint64)
    keys = mix_bits(keys).astype(dtype)
    for actual, expected in zip(factorize_keys(keys), pd.factorize(keys), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("dtype", "cardinality"), [(np.int32, 2**31), (np.int64, 5)])
def test_sort_codes_equals_a_stable_argsort(dtype, cardinality):
    codes = np.random.default_rng(0).integers(cardinality, size=1000, dtype=dtype)
    sorted_codes, order = sort_codes(codes)
    np.testing.assert_array_equal(order, codes.argsort(kind="stable"))
    np.testing.assert_array_equal(sorted_codes, np.sort(codes))
