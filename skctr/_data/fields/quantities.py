"""Detection of formatted quantities, such as "USD 12.50", that no library call parses.

As ids, they are useless once their values rarely repeat, so the user is asked to convert them.
Digits alone do not make a quantity: "ORD-000123", a hash or an IP address is an identifier.
"""

import numpy as np
import pyarrow.compute as pc

from skctr._data.columns import NUMBER_PATTERN, Column, to_strings
from skctr._data.fields.base import ColumnProfile, match_pattern

_BEFORE_FIRST_NUMBER = r"^(\D*[\pZ(\[{<>≤≥~≈=.]|[a-zA-Z]{2,3})?[+−-]?"  # not "V56.1" or "ORD-1"
_FRACTION_OR_GROUPING = (
    r"\d+(\.\d+|,\d+($|[^\d,]))"  # 12.5, 12,5
    r"|\d{1,3}((,\d{2,3})*,\d{3}|([.'’\pZ]\d{3})+)([.,]\d\d?)?"  # 1,200.50, 1 200,50
)
# A symbol or a word. One capital letter needs a space, because "12A" is a seat or a code.
_UNIT = r"\pZ?([a-z%'\"$]|[^[:ascii:]\pZ\p{Pd}]|[A-Z][a-zA-Z])|\pZ[A-Z]"
_CURRENCY = r"\p{Sc}|\b(USD|EUR|JPY|GBP|CNY|AUD|CAD|CHF|INR|KRW|BRL|MXN|RUB|IDR|VND|Rs|Rp|kr)"
_QUANTITY_PATTERN = "|".join(
    [
        rf"{_BEFORE_FIRST_NUMBER}({_FRACTION_OR_GROUPING})(-?$|[^\d./\pZ-]|[/\pZ]\D|\pZ\d+\.\d)",
        rf"^[\pZ(<>≤≥~≈+−-]*(\d+[-–])?\d+({_UNIT})",
        rf"^\D*({_CURRENCY})[\pZ.−-]?\d",
        r"^(\D*\s)?[+-]?(\d.*[\sT])?\d{1,3}:[0-5]\d($|\D)",  # a time of day or a duration
    ]
)
# An e-mail address or a key, a zero-padded counter, a hexadecimal string, or a MAC address.
_IDENTIFIER_PATTERN = r"(?i)[@_#]|^0\d{3}|^(0x)?[\da-f-]+$|(:.*){5}"
_TOLERATED_EXCEPTIONS = 3  # unique strings, or 10% if that is more
_CONVERSION_HINT = (
    "Its values rarely repeat, so they cannot be learned as ids. Convert it first, for example "
    'with pd.read_csv(..., decimal=",", thousands="."), pd.to_numeric(column.str.strip("$ kg")), '
    "pd.to_datetime(..., format=...) or column.str.split(), or cast it to the category dtype if "
    "the values are ids."
)


def is_nearly_all(mask: np.ndarray) -> bool:
    """Whether a mask over unique strings is True but for a few, such as "?" and "n/a"."""
    n_matches = int(mask.sum())
    max_exceptions = max(_TOLERATED_EXCEPTIONS, len(mask) / 10)
    return len(mask) - n_matches < min(n_matches, max_exceptions + 1)


def match_quantities(strings: Column) -> np.ndarray:
    """Return a mask of the times and of the numbers with a separator, a currency or a unit."""
    return match_pattern(strings, _QUANTITY_PATTERN) & ~match_pattern(strings, _IDENTIFIER_PATTERN)


def detect_quantities(column: ColumnProfile) -> bool:
    """Whether the strings are formatted quantities that differ in little but their digits."""
    is_plain_number = match_pattern(column.sample, NUMBER_PATTERN)
    if is_nearly_all(is_plain_number):  # codes such as "008.45"
        return False
    if not is_nearly_all(is_plain_number | match_quantities(column.sample)):
        return False
    templates = pc.replace_substring_regex(column.sample, r"\PL+", "").unique()
    return len(templates) <= max(_TOLERATED_EXCEPTIONS, len(column.sample) / 10)


def validate_no_quantities(column: ColumnProfile) -> None:
    """Raise a ValueError for a column of formatted quantities that rarely repeat."""
    if detect_quantities(column) and column.has_rare_values:
        strings = pc.utf8_trim_whitespace(to_strings(column.values))
        is_formatted = match_quantities(strings) & ~match_pattern(strings, NUMBER_PATTERN)
        column.raise_ambiguous_type(
            "numbers or times stored as strings", is_formatted, _CONVERSION_HINT
        )
