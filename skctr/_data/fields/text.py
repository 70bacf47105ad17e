"""Free-text fields and pairs of them, as hashed terms for the n-gram model."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from skctr._data.columns import compose_unicode, to_strings
from skctr._data.fields.base import ColumnProfile, Field, FieldValues
from skctr._data.fields.categorical import CategoricalField
from skctr._data.fields.quantities import detect_quantities
from skctr._data.fields.temporal import DATE_PATTERN
from skctr._data.table import Table
from skctr._data.tokenizer import UNSEGMENTED_SCRIPTS, Tokens
from skctr._hashing import mix_bits

N_BUCKETS = 2**18  # hash buckets per field; a power of two
_MAX_ID_LENGTH = 256  # a text's id is its prefix of this many characters
# A column stays categorical up to this many unique strings, capped at 10% of its rows...
_MAX_CATEGORIES = 200
# ...or up to this many, capped at 50% of its rows.
_MAX_CATEGORIES_SMALL_SAMPLE = 50
_MIN_MEAN_WORD_COUNT = 2.5  # for a column to be inferred as free text
_MAX_TEXT_PAIRS = 6
# Up to 3 characters of an unsegmented script, or a run of non-space characters with a letter.
_WORD_PATTERN = (
    rf"[{UNSEGMENTED_SCRIPTS}]{{1,3}}"
    rf"|[^\s{UNSEGMENTED_SCRIPTS}]*[^\PL{UNSEGMENTED_SCRIPTS}][^\s{UNSEGMENTED_SCRIPTS}]*"
)
_LIST_ELEMENT_PATTERN = r"[^\s,;|^]+"  # of a list that is joined into a string, like "17 4 230"


class Terms(NamedTuple):
    """A hashed bag of terms per row. Hashing makes memory independent of the vocabulary size."""

    matrix: sparse.csr_array  # (n_rows, N_BUCKETS)
    keys: np.ndarray  # (n_rows,), equal for rows with the same tokens
    unsupervised_features: np.ndarray  # (n_rows, n_unsupervised_features)


@dataclass(frozen=True)
class TextField(CategoricalField):
    """Its dense features are n-gram model scores, then ``Terms.unsupervised_features``."""

    n_scores: int = 1

    n_unsupervised_features = 0

    @property
    def source_columns(self) -> list[int]:
        """The indices of the columns to tokenize."""
        return [self.column_index]

    def extract_terms(self, n_rows: int, *column_tokens: Tokens) -> Terms:
        """Build the terms from one ``Tokens`` per entry of ``source_columns``."""
        raise NotImplementedError

    @property
    def n_dense(self) -> int:
        return self.n_scores + self.n_unsupervised_features


@dataclass(frozen=True)
class FreeTextField(TextField):
    """Text whose terms are unigrams, stems and bigrams. A repeated text is also an id."""

    min_frequency = 2
    n_unsupervised_features = 1  # log token count

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        """Accept high-cardinality, multi-word strings. At low cardinality, ids are sufficient."""
        n_present = len(column.values) - column.values.null_count
        max_categories = max(
            min(_MAX_CATEGORIES, n_present / 10), min(_MAX_CATEGORIES_SMALL_SAMPLE, n_present / 2)
        )
        if not column.may_be_free_text or len(column.sample) <= max_categories:
            return []
        is_text = _has_many_matches(column, _WORD_PATTERN) or _detect_joined_lists(column)
        return [cls(column.name, column.index, "text")] if is_text else []

    def read(self, table: Table) -> FieldValues:
        strings = to_strings(self.get_values(table))
        strings = compose_unicode(strings) if self.normalizes_ids else strings
        return FieldValues(pc.utf8_slice_codeunits(strings, 0, _MAX_ID_LENGTH))

    def extract_terms(self, n_rows: int, *column_tokens: Tokens) -> Terms:
        (tokens,) = column_tokens
        rows, keys, stems = tokens
        # 3 * key + previous key is order-sensitive. A row's first token has no previous key.
        bigrams = keys * np.uint64(3)
        bigrams[1:] += keys[:-1] * (rows[1:] == rows[:-1])
        # ~stems separates the stem of a short token from the token itself.
        buckets = _to_buckets(np.stack([keys, ~stems, mix_bits(bigrams)], axis=1))
        matrix = _normalize_rows(_build_binary_matrix(rows, buckets, n_rows))
        log_lengths = np.log1p(np.bincount(rows, minlength=n_rows)) - 2  # roughly centered
        return Terms(matrix, tokens.hash_rows(n_rows), log_lengths[:, None])

    @property
    def derived_encodings(self) -> list[str]:
        return ["words"]


@dataclass(frozen=True)
class TextPairField(TextField):
    """The overlap of two text columns, such as a query and a title.

    The terms are stems, in separate buckets for: in both texts, left only, and right only.
    """

    other_name: Any = None
    other_column_index: int = 0

    is_derived = True
    has_user_ids = False
    ids_depend_on_dtype = False
    n_unsupervised_features = 4  # the shared fraction of each text's tokens, and of its stems

    @classmethod
    def infer(cls, column: ColumnProfile) -> list[Field]:
        return []

    @classmethod
    def make_pairs(cls, fields: list[Field]) -> list[Field]:
        """Pair the free-text fields, leftmost first, up to ``_MAX_TEXT_PAIRS`` pairs."""
        text_fields = [field for field in fields if isinstance(field, FreeTextField)]
        pairs = sorted(combinations(text_fields, 2), key=lambda pair: pair[1].column_index)
        return [
            cls(
                left.name,
                left.column_index,
                "text",
                other_name=right.name,
                other_column_index=right.column_index,
            )
            for left, right in pairs[:_MAX_TEXT_PAIRS]
        ]

    def read(self, table: Table) -> FieldValues:
        return FieldValues(pa.nulls(table.n_rows))

    @property
    def source_columns(self) -> list[int]:
        return [self.column_index, self.other_column_index]

    def extract_terms(self, n_rows: int, *column_tokens: Tokens) -> Terms:
        left, right = column_tokens

        def build_matrix(rows: np.ndarray, keys: np.ndarray) -> sparse.csr_array:
            return _build_binary_matrix(rows, _to_buckets(keys)[:, None], n_rows)

        left_tokens = build_matrix(left.rows, left.keys)
        right_tokens = build_matrix(right.rows, right.keys)
        left_stems = build_matrix(left.rows, left.stems)
        right_stems = build_matrix(right.rows, right.stems)
        shared_tokens = left_tokens * right_tokens
        shared_stems = left_stems * right_stems
        overlap_fractions = np.column_stack(
            [
                _divide_row_sums(shared_tokens, left_tokens),
                _divide_row_sums(shared_tokens, right_tokens),
                _divide_row_sums(shared_stems, left_stems),
                _divide_row_sums(shared_stems, right_stems),
            ]
        )

        stem_sets = [shared_stems, left_stems - shared_stems, right_stems - shared_stems]
        for bucket_offset, stem_set in enumerate(stem_sets):
            _normalize_rows(stem_set)
            stem_set.indices = (stem_set.indices + bucket_offset) % N_BUCKETS
        matrix = stem_sets[0] + stem_sets[1] + stem_sets[2]
        row_keys = mix_bits(left.hash_rows(n_rows)) + right.hash_rows(n_rows)
        return Terms(matrix, row_keys, overlap_fractions * 4 - 2)  # scaled to [-2, 2]

    @property
    def display_name(self) -> Any:
        return f"{self.name} ~ {self.other_name}"


def _detect_joined_lists(column: ColumnProfile) -> bool:
    """Whether the strings are rare, and are lists of elements rather than single values."""
    if not _has_many_matches(column, _LIST_ELEMENT_PATTERN) or not column.has_rare_values:
        return False
    if column.compute_match_fraction(DATE_PATTERN) > 0.5 or detect_quantities(column):
        return False
    # A position that never repeats is a counter, as in "ORD 2026 000123". Its stem leaks row order.
    lists = column.sample.to_pandas().str.findall(_LIST_ELEMENT_PATTERN)
    return all(len(set(elements)) < len(lists) for elements in zip(*lists, strict=False))


def _has_many_matches(column: ColumnProfile, pattern: str) -> bool:
    return pc.mean(pc.count_substring_regex(column.sample, pattern)).as_py() >= _MIN_MEAN_WORD_COUNT


def _to_buckets(keys: np.ndarray) -> np.ndarray:
    return (keys >> np.uint64(32)).astype(np.int32) & (N_BUCKETS - 1)


def _build_binary_matrix(rows: np.ndarray, buckets: np.ndarray, n_rows: int) -> sparse.csr_array:
    """Return the 0/1 term occurrence matrix, shape ``(n_rows, N_BUCKETS)``.

    ``rows`` is ``(n_tokens,)`` and sorted, and ``buckets`` is ``(n_tokens, n_terms_per_token)``.
    """
    indptr = (rows.searchsorted(np.arange(n_rows + 1)) * buckets.shape[1]).astype(np.int32)
    data = np.ones(buckets.size, np.float32)
    matrix = sparse.csr_array((data, buckets.ravel(), indptr), shape=(n_rows, N_BUCKETS))
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def _normalize_rows(matrix: sparse.csr_array) -> sparse.csr_array:
    """Scale each row of a 0/1 matrix to unit L2 norm in place, and return the matrix."""
    nonzero_counts = np.diff(matrix.indptr)
    matrix.data = (nonzero_counts.clip(1) ** -0.5).astype(np.float32).repeat(nonzero_counts)
    return matrix


def _divide_row_sums(numerator: sparse.csr_array, denominator: sparse.csr_array) -> np.ndarray:
    """Both are 0/1 matrices, so a row's sum is its number of entries."""
    return np.diff(numerator.indptr) / np.diff(denominator.indptr).clip(1)
