"""Hashing of id strings."""

import pyarrow as pa

from skctr._hashing import hash_strings, make_salts


def test_keys_depend_only_on_the_full_string_and_the_salt():
    strings = ["", "\0", "\0\0", "é"] + [
        "x" * i + "y" + "x" * j for i in range(20) for j in range(20)
    ]
    array = pa.array(strings, pa.large_string())
    batch_keys = hash_strings(array, make_salts(0))[0]
    assert len(set(batch_keys)) == len(strings)
    assert batch_keys.tolist() == [
        hash_strings(array[i : i + 1], make_salts(0))[0, 0] for i in range(len(strings))
    ]
    assert not set(batch_keys) & set(hash_strings(array, make_salts(1))[0])
