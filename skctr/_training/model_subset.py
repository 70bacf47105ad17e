"""The part of a model that an update's rows refer to, so that its cost follows those rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from skctr._data.factorization import FactorizedData
from skctr._features.dynamic_array import DynamicArray
from skctr._features.key_index import KeyIndex
from skctr._features.vocabulary import Vocabulary
from skctr._inference.architecture import build_module
from skctr._inference.model import Member, Model
from skctr._training.context import FitContext, RandomStream


class Subset(NamedTuple):
    """Indices into a member's tables. Each array begins with the table's OOV entries."""

    ids: np.ndarray
    cross_keys: np.ndarray

    @property
    def by_table(self) -> tuple[np.ndarray, ...]:
        """In the order of ``FeatureEncoder.statistics``, which may lack the last."""
        return self.ids, self.cross_keys, self.ids


def find_subsets(context: FitContext, model: Model, data: FactorizedData) -> list[Subset]:
    """Return each member's subset. Callbacks see the whole model, so with them it is complete."""

    def find_indices(index: KeyIndex, keys: list[np.ndarray]) -> np.ndarray:
        if context.callbacks:
            return np.arange(len(index))
        indices = index.get_indices(np.concatenate(keys), 0) if keys else np.empty(0, int)
        return np.union1d(np.arange(len(keys)), indices)

    ids, subsets = find_indices(model.vocabulary, [unique.keys for unique in data.uniques]), []
    for encoder in (member.encoder for member in model.members):
        cross_keys = []
        if target_encoder := encoder.target_encoder:
            cross_keys = [target_encoder.hash_cross(data, i) for i in range(len(encoder.crosses))]
        subsets.append(Subset(ids, find_indices(encoder.cross_index, cross_keys)))
    return subsets


def copy_subset(
    context: FitContext, model: Model, member: Member, subset: Subset, vocabulary: Vocabulary
) -> Member:
    """Return an independent copy of ``member``. ``vocabulary`` begins with ``subset.ids``."""
    tables = zip(member.encoder.statistics, subset.by_table, strict=False)
    encoder = replace(
        member.encoder.with_statistics([table.array[indices] for table, indices in tables]),
        vocabulary=vocabulary,
        cross_index=member.encoder.cross_index.subset(subset.cross_keys),
    )
    weights = member.module.state_dict()
    weights["embedding.table"] = weights["embedding.table"][torch.from_numpy(subset.ids)]
    seed = context.make_seed(RandomStream.INITIALIZATION, len(member.history))
    module = build_module(context.params._network_type, model.architecture, encoder, seed, weights)
    accumulators = DynamicArray(member.optimizer_state.accumulators.array[subset.ids])
    # Many epochs on a few rows must not use up the learning-rate schedule of the rows to come.
    n_steps = min(member.optimizer_state.n_steps, model.incremental_state.n_rows)
    return replace(
        member,
        encoder=encoder,
        module=module.to(context.device).eval(),
        optimizer_state=member.optimizer_state._replace(accumulators=accumulators, n_steps=n_steps),
        history=member.history[-1:],
    )


def add_new_embeddings(member: Member) -> None:
    """Extend a copy to its vocabulary. A new id starts from the OOV embedding that stood for it."""
    table = member.module.embedding.table
    oov_ids = torch.from_numpy(member.encoder.vocabulary.namespaces[len(table) :].astype(np.int64))
    table.data = torch.cat([table.data, table.data[oov_ids]])
    member.optimizer_state.accumulators.extend(np.ones(len(oov_ids), np.float32))


def write_back(member: Member, updated: Member, subset: Subset) -> Member:
    """Write an updated copy into ``member``'s tables in place, and return the merged member.

    The caller extends the shared vocabulary.
    """
    encoder, new_crosses = member.encoder, slice(len(subset.cross_keys), None)
    cross_index = updated.encoder.cross_index
    encoder.cross_index.append(cross_index.keys[new_crosses], cross_index.namespaces[new_crosses])
    for table, rows, indices in zip(
        encoder.statistics, updated.encoder.statistics, subset.by_table, strict=False
    ):
        _write_rows(table, rows.array, indices)
    accumulators = member.optimizer_state.accumulators
    _write_rows(accumulators, updated.optimizer_state.accumulators.array, subset.ids)

    embeddings, n_known = updated.module.embedding.table, len(subset.ids)
    full_table = member.module.embedding.table.data.to(embeddings.device)
    full_table = _extend_tensor(full_table, embeddings.data[n_known:])
    full_table[torch.from_numpy(subset.ids)] = embeddings.data[:n_known]
    embeddings.data = full_table
    member.history.extend(updated.history[1:])
    return replace(
        updated,
        encoder=replace(
            updated.encoder,
            vocabulary=encoder.vocabulary,
            cross_index=encoder.cross_index,
            statistics=encoder.statistics,
        ),
        optimizer_state=updated.optimizer_state._replace(accumulators=accumulators),
        history=member.history,
    )


def _write_rows(table: DynamicArray, rows: np.ndarray, indices: np.ndarray) -> None:
    """The first ``len(indices)`` rows replace those of ``table``, and the others are appended."""
    table.extend(rows[len(indices) :])
    table.array[indices] = rows[: len(indices)]


def _extend_tensor(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Append ``rows`` in amortized constant time per row, as ``DynamicArray`` does."""
    n_rows, width = len(table) + len(rows), table.shape[1]
    if table.untyped_storage().nbytes() < n_rows * width * table.itemsize:
        storage = table.new_empty(n_rows + n_rows // 4, width)
        storage[: len(table)] = table
        table = storage[: len(table)]
    extended = table.as_strided((n_rows, width), (width, 1))
    extended[len(table) :] = rows
    return extended
