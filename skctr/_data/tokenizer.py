"""A vectorized Unicode tokenizer that returns token hashes instead of strings."""

import sys
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from skctr._hashing import mix_bits

# Character classes. SPACE separates tokens; an ALONE character is a single-character token.
SPACE, _LETTER, _DIGIT, SINGLE_CHARACTER = range(4)
# Scripts that are written without spaces between words.
UNSEGMENTED_SCRIPTS = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
)
# The first matching pattern gives the class. The default is SPACE.
_CLASS_PATTERNS = {
    SINGLE_CHARACTER: rf"[{UNSEGMENTED_SCRIPTS}\pS?!]",
    _DIGIT: r"\pN",
    _LETTER: r"[\pL\pM]",
}
N_CODE_POINTS = sys.maxunicode + 1
_CLASS_CACHE = np.full(N_CODE_POINTS, -1, np.int8)  # by code point; -1 until first classified
STEM_LENGTH = 4  # a token's stem is its prefix of this many characters
HASH_BASE = np.uint32(0x9E3779B1)  # of the polynomial hash; odd, so invertible mod 2**32


class Tokens(NamedTuple):
    """The tokens of a string array, in order. Each attribute has shape ``(n_tokens,)``."""

    rows: np.ndarray  # row index
    keys: np.ndarray  # hash of the token
    stems: np.ndarray  # hash of its first STEM_LENGTH characters

    def hash_rows(self, n_rows: int) -> np.ndarray:
        """Return a hash of each row's tokens that ignores their order, shape ``(n_rows,)``."""
        prefix_sums = np.append(np.uint64(0), self.keys.cumsum())
        return np.diff(prefix_sums[self.rows.searchsorted(np.arange(n_rows + 1))])


def tokenize(strings: pa.Array) -> Tokens:
    """Split strings into runs of letters and runs of digits, after NFKC and lowercasing.

    Each symbol, and each character of ``UNSEGMENTED_SCRIPTS``, is a separate token.
    """
    # A trailing space on each string stops tokens from spanning rows.
    padded = pc.binary_join_element_wise(
        strings, pa.scalar("", strings.type), pa.scalar(" ", strings.type)
    )
    normalized = pc.utf8_lower(pc.utf8_normalize(padded, "NFKC"))
    code_points = to_code_points(normalized)
    classes = classify_code_points(code_points)
    is_class_change = np.diff(classes, prepend=np.int8(SPACE)) != 0
    boundaries = np.flatnonzero(is_class_change | (classes == SINGLE_CHARACTER))
    is_token = classes[boundaries[:-1]] != SPACE
    starts = boundaries[:-1][is_token]
    stops = boundaries[1:][is_token]

    # hash = sum(code_points[i] * BASE ** (i - start + 2)) mod 2**32, which is a difference of two
    # prefix sums multiplied by BASE ** (1 - start).
    n_characters = len(code_points)
    powers = np.full(n_characters + 1, HASH_BASE).cumprod(dtype=np.uint32)
    prefix_sums = np.append(np.uint32(0), (code_points * powers[:-1]).cumsum(dtype=np.uint32))
    start_sums = prefix_sums[starts]
    inverse_powers = powers[n_characters - starts] * np.uint32(
        pow(int(HASH_BASE), -n_characters, 2**32)
    )

    def hash_spans(span_stops: np.ndarray) -> np.ndarray:
        return mix_bits(((prefix_sums[span_stops] - start_sums) * inverse_powers).astype(np.uint64))

    cumulative_token_counts = starts.searchsorted(pc.utf8_length(normalized).to_numpy().cumsum())
    return Tokens(
        rows=np.arange(len(strings)).repeat(np.diff(cumulative_token_counts, prepend=0)),
        keys=hash_spans(stops),
        stems=hash_spans(np.minimum(stops, starts + STEM_LENGTH)),
    )


def to_code_points(strings: pa.Array) -> np.ndarray:
    """Return the concatenated code points of all strings, as ``uint32``."""
    return np.frombuffer("".join(strings.to_pylist()).encode("utf-32-le"), np.uint32)


def classify_code_points(codes: np.ndarray) -> np.ndarray:
    """Return the character class of each code point, as ``int8``."""
    classes = _CLASS_CACHE.take(codes)
    if classes.min(initial=0) >= 0:
        return classes
    uncached = pd.unique(codes[classes < 0])
    characters = pa.array(map(chr, uncached.tolist()))
    matches = [
        pc.match_substring_regex(characters, pattern).to_numpy(zero_copy_only=False)
        for pattern in _CLASS_PATTERNS.values()
    ]
    _CLASS_CACHE[uncached] = np.select(matches, list(_CLASS_PATTERNS), SPACE)
    return _CLASS_CACHE.take(codes)
