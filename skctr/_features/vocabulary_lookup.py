"""Lookup of a table's ids in the vocabulary, and detection of dtype changes that break it."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skctr._data.columns import (
    EXACT_INTEGER_LIMITS,
    Column,
    concat_columns,
    get_dtype_family,
    parse_numbers,
    to_numbers,
    to_strings,
)
from skctr._data.field_blocks import BlockReader, IdBlock
from skctr._data.fields.temporal import TimestampField
from skctr._data.schema import Schema
from skctr._data.table import Table
from skctr._features.ngram_model import NgramModel, fill_text_features
from skctr._features.rows import IndexedRows
from skctr._features.vocabulary import Vocabulary
from skctr._hashing import hash_strings, make_salts

_N_VALIDATED_ROWS = 1000


class NumericIds(NamedTuple):
    """The ids of a field that parse as numbers, in ascending order."""

    values: np.ndarray
    indices: np.ndarray  # in the vocabulary
    max_integer: float  # the largest magnitude among those that are exact integers


class VocabularyLookup:
    """A read-only view of a vocabulary. A ``field`` argument is an index among the id fields."""

    def __init__(
        self, schema: Schema, vocabulary: Vocabulary, ngram_models: list[NgramModel]
    ) -> None:
        self.schema, self.vocabulary, self._ngram_models = schema, vocabulary, ngram_models
        self._reader = BlockReader(schema)
        self._oov_indices = np.arange(len(schema.id_fields))[:, None]
        self._salts = make_salts(schema.namespaces)
        self._scalar_salts = make_salts(schema.missing_value_namespaces)  # of TableValues.ids
        self._numeric_ids: dict[int, NumericIds] = {}
        self._fitted_families = {  # of the fields whose ids a dtype change can alter
            index: field.dtype_family
            for index, field in enumerate(schema.id_fields)
            if field.ids_depend_on_dtype and not field.treats_unseen_as_missing
        }

    def index_rows(self, table: Table) -> IndexedRows:
        id_blocks, values = self._reader.read(table)
        fill_text_features(values.dense, self.schema, self._ngram_models, table)
        multi_ids = {
            field: entries._replace(values=self.get_indices(field, entries.values))
            for field, entries in values.multi_ids.items()
        }
        ids = self._index_ids(id_blocks, values.numbers)
        return IndexedRows(ids, values.numbers, multi_ids, values.dense)

    def validate_dtypes(self, table: Table) -> None:
        """Raise the errors that :meth:`index_rows` would raise for the first rows of ``table``."""
        sample = table.slice(0, _N_VALIDATED_ROWS)
        for field in self._fitted_families:
            ids = self.schema.id_fields[field].read(sample).ids
            if ids is not None and self._may_have_changed_ids(field, ids):
                self._validate_changed_dtype(field, ids, self.get_indices(field, ids) == field)

    def get_indices(self, field: int, values: Column) -> np.ndarray:
        keys = hash_strings(self.schema.format_ids(values), self._salts[[field]])[0]
        return self.vocabulary.get_indices(keys, field)

    def get_missing_index(self, field: int) -> int:
        """Return the index of a missing value, which is also the constant id of a pooled field."""
        keys = hash_strings(to_strings(pa.nulls(1)), self._scalar_salts[[field]])[0]
        return int(self.vocabulary.get_indices(keys, field)[0])

    def get_unseen_index(self, field: int) -> int:
        """Return the OOV index or, for a column that was empty in fit, that of a missing value."""
        if self.schema.id_fields[field].treats_unseen_as_missing:
            return self.get_missing_index(field)
        return field

    def get_known_ids(self, field: int) -> tuple[np.ndarray, pa.Array]:
        """Return the indices and the strings of the ids in a field's namespace."""
        indices = np.flatnonzero(self.vocabulary.namespaces == self.schema.namespaces[field])[1:]
        return indices, self.vocabulary.strings.take(indices)

    def get_numeric_ids(self, field: int) -> NumericIds:
        if field not in self._numeric_ids:
            indices, strings = self.get_known_ids(field)
            values = parse_numbers(strings)[0]
            is_integer = pc.match_substring_regex(strings, r"^-?\d+$").to_numpy(False)
            order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
            max_integer = np.abs(values[is_integer]).max(initial=0)
            self._numeric_ids[field] = NumericIds(values[order], indices[order], max_integer)
        return self._numeric_ids[field]

    def _index_ids(self, blocks: list[IdBlock], numbers: np.ndarray) -> np.ndarray:
        """Return ``(n_id_fields, n_rows)`` indices, from one hash and one lookup of all ids."""
        blocks_by_type: dict[pa.DataType, list[IdBlock]] = {}
        for block in blocks:
            blocks_by_type.setdefault(block.values.type, []).append(block)
        strings, order = [], []
        for group in blocks_by_type.values():
            strings.append(self.schema.format_ids(concat_columns([b.values for b in group])))
            order += [field for block in group for field in block.fields]
        n_rows = numbers.shape[1]
        keys = np.empty((len(order), n_rows), np.uint64)
        if order:
            rows = np.array(order)
            keys[rows] = hash_strings(concat_columns(strings), self._scalar_salts[rows])
        ids = self.vocabulary.get_indices(keys, self._oov_indices)

        for fields, values in blocks:
            if self.schema.id_fields[field := fields[0]].treats_unseen_as_missing:
                ids[field, ids[field] == field] = self.get_unseen_index(field)
            elif self._may_have_changed_ids(field, values):
                for start, field in zip(range(0, len(values), n_rows), fields, strict=True):
                    self._validate_changed_dtype(
                        field, values[start:][:n_rows], ids[field] == field
                    )

        # In a column of integer ids, a fraction (such as an imputed mean) takes the nearest id.
        numbers = numbers[self.schema.n_numbers - self.schema.n_numeric_ids :]
        is_fraction = numbers > np.floor(numbers)
        for field in np.flatnonzero(is_fraction.any(axis=1)).tolist():
            if self.schema.id_fields[field].uses_nearest_id:
                rows = is_fraction[field]
                ids[field, rows] = self._find_nearest_ids(field, numbers[field, rows])
        return ids

    def _may_have_changed_ids(self, field: int, values: Column) -> bool:
        """Whether ``values`` have a new dtype that can round or reformat the ids of the fit."""
        family = get_dtype_family(values.type)
        families = {family, self._fitted_families.get(field, family)}
        if families == {"integer", "float64"}:  # JSON does not distinguish them
            return bool((np.abs(to_numbers(values)) >= EXACT_INTEGER_LIMITS["float64"]).any())
        return len(families) > 1 and family != "empty"

    def _find_nearest_ids(self, field: int, numbers: np.ndarray) -> np.ndarray | int:
        values, indices, _ = self.get_numeric_ids(field)
        if not len(indices):
            return field
        return indices[((values[1:] + values[:-1]) / 2).searchsorted(numbers)]

    def _validate_changed_dtype(self, field: int, column: Column, is_oov: np.ndarray) -> None:
        """Raise a ValueError if the new dtype has rounded ids, or reformatted most of them."""
        if not is_oov.any():
            return
        name, family = self.schema.id_fields[field].name, get_dtype_family(column.type)
        strings = to_strings(column)
        n_present = len(strings) - pc.sum(pc.equal(strings, "")).as_py()
        strings = strings.filter(pa.array(is_oov))
        values, known = parse_numbers(strings)[0], self.get_numeric_ids(field)
        limit = EXACT_INTEGER_LIMITS.get(family, np.inf)
        is_rounded = np.isfinite(values) & (np.abs(values) >= limit)
        if is_rounded.any() and known.max_integer >= limit:
            raise ValueError(
                f"Column {name!r} held exact ids during fit, but is now {column.type}, which has "
                f"lost digits of {values[is_rounded.argmax()]:.0f}. Read it as strings or as "
                'integers, for example with pd.read_csv(..., dtype={column: "str"}).'
            )
        if family == "timestamp":
            indices, known_strings = self.get_known_ids(field)
            values = to_numbers(TimestampField.parse_strings(strings)[0])
            known_times = to_numbers(TimestampField.parse_strings(known_strings)[0])
            known = NumericIds(np.sort(known_times), indices[known_times.argsort()], 0)
        is_reformatted = np.isin(values, known.values)
        if is_reformatted.sum() > n_present / 2:
            example = is_reformatted.argmax()
            index = known.indices[known.values.searchsorted(values[example])]
            raise ValueError(
                f"The type of column {name!r} changed from {self._fitted_families[field]} during "
                f"fit to {family}, and most of its values no longer match: "
                f"{self.vocabulary.strings[index].as_py()!r} became {strings[example].as_py()!r}. "
                'Read it as in fit, for example with pd.read_csv(..., dtype={column: "str"}).'
            )
