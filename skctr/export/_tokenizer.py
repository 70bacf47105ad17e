"""The tokenizer as an ONNX subgraph. Hashes are int64 values with the bits of the uint64 ones."""

from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from onnxscript import OpBuilder, ir

from skctr._data.tokenizer import (
    HASH_BASE,
    N_CODE_POINTS,
    SINGLE_CHARACTER,
    SPACE,
    STEM_LENGTH,
    classify_code_points,
    to_code_points,
)
from skctr._hashing import MULTIPLIER, SHIFTS
from skctr.export._operators import (
    find_nonzero,
    gather_constant,
    get_length,
    get_previous,
    map_keys,
    sum_segments,
)

_EXPONENT_RADIX = 2**11


class Tokens(NamedTuple):
    """The tokens of a text column, in order: each value is ``(n_tokens,)`` int64."""

    row_indices: ir.Value
    hashes: ir.Value
    stem_hashes: ir.Value


def shift_right(op: OpBuilder, hashes: ir.Value, n_bits: int) -> ir.Value:
    """Apply a logical right shift to int64 ``hashes``."""
    shifted = op.BitShift(op.Cast(hashes, to=ir.DataType.UINT64), n_bits, direction="RIGHT")
    return op.Cast(shifted, to=ir.DataType.INT64)


def mix_bits(op: OpBuilder, hashes: ir.Value) -> ir.Value:
    """Apply the hash finalizer ``skctr._hashing.mix_bits``."""
    for n_bits in SHIFTS:
        hashes = op.BitwiseXor(hashes, shift_right(op, hashes, int(n_bits)))
        hashes = op.Mul(hashes, int(MULTIPLIER.view(np.int64)))
    return hashes


def tokenize(op: OpBuilder, characters: ir.Value) -> Tokens:
    """Split ``(n, max_length)`` code points, padded with 0, into hashed lowercase tokens."""
    uppercase, lowercase, class_table = _build_character_tables()
    padded = op.Pad(characters, [0, 1, 0, 0])  # a leading separator keeps tokens within their row
    code_points = op.Reshape(op.Cast(padded, to=ir.DataType.INT64), [-1])
    case_offsets = map_keys(op, code_points, uppercase, lowercase - uppercase, 0)
    code_points = op.Add(code_points, case_offsets)

    classes = op.Cast(gather_constant(op, class_table, code_points), to=ir.DataType.INT64)
    is_in_token = op.Not(op.Equal(classes, SPACE))
    is_class_change = op.Not(op.Equal(classes, get_previous(op, classes)))
    is_start = op.And(is_in_token, op.Or(is_class_change, op.Equal(classes, SINGLE_CHARACTER)))
    character_indices, start_indices = find_nonzero(op, is_in_token), find_nonzero(op, is_start)
    start_counts = op.CumSum(op.Cast(is_start, to=ir.DataType.INT64), 0)
    token_indices = op.Sub(op.Gather(start_counts, character_indices), 1)
    offsets = op.Sub(character_indices, op.Gather(start_indices, token_indices))

    # Polynomial hash of a token: sum(code_point * BASE ** (offset + 2)) mod 2**32.
    powers = _compute_base_powers(op, op.Add(offsets, 2))
    terms = op.Mul(op.Gather(code_points, character_indices), powers)
    stem_terms = op.Where(op.Less(offsets, STEM_LENGTH), terms, 0)

    def hash_tokens(polynomial_terms: ir.Value) -> ir.Value:
        sums = sum_segments(op, polynomial_terms, token_indices, get_length(op, start_indices))
        return mix_bits(op, op.BitwiseAnd(sums, 2**32 - 1))

    row_indices = op.Div(start_indices, op.Shape(padded, start=1))
    return Tokens(row_indices, hash_tokens(terms), hash_tokens(stem_terms))


def _compute_base_powers(op: OpBuilder, exponents: ir.Value) -> ir.Value:
    """Return ``BASE ** exponents`` in the low 32 bits, with one lookup per exponent digit."""
    factors = []
    for digit_weight in (1, _EXPONENT_RADIX, _EXPONENT_RADIX**2):
        powers = [
            pow(int(HASH_BASE), digit_weight * digit, 2**32) for digit in range(_EXPONENT_RADIX)
        ]
        digits = op.Mod(op.Div(exponents, digit_weight), _EXPONENT_RADIX)
        factors.append(gather_constant(op, np.array(powers), digits))
    return reduce(op.Mul, factors)


@cache
def _build_character_tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return uppercase code points, their lowercase forms, and every code point's class."""
    code_points = np.r_[:0xD800, 0xE000:N_CODE_POINTS]  # without the surrogates
    class_table = np.full(N_CODE_POINTS, SPACE, np.int8)
    class_table[code_points] = classify_code_points(code_points)
    lowercase = to_code_points(pc.utf8_lower(pa.array(["".join(map(chr, code_points.tolist()))])))
    is_uppercase = code_points != lowercase
    return code_points[is_uppercase], lowercase[is_uppercase].astype(np.int64), class_table
