"""From a table to the logits of a fitted model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from skctr._data.table import Table
from skctr._features.encoder import PositionLookup, get_chunk_rows
from skctr._features.rows import EncodedRows, IndexedRows
from skctr._features.vocabulary_lookup import VocabularyLookup
from skctr._inference.member_stack import MemberStack, group_into_stacks, make_position_lookup
from skctr._inference.model import Member, Model
from skctr._objectives.links import Link
from skctr._torch_modes import use_default_modes

_MAX_CENTERING_STEPS = 100
_CENTERING_TOLERANCE = 1e-12  # relative


@dataclass(frozen=True)
class MemberPredictor:
    member: Member
    time_index: int | None  # of the time column among the numbers
    precomputes_encodings: bool

    def encode(self, rows: IndexedRows) -> EncodedRows:
        return self.member.encoder.encode(rows, self._position_lookup)

    def compute_intercepts(self, rows: IndexedRows) -> Tensor:
        """Return the time-varying intercept of each row, or one row that all of them share."""
        if self.member.time_intercept is None:
            return torch.zeros(1, len(self.member.module.bias), dtype=torch.float64)
        times = np.array([np.nan]) if self.time_index is None else rows.numbers[self.time_index]
        return torch.from_numpy(self.member.time_intercept.evaluate(times))

    def look_up_positions(self, table: int, indices: np.ndarray) -> np.ndarray:
        """Return the target encodings of a table's keys, as :meth:`encode` does."""
        return self._position_lookup(table, indices, indices)

    @cached_property
    def _position_lookup(self) -> PositionLookup:
        return make_position_lookup([self.member.encoder], self.precomputes_encodings)


class Predictor:
    """An immutable view of a model, built once after each fit, update or load.

    With ``precomputes_encodings``, the first prediction computes the target encoding of every key.
    That does not pay off for a model that is updated between predictions.
    """

    def __init__(self, model: Model, precomputes_encodings: bool = True) -> None:
        self.model = model
        self.lookup = VocabularyLookup(model.schema, model.vocabulary, model.ngram_models)
        time_index = model.time_column.number_index if model.time_column else None
        self.members = [
            MemberPredictor(member, time_index, precomputes_encodings) for member in model.members
        ]
        self._stacks = [
            MemberStack(group, precomputes_encodings) for group in group_into_stacks(model.members)
        ]
        self._chunk_rows = get_chunk_rows(model.schema)

    def use_first_module(self) -> None:
        """Call the first member's own module, whose weights or hooks the user may now change."""
        self._stacks[0].copies_weights = False

    @use_default_modes
    def predict_logits(self, table: Table) -> Tensor:
        """Return ``(n_rows, n_outputs)`` logits. Temporary memory does not grow with the table."""
        logits = np.empty((table.n_rows, self.model.objective.n_outputs))
        for selection, rows, members in self.route_rows(table, self._chunk_rows):
            logits[selection] = self._average_logits(self._predict_network_logits(rows, members))
        logits += self.model.logit_offset
        return torch.from_numpy(logits)

    @use_default_modes
    def predict_members(self, table: Table, logit_shift: Tensor | float = 0.0) -> Tensor:
        """Return ``(n_networks, n_rows, n_columns)`` predictions, whose mean is the model's.

        If one temporal route has fewer networks than the other, its networks repeat.
        """
        model, objective = self.model, self.model.objective
        n_networks = max(
            sum(len(m.module.networks) for m in model.members if m.is_out_of_time == route)
            for route in (True, False)
        )
        logits = np.empty((n_networks, table.n_rows, objective.n_outputs))
        mean_logits = np.empty(logits.shape[1:])
        for selection, rows, members in self.route_rows(table, self._chunk_rows):
            member_logits = self._predict_network_logits(rows, members)
            network_logits = np.concatenate(member_logits)
            logits[:, selection] = network_logits.take(np.arange(n_networks), 0, mode="wrap")
            mean_logits[selection] = self._average_logits(member_logits)
        offset = model.logit_offset + np.asarray(logit_shift)
        predictions = _center_predictions(
            objective.link,
            torch.from_numpy(logits + offset),
            torch.from_numpy(mean_logits + offset),
        )
        return objective.label_encoder.decode(predictions)

    def route_rows(
        self, table: Table, chunk_rows: int
    ) -> Iterator[tuple[slice | np.ndarray, IndexedRows, list[MemberPredictor]]]:
        """Yield groups of rows: their indices in ``table``, the rows, and the members for them."""
        time_column = self.model.time_column
        for start in range(0, table.n_rows, chunk_rows):
            rows = self.lookup.index_rows(table.slice(start, start + chunk_rows))
            if time_column is None or not self.model.routes_by_time:
                yield slice(start, start + chunk_rows), rows, self.members
                continue
            is_out_of_time = rows.numbers[time_column.number_index] > time_column.end
            if self.model.incremental_state.has_out_of_time_rows:
                is_out_of_time |= np.isnan(rows.numbers[time_column.number_index])
            for route in (True, False):
                indices = np.flatnonzero(is_out_of_time == route)
                if len(indices):
                    members = [m for m in self.members if m.member.is_out_of_time == route]
                    routed = rows if len(indices) == len(is_out_of_time) else rows.take(indices)
                    yield start + indices, routed, members

    def _predict_network_logits(
        self, rows: IndexedRows, members: list[MemberPredictor]
    ) -> list[np.ndarray]:
        """Return ``(n_networks, n_rows, n_outputs)`` logits for each of one route's members."""
        route = members[0].member.is_out_of_time
        stacks = [stack for stack in self._stacks if stack.members[0].is_out_of_time == route]
        member_logits = [logits for stack in stacks for logits in stack.predict_logits(rows)]
        for member, logits in zip(members, member_logits, strict=True):
            if member.member.time_intercept:
                logits += member.compute_intercepts(rows).numpy()
        return member_logits

    def _average_logits(self, member_logits: list[np.ndarray]) -> np.ndarray:
        means = [logits.mean(0) if len(logits) > 1 else logits[0] for logits in member_logits]
        return self.model.objective.average_logits(list(map(torch.from_numpy, means))).numpy()


def _center_predictions(link: Link, logits: Tensor, mean_logits: Tensor) -> Tensor:
    """Return the networks' predictions, with the logit shift per row that gives the model's mean.

    The model adds its offsets after averaging, which a nonlinear link does not commute with. The
    shift is found by fixed-point iteration, and keeps the differences between the networks' logits.
    """
    expected_means = link.to_predictions(mean_logits)
    for _ in range(_MAX_CENTERING_STEPS):
        predictions = torch.stack([link.to_predictions(network) for network in logits])
        means = predictions.mean(0)
        if torch.allclose(means, expected_means, _CENTERING_TOLERANCE, 0):
            break
        logits = logits + (link.to_logits(expected_means) - link.to_logits(means))
    return predictions
