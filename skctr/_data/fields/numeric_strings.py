"""Distinguishing numbers stored as strings from string ids that consist of digits."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from skctr._data.columns import Column, parse_numbers, to_strings
from skctr._data.fields.base import MIN_CARDINALITY_TO_RAISE, ColumnProfile, match_pattern
from skctr._data.fields.quantities import is_nearly_all, match_quantities

# Digits with thousands separators, such as "1,234,567" or "12 345".
_GROUPED_DIGITS = r"\d{1,3}([.,'\s\x{a0}\x{202f}]\d{2,3})*[.,'\s\x{a0}\x{202f}]\d{3}"
_FORMATTED_NUMBER_PATTERN = (
    rf"^[\s$€£+(−-]*({_GROUPED_DIGITS}|\d+)([.,]\d+)?[\s\x{{a0}}]?[%$€£)]?\s*$"
)
_PLAIN_NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# A leading zero, or 16 or more digits: parsing as a float would lose digits.
_DIGIT_ID_PATTERN = r"^(0\d|\+?\d{16,}$)"
# Has a digit, like "V56" or "<0.5", but is not a spreadsheet error like "#DIV/0!".
_CONTAINS_DIGIT_PATTERN = r"^[^#]*\d"
_CONVERSION_HINT = (
    'Convert it first, for example with pd.read_csv(..., decimal=",", na_values="?"), or cast it '
    "to the category dtype if the values are ids."
)


class NumericStrings(NamedTuple):
    """A string column that holds numbers, but for a few placeholders such as "?" or codes."""

    numbers: np.ndarray  # (n_rows,), NaN for the strings that are not numbers
    has_non_numbers: bool
    has_codes: bool  # strings with digits that are not numbers, such as "V56"
    has_equal_numbers: bool  # from distinct strings, such as "3.1" and "3.10"
    has_repeats: bool  # the strings occur twice or more on average


def match_formatted_numbers(strings: Column) -> np.ndarray:
    """Return a mask of numbers, allowing currency signs, decimal commas and digit grouping."""
    return match_pattern(strings, _FORMATTED_NUMBER_PATTERN)


def parse_numeric_strings(column: ColumnProfile) -> NumericStrings | None:
    """Return None if the column is not numeric.

    Raise a ValueError if a few of its numbers are formatted, like "1,200" or "2.5 kg".
    """
    if not _are_mostly_numbers(column.sample):
        return None
    encoded = pc.utf8_trim_whitespace(to_strings(column.values)).dictionary_encode()
    uniques, codes = encoded.dictionary, encoded.indices.to_numpy()
    if not _are_mostly_numbers(uniques) or match_pattern(uniques, _DIGIT_ID_PATTERN).any():
        return None
    numbers, is_unparsable = parse_numbers(uniques)
    n_present = np.count_nonzero((is_unparsable | ~np.isnan(numbers))[codes])
    has_repeats = 2 * len(uniques) <= n_present

    non_numbers = uniques.filter(is_unparsable)
    is_formatted = match_formatted_numbers(non_numbers)
    # Without repeats, fractions have no id in which "<0.5" or "2.5 kg" could be kept.
    if not has_repeats and (numbers > np.floor(numbers)).any():
        is_formatted |= match_quantities(non_numbers)
    if is_formatted.any():
        if len(uniques) < MIN_CARDINALITY_TO_RAISE:
            return None
        is_invalid = np.isin(codes, np.flatnonzero(is_unparsable)[is_formatted])
        column.raise_ambiguous_type("numbers stored as strings", is_invalid, _CONVERSION_HINT)

    bit_patterns = np.sort(numbers[np.isfinite(numbers)].view(np.int64))  # -0.0 differs from 0.0
    return NumericStrings(
        numbers[codes],
        has_non_numbers=len(non_numbers) > 0,
        has_codes=bool(match_pattern(non_numbers, _CONTAINS_DIGIT_PATTERN).any()),
        has_equal_numbers=bool((bit_patterns[1:] == bit_patterns[:-1]).any()),
        has_repeats=bool(has_repeats),
    )


def count_min_decimals(strings: Column) -> int:
    """Return the smallest number of digits after the decimal point among the numeric strings."""
    decimals = pc.extract_regex(strings, r"^[+-]?\d+\.?(?P<decimals>\d*)$").drop_null()
    return pc.min(pc.binary_length(pc.struct_field(decimals, 0))).as_py() or 0


def _are_mostly_numbers(uniques: Column) -> bool:
    uniques = uniques.filter(pc.not_equal(uniques, ""))
    return is_nearly_all(match_pattern(uniques, _PLAIN_NUMBER_PATTERN))
