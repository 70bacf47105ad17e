"""Deterministic 64-bit hash keys for ids.

Each field salts its keys, so one lookup serves all fields at any batch size. With 100 million known
keys, the probability that a new key collides with one of them is 5e-12.
"""

import numpy as np
import pandas as pd
import pyarrow as pa

MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / golden ratio; odd, so invertible mod 2**64
SHIFTS = np.uint64(31), np.uint64(29)  # one per xorshift-multiply round of mix_bits
# Entry n masks the n low bytes of a 64-bit word.
_LOW_BYTE_MASKS = np.array([2 ** (8 * n_bytes) - 1 for n_bytes in range(9)], np.uint64)


def mix_bits(keys: np.ndarray) -> np.ndarray:
    """Apply a bijective xorshift-multiply hash to ``uint64`` keys in place, and return them."""
    for shift in SHIFTS:
        keys ^= keys >> shift
        keys *= MULTIPLIER
    return keys


def make_salts(namespaces: np.ndarray | int) -> np.ndarray:
    """Return a pseudorandom ``uint64`` salt for each field index or feature cross index."""
    return mix_bits(mix_bits(np.array(namespaces, np.uint64, ndmin=1) + MULTIPLIER))


def factorize_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Equal to ``pd.factorize``, but several times as fast on integers that rarely repeat.

    A vectorized sort finds the repeated keys. Only the rows that share their low bits with one of
    those enter a hash table.
    """
    sorted_keys = np.sort(keys)
    repeated_keys = sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
    if not len(repeated_keys):
        return np.arange(len(keys)), keys
    mask = 2 ** (len(keys).bit_length() + 1) - 1
    may_repeat = np.zeros(mask + 1, bool)
    may_repeat[repeated_keys & mask] = True
    rows = np.flatnonzero(may_repeat[keys & mask])
    row_codes = pd.factorize(keys[rows])[0]
    first_rows = rows[find_first_indices(row_codes)]
    is_first = np.ones(len(keys), bool)
    is_first[rows] = False
    is_first[first_rows] = True
    codes = is_first.cumsum() - 1
    codes[rows] = codes[first_rows][row_codes]
    return codes, keys[is_first]


def sort_codes(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted ``codes`` and their stable order. ``codes * len(codes)`` must fit 62 bits.

    Each code is packed with its index, since a vectorized sort is several times as fast as
    ``argsort`` or a hash table.
    """
    n_index_bits = len(codes).bit_length()
    packed = np.left_shift(codes, n_index_bits, dtype=np.int64)
    packed |= np.arange(len(codes))
    packed.sort()
    return packed >> n_index_bits, packed & (2**n_index_bits - 1)


def compact_codes(codes: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the codes renumbered consecutively from 0, and their cardinality."""
    sorted_codes, order = sort_codes(codes)
    compacted = np.zeros_like(order)
    compacted[order[1:]] = (sorted_codes[1:] != sorted_codes[:-1]).astype(np.int64).cumsum()
    return compacted, int(compacted[order[-1]]) + 1 if len(order) else 0


def find_first_indices(codes: np.ndarray) -> np.ndarray:
    """Return the first index of each code, for codes in order of first appearance."""
    is_first = np.ones(len(codes), bool)
    is_first[1:] = codes[1:] > np.maximum.accumulate(codes[:-1])
    return np.flatnonzero(is_first)


def hash_strings(strings: pa.Array, salt: np.ndarray) -> np.ndarray:
    """Hash a ``large_string`` array directly from its buffers, one 8-byte word at a time.

    ``strings`` is the concatenation of one block of ``block_size`` strings per entry of ``salt``.
    Return ``uint64`` keys of shape ``(len(salt), block_size)``.
    """
    if not len(strings):
        return np.empty((len(salt), 0), np.uint64)
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1, strings.offset * 8)
    n_bytes = offsets[-1] - offsets[0]
    padded_bytes = np.zeros(n_bytes + 8, np.uint8)
    if n_bytes:
        padded_bytes[:n_bytes] = np.frombuffer(data_buffer, np.uint8, n_bytes, offsets[0])
    # Overlapping view: entry i is the little-endian word that starts at byte i.
    words = np.ndarray(n_bytes + 1, "<u8", padded_bytes, strides=(1,))
    starts = offsets[:-1] - offsets[0]
    lengths = offsets[1:] - offsets[:-1]

    keys: np.ndarray = words[starts] & _LOW_BYTE_MASKS.take(lengths, mode="clip")
    keys += lengths.view(np.uint64) * MULTIPLIER

    # Every word after the first is hashed with its byte offset and added to the string's key.
    long_rows = np.flatnonzero(lengths > 8)
    if len(long_rows):
        n_tail_words = (lengths[long_rows] - 1) // 8
        tail_starts = n_tail_words.cumsum() - n_tail_words
        tail_rows = long_rows.repeat(n_tail_words)
        byte_offsets = 8 * (np.arange(len(tail_rows)) - tail_starts.repeat(n_tail_words) + 1)
        tail_words = words[starts[tail_rows] + byte_offsets]
        tail_words &= _LOW_BYTE_MASKS.take(lengths[tail_rows] - byte_offsets, mode="clip")
        tail_keys = mix_bits(mix_bits(tail_words + byte_offsets.view(np.uint64) * MULTIPLIER))
        keys[long_rows] += np.add.reduceat(tail_keys, tail_starts)
    return mix_bits(keys.reshape(len(salt), -1) + salt[:, None])
