"""Attribution of a member's output to the table's columns."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from skctr._data.fields.base import Field
from skctr._data.fields.text import TextField
from skctr._features.encoder import CROSS_TABLE, FeatureEncoder
from skctr._features.target_encoder import STEPS_PER_KNOT
from skctr._inference.integrated_gradients import Baseline, OutputFunction, integrate_gradients
from skctr.nn import FieldModel, Views

CHUNK_ELEMENTS = 2**20  # in the field embeddings of the rows that are attributed at once


def attribute_to_columns(
    encoder: FeatureEncoder,
    module: FieldModel,
    embedded: Views,
    baseline: Baseline,
    output: OutputFunction,
    n_steps: int,
    ids: np.ndarray,
    background_ids: np.ndarray,
) -> np.ndarray:
    """Return ``(n_rows, n_columns)`` attributions of each row's ``output`` less the baseline's.

    ``ids`` are the rows' vocabulary indices, ``(n_id_fields, n_rows)``. ``background_ids`` are
    samples to replace them with: ``(n_id_fields, n_samples, n_rows)``, or broadcastable to that.
    """
    slot_attributions, gradients = integrate_gradients(module, embedded, baseline, output, n_steps)
    attributions = slot_attributions.cpu().numpy()
    if encoder.crosses:
        first = module.embedding.first_id_field
        corrections = _divide_crosses(encoder, module, gradients[:, first:], ids, background_ids)
        attributions[:, first : first + len(ids)] += corrections.T
    return attributions @ _map_slots_to_columns(encoder)


def sample_ids(encoder: FeatureEncoder, n_samples: int) -> np.ndarray:
    """Return a systematic sample of each field's ids by frequency: ``(n_id_fields, n_samples)``."""
    namespaces = encoder.vocabulary.namespaces
    counts = encoder.count_ids().astype(float) + 1e-3
    order, totals = namespaces.argsort(kind="stable"), np.bincount(namespaces, counts)[:, None]
    quantiles = totals.cumsum(0) - totals * (np.arange(n_samples) + 0.5) / n_samples
    ids = order[counts[order].cumsum().searchsorted(quantiles)][encoder.schema.namespaces]
    return np.random.default_rng(0).permuted(ids, axis=1).astype(np.int32)


@torch.no_grad()
def _divide_crosses(
    encoder: FeatureEncoder,
    module: FieldModel,
    gradients: Tensor,
    ids: np.ndarray,
    background_ids: np.ndarray,
) -> np.ndarray:
    """Return each id field's correction to an equal division of its crosses' attributions.

    It approximates the Shapley value from the two extreme coalitions: only this field has the
    row's id, and all fields but this one have.
    """
    target_encoder, embedding = encoder.target_encoder, module.embedding.rates
    assert target_encoder is not None
    assert embedding is not None
    keys, corrections = encoder.vocabulary.keys, np.zeros(ids.shape)
    for cross, fields in enumerate(map(list, encoder.crosses)):
        actual, background = keys[ids[fields]][:, None], keys[background_ids[fields]]
        cross_keys = np.stack(
            [background.sum(0) - background + actual, actual.sum(0) - actual + background]
        )
        cross_keys += target_encoder.cross_salts[cross]
        indices = encoder.cross_index.get_indices(cross_keys, cross)
        positions = torch.from_numpy(encoder.compute_positions(CROSS_TABLE, indices)).to(gradients)
        slot = len(ids) + cross
        embeddings = embedding.mean_of(slot, positions.movedim(2, -1) / STEPS_PER_KNOT)
        with_field_only, without_field = (embeddings * gradients[:, slot]).sum(-1).cpu().numpy()
        differences = with_field_only - without_field
        corrections[fields] += (differences - differences.mean(0)) / 2
    return corrections


def _map_slots_to_columns(encoder: FeatureEncoder) -> sparse.csr_array:
    """Return ``(n_slots, n_columns)`` weights, which divide a slot equally among its columns."""
    schema, is_raw = encoder.schema, encoder.uses_raw_numbers
    slots = [[field] for field in (schema.id_fields if is_raw else schema.fields)]
    slots += [[schema.id_fields[index] for index in cross] for cross in encoder.crosses]
    slots += [[schema.id_fields[index] for index in pair] for pair in schema.histories.items()]
    slots += [[field] for field in schema.numeric_fields if is_raw]
    slots += [[schema.fields[index]] for index in schema.monotonic_directions]
    entries = [
        (1 / len(fields) / len(columns), slot, column)
        for slot, fields in enumerate(slots)
        for columns in map(_get_source_columns, fields)
        for column in columns
    ]
    weights, *indices = zip(*entries, strict=True)
    return sparse.csr_array((weights, indices), shape=(len(slots), schema.n_columns))


def _get_source_columns(field: Field) -> list[int]:
    if isinstance(field, TextField):
        return field.source_columns
    return list(range(field.column_index, field.column_index + field.n_columns))
