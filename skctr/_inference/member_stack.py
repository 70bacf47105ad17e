"""Ensemble members that encode rows alike, and so predict them in one pass."""

from contextlib import nullcontext
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import torch

from skctr._features.encoder import FeatureEncoder, PositionLookup
from skctr._features.rows import IndexedRows
from skctr._inference.inputs import get_inference_batch_size, iterate_inputs
from skctr._inference.model import Member
from skctr._openmp import use_one_thread
from skctr.nn import Inputs
from skctr.nn.stacking import StackedModel

_MAX_STACKED_BATCH_FRACTION = 0.25  # above it, one member at a time is faster
_MIN_OPERATIONS_FOR_THREADS = 2**23  # multiply-adds; below it, waking a thread takes longer


class MemberStack:
    """Encodes rows once for all its members. A large batch then passes through each in turn."""

    def __init__(self, members: list[Member], precomputes_encodings: bool) -> None:
        self.members, self._precomputes_encodings = members, precomputes_encodings
        self.copies_weights = len(members[0].module.networks) == 1
        self._modules_by_size: dict[int, list[torch.nn.Module]] = {}

    @torch.inference_mode()
    def predict_logits(self, rows: IndexedRows) -> np.ndarray:
        """Return ``(n_members, n_networks, n_rows, n_outputs)`` logits, without time intercepts."""
        first, n_members = self.members[0], len(self.members)
        encoded = first.encoder.encode(rows, self._position_lookup)
        n_rows, batch_size = len(encoded.ids), get_inference_batch_size(first.module)
        fits_in_cache = n_rows * n_members <= _MAX_STACKED_BATCH_FRACTION * batch_size
        modules = self._get_modules(n_members if fits_in_cache else 1)
        batches = iterate_inputs(encoded, batch_size, first.module.bias.device)
        uses_threads = n_rows * self._n_dense_weights >= _MIN_OPERATIONS_FOR_THREADS
        with nullcontext() if uses_threads else use_one_thread():
            outputs = [_apply_modules(modules, inputs) for inputs in batches]
        logits = (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).cpu().numpy()
        logits = logits.transpose(1, 0, 2).astype(np.float64, order="C")
        return logits.reshape(n_members, -1, *logits.shape[1:])

    def _get_modules(self, size: int) -> list[torch.nn.Module]:
        """Return one module for each ``size`` members, or else the members' own modules."""
        if not self.copies_weights:
            return [member.module for member in self.members]
        if size not in self._modules_by_size:
            groups = batched((member.module for member in self.members), size, strict=True)
            self._modules_by_size[size] = list(map(StackedModel, groups))
        return self._modules_by_size[size]

    @cached_property
    def _n_dense_weights(self) -> int:
        return len(self.members) * self.members[0].module.n_dense_weights

    @cached_property
    def _position_lookup(self) -> PositionLookup:
        encoders = [member.encoder for member in self.members]
        return make_position_lookup(encoders, self._precomputes_encodings)


def group_into_stacks(members: list[Member]) -> list[list[Member]]:
    """Group consecutive members. Those of one temporal route usually form one group."""
    groups: list[list[Member]] = []
    for member in members:
        if groups and _can_stack(groups[-1][0], member):
            groups[-1].append(member)
        else:
            groups.append([member])
    return groups


def make_position_lookup(encoders: list[FeatureEncoder], precomputes: bool) -> PositionLookup:
    """Return a lookup of the target encodings of all ``encoders``, joined on the last axis."""

    def compute(table: int, indices: np.ndarray | None = None) -> np.ndarray:
        return np.concatenate([e.compute_positions(table, indices) for e in encoders], axis=-1)

    if not precomputes or encoders[0].target_encoder is None:
        return lambda table, indices, rows: compute(table, indices)
    tables = [compute(table) for table in range(len(encoders[0].statistics))]
    return lambda table, indices, rows: tables[table].take(indices, axis=0)


def _apply_modules(modules: list[torch.nn.Module], inputs: Inputs) -> torch.Tensor:
    """Each module gets its part of the target encodings."""
    if len(modules) == 1:
        return modules[0](inputs)
    parts = [None] * len(modules) if inputs.rates is None else inputs.rates.chunk(len(modules), 2)
    pairs = zip(modules, parts, strict=True)
    return torch.cat([module(inputs._replace(rates=part)) for module, part in pairs], dim=1)


def _can_stack(a: Member, b: Member) -> bool:
    """Whether their encoders differ only in the target statistics."""
    transforms: Any = zip(a.encoder.transforms, b.encoder.transforms, strict=True)
    return (
        len(a.module.networks) == len(b.module.networks) == 1
        and _describe_layout(a) == _describe_layout(b)
        and all(x is y or all(map(np.array_equal, x, y, strict=True)) for x, y in transforms)
        and np.array_equal(a.encoder.cross_index.keys, b.encoder.cross_index.keys)
    )


def _describe_layout(member: Member) -> tuple[object, ...]:
    encoder = member.encoder.target_encoder
    layout = (encoder.crosses, encoder.n_encodings, encoder.leaking_fields) if encoder else ()
    return member.is_out_of_time, *layout
