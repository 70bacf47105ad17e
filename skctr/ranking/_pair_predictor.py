"""Predictions for all pairs of users and items, with each user and item embedded once.

A field's embedding is a sum of terms, and most depend on one side alone. Only two kinds depend on
the pair: a feature cross of both sides, and a history whose candidate is on the other side.
"""

from itertools import product, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skctr._data.fields.base import Field
from skctr._data.schema import Schema
from skctr._data.table import Table
from skctr._features.rows import IndexedRows
from skctr._inference.inputs import get_inference_batch_size, iterate_inputs
from skctr._inference.predictor import MemberPredictor, Predictor
from skctr._openmp import use_one_thread
from skctr._parallel import map_in_parallel
from skctr._torch_modes import use_default_modes
from skctr.nn import FieldModel, Views
from skctr.ranking._blocks import Block, split_pairs
from skctr.ranking._field_terms import FieldTerms
from skctr.ranking._pair_crosses import PairCrosses
from skctr.ranking._pair_histories import PairHistory

_PAIR = 2  # in place of a side, which is 0 for the users and 1 for the items
_MAX_CPU_BATCH_PAIRS = 16_384
# Embedding the users and the items pays off from this many pairs for each, beyond a fixed number.
_MIN_PAIRS_PER_ROW, _MIN_PAIRS = 3, 4096


class _Side(NamedTuple):
    """The users or the items that have one temporal route."""

    table: Table
    rows: IndexedRows
    indices: np.ndarray  # in the block
    members: list[MemberPredictor]


def can_predict_pairs(schema: Schema, is_user_column: np.ndarray, shape: tuple[int, int]) -> bool:
    """A group of one-hot columns, the only field with several columns, must be on one side."""
    return shape[0] * shape[1] >= _MIN_PAIRS + _MIN_PAIRS_PER_ROW * sum(shape) and all(
        len(set(is_user_column[field.column_index :][: field.n_columns])) == 1
        for field in schema.column_fields
    )


@use_default_modes
@torch.inference_mode()
def predict_pairs(
    predictor: Predictor, users: Table, items: Table, is_user_column: np.ndarray, column: int
) -> np.ndarray:
    """Return one ``column`` of the predictions, as ``(n_users, n_items)``.

    Both tables have all the model's columns. The other side's may hold any valid values.
    """
    predictions = np.empty((users.n_rows, items.n_rows))
    for sides in product(_route_rows(predictor, users), _route_rows(predictor, items)):
        pairs = np.ix_(*(side.indices for side in sides))
        predictions[pairs] = _predict_route(predictor, sides, is_user_column, column)
    return predictions


def _route_rows(predictor: Predictor, table: Table) -> list[_Side]:
    sides = []
    for selection, rows, members in predictor.route_rows(table, table.n_rows):
        indices = np.arange(table.n_rows)[selection]
        sides.append(_Side(table.take(indices), rows, indices, members))
    return sides


def _predict_route(
    predictor: Predictor, sides: tuple[_Side, ...], is_user_column: np.ndarray, column: int
) -> np.ndarray:
    model = predictor.model
    schema, objective = model.schema, model.objective
    field_sides = _find_sides(schema.id_fields, is_user_column)
    histories = {
        field: PairHistory(schema, field, sides[side][:2], sides[1 - side][:2])
        for field, candidate in schema.histories.items()
        if (side := field_sides[field]) != field_sides[candidate]
    }
    time_index = model.time_column.number_index if model.time_column else None
    time_side = 0 if time_index is None else _find_sides(schema.fields, is_user_column)[time_index]
    members = [
        _PairMember(member, sides, is_user_column, histories, time_side)
        for member in sides[time_side].members
    ]
    predictions = np.empty((len(sides[0].indices), len(sides[1].indices)))

    @torch.inference_mode()
    def predict_block(block: Block) -> None:
        matches = {
            field: history.compute_match_features(*_put_first(block, field_sides[field]))
            for field, history in histories.items()
        }
        logits = objective.average_logits([m.predict_logits(block, matches) for m in members])
        logits = logits + torch.from_numpy(model.logit_offset)
        predictions[block] = objective.predict(logits)[:, column].reshape(block.shape)

    batch_size = _count_batch_pairs(members[0].module)
    blocks = starmap(Block, product(*split_pairs(predictions.shape, batch_size, batch_size)))
    predict_block(next(blocks))  # fills the caches of projected weights, with all threads
    # The operators are small, so a thread per block is faster than all threads for each operator.
    size = predictions.size if members[0].module.bias.is_cpu else 0
    list(map_in_parallel(use_one_thread()(predict_block), list(blocks), size))
    return predictions


class _PairMember:
    """One ensemble member, with the embeddings of the users and of the items."""

    def __init__(
        self,
        predictor: MemberPredictor,
        sides: tuple[_Side, ...],
        is_user_column: np.ndarray,
        histories: dict[int, PairHistory],
        time_side: int,
    ) -> None:
        self._predictor, self._histories, self._time_side = predictor, histories, time_side
        self.module, encoder = predictor.member.module, predictor.member.encoder
        schema, embedding = encoder.schema, self.module.embedding
        self._device = self.module.bias.device
        self._id_sides = id_sides = _find_sides(schema.id_fields, is_user_column)
        n_times = len(sides[time_side].indices)
        self._intercepts = predictor.compute_intercepts(sides[time_side].rows).expand(n_times, -1)

        # The side of each embedded field, or _PAIR.
        cross_sides = [_join_sides(id_sides[list(fields)]) for fields in encoder.crosses]
        product_sides = [_join_sides(id_sides[list(pair)]) for pair in schema.histories.items()]
        number_sides = _find_sides(schema.numeric_fields, is_user_column)
        leading_sides = number_sides[: embedding.first_id_field]
        field_sides = np.array([*leading_sides, *id_sides, *cross_sides, *product_sides])
        view_sides = [field_sides, number_sides, number_sides[list(schema.monotonic_directions)]]
        self._views = [
            self._embed(side.rows, [owners != index for owners in view_sides])
            for index, side in enumerate(sides)
        ]

        crosses = [cross for cross, side in enumerate(cross_sides) if side == _PAIR]
        side_ids = [side.rows.ids for side in sides]
        self._crosses = PairCrosses(predictor, crosses, side_ids, id_sides) if crosses else None
        pair_fields = [embedding.first_id_field + len(id_sides) + cross for cross in crosses]
        for field in histories:
            product_offset = list(schema.histories).index(field) - len(schema.histories)
            pair_fields += [embedding.first_id_field + field, embedding.n_fields + product_offset]
        self._terms = FieldTerms(
            self._views[0][0], self._views[1][0], pair_fields, None if histories else self._crosses
        )

    def predict_logits(self, block: Block, matches: dict[int, np.ndarray]) -> Tensor:
        """Return ``(n_pairs, n_outputs)`` logits, as float64 on the CPU."""
        terms = [self._crosses.embed(block)] if self._crosses else []
        for field, history in self._histories.items():
            side = int(self._id_sides[field])
            embedded = history.embed(
                self.module.embedding, *_put_first(block, side), matches[field]
            )
            terms += [term.transpose(0, side).unsqueeze(2) for term in embedded]
        terms = terms or [self.module.bias.new_zeros(*block.shape, 0, self.module.embedding.dim)]
        pairs = terms[0] if len(terms) == 1 else torch.cat(terms, dim=2)
        fields = self._terms.make_fields(block, pairs)
        raw, basis = (
            None if users is None else (users[block.users, None] + items[block.items]).flatten(0, 1)
            for users, items in zip(self._views[0][1:], self._views[1][1:], strict=True)
        )
        logits = self.module.read(Views(fields, raw, basis))
        logits = logits.cpu().double().mean(1).unflatten(0, block.shape)
        intercepts = self._intercepts[block[self._time_side]].unsqueeze(1 - self._time_side)
        return (logits + intercepts).flatten(0, 1)

    def _embed(self, rows: IndexedRows, masks: list[np.ndarray]) -> list[Any]:
        """Return the tensors of one side's ``Views``, with zeros in the fields of ``masks``."""
        encoded = self._predictor.encode(rows)
        # A history keeps its target encodings, but its entries and matches depend on the pair.
        schema = self._predictor.member.encoder.schema
        if self._histories:
            multi_ids = {f: ids for f, ids in rows.multi_ids.items() if f not in self._histories}
            dense = rows.dense.copy()
            for field in self._histories:
                dense[:, schema.dense_slices[schema.id_fields[field]]] = 0
            reduced = self._predictor.encode(rows._replace(multi_ids=multi_ids, dense=dense))
            encoded = reduced._replace(target_encodings=encoded.target_encodings)
        inputs = iterate_inputs(encoded, get_inference_batch_size(self.module), self._device)
        views = zip(*map(self.module.embed, inputs), strict=True)
        return [
            None if batches[0] is None else _zero_fields(torch.cat(batches), mask)
            for batches, mask in zip(views, masks, strict=True)
        ]


def _count_batch_pairs(module: FieldModel) -> int:
    """More than for rows, because a pair has narrower activations but more calls."""
    batch_size = get_inference_batch_size(module)
    return min(_MAX_CPU_BATCH_PAIRS, 8 * batch_size) if module.bias.is_cpu else batch_size


def _find_sides(fields: list[Field], is_user_column: np.ndarray) -> np.ndarray:
    """Return 0 for each field of the user, and 1 for each of the item."""
    return np.array([not is_user_column[field.column_index] for field in fields], int)


def _join_sides(sides: np.ndarray) -> int:
    return int(sides[0]) if (sides == sides[0]).all() else _PAIR


def _put_first(block: Block, side: int) -> tuple[slice, slice]:
    return block[side], block[1 - side]


def _zero_fields(view: Tensor, mask: np.ndarray) -> Tensor:
    return view.index_fill_(1, torch.from_numpy(np.flatnonzero(mask)).to(view.device), 0)
