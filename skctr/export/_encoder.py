"""Subgraphs for one ensemble member's embeddings, quantile transforms and target encodings.

``ids`` is always the ``(n, n_id_fields)`` matrix of vocabulary indices.
"""

from functools import cache

import numpy as np
from onnxscript import OpBuilder, ir

from skctr._features.encoder import (
    CROSS_TABLE,
    ID_TABLE,
    ROUNDING_OFFSET,
    FeatureEncoder,
    get_entry_table,
)
from skctr._features.quantile_transform import N_KNOTS, QuantileTransform
from skctr._features.target_encoder import STEPS_PER_KNOT
from skctr._inference.model import Member
from skctr._inference.time_intercept import TimeIntercept
from skctr.export._fields import MultiValuedIds
from skctr.export._operators import (
    add_constant,
    gather_constant,
    get_length,
    map_keys,
    sum_segments,
)


def gather_embeddings(
    op: OpBuilder, member: Member, table: ir.Value, ids: ir.Value, multi_ids: list[MultiValuedIds]
) -> ir.Value:
    """Return ``(n, n_id_fields, dim)`` embeddings, plus the weighted sums of ``multi_ids``.

    ``table`` is the member's embedding table. Histories are left for its module to pool.
    """
    schema, dim = member.encoder.schema, member.module.embedding.dim
    field_indices = np.arange(len(schema.id_fields))
    embeddings = op.Gather(table, ids)
    for bag in multi_ids:
        if bag.field_index in schema.histories:
            continue
        weights = op.Unsqueeze(op.Cast(bag.weights, to=ir.DataType.FLOAT), [1])
        weighted = op.Mul(op.Gather(table, bag.ids), weights)
        sums = sum_segments(op, weighted, bag.row_indices, get_length(op, ids), dim)
        field_mask = (field_indices == bag.field_index)[:, None].astype(np.float32)
        padded_sums = op.Mul(op.Unsqueeze(sums, [1]), add_constant(op, field_mask))
        embeddings = op.Add(embeddings, padded_sums)
    return embeddings


def apply_quantile_transforms(
    op: OpBuilder, transforms: list[QuantileTransform], numbers: ir.Value
) -> ir.Value:
    """Map ``(n, n_numbers)`` float64 values to float32 knot positions of the same shape.

    Computes ``np.interp`` as the sum over segments of ``clip((x - start) / width, 0, 1) * height``.
    """
    shape = (len(transforms), N_KNOTS - 1)
    starts, widths, heights = np.zeros(shape), np.ones(shape), np.zeros(shape)
    for index, transform in enumerate(transforms):
        n_segments = len(transform.knots) - 1
        starts[index, :n_segments] = transform.knots[:-1]
        widths[index, :n_segments] = np.diff(transform.knots)
        heights[index, :n_segments] = np.diff(transform.positions)
    first_positions = np.array([transform.positions[0] for transform in transforms], float)
    missing_positions = np.array([transform.missing_position for transform in transforms], float)

    offsets = op.Sub(op.Unsqueeze(numbers, [2]), add_constant(op, starts))
    fractions = op.Clip(op.Div(offsets, add_constant(op, widths)), 0.0, 1.0)
    increments = op.ReduceSum(op.Mul(fractions, add_constant(op, heights)), [2], keepdims=0)
    positions = op.Add(increments, add_constant(op, first_positions))
    positions = op.Where(op.IsNaN(numbers), add_constant(op, missing_positions), positions)
    return op.Cast(positions, to=ir.DataType.FLOAT)


def evaluate_time_intercept(op: OpBuilder, intercept: TimeIntercept, times: ir.Value) -> ir.Value:
    """Map ``(n, 1)`` float64 times to ``(n, n_outputs)`` logit offsets, as a sum of ramps."""
    knots, values = intercept.knots, intercept.values
    times = op.Where(op.IsNaN(times), add_constant(op, np.array([intercept.current_time])), times)
    offsets = op.Sub(times, add_constant(op, knots[:-1]))
    fractions = op.Clip(op.Div(offsets, add_constant(op, np.diff(knots))), 0.0, 1.0)
    increments = op.MatMul(fractions, add_constant(op, np.diff(values, axis=0)))
    return op.Add(increments, add_constant(op, values[0]))


def gather_target_encodings(
    op: OpBuilder, encoder: FeatureEncoder, ids: ir.Value, multi_ids: list[MultiValuedIds]
) -> ir.Value:
    """Return ``(n, n_id_fields + n_crosses, n_encodings)`` float32 knot positions."""
    assert encoder.target_encoder is not None
    n_encodings = encoder.target_encoder.n_encodings
    get_table = cache(lambda index: add_constant(op, encoder.compute_positions(index)))
    encodings = op.Cast(op.Gather(get_table(ID_TABLE), ids), to=ir.DataType.FLOAT)
    field_indices = np.arange(len(encoder.schema.id_fields))
    for bag in multi_ids:
        if not encoder.schema.id_fields[bag.field_index].pools_target_encodings:
            continue
        table = get_table(get_entry_table(encoder.schema, bag.field_index))
        has_ids, means = _average_encodings(op, table, bag, get_length(op, ids), n_encodings)
        field_mask = add_constant(op, field_indices[:, None] == bag.field_index)
        encodings = op.Where(op.And(has_ids, field_mask), means, encodings)
    if encoder.target_encoder.leaking_fields:
        is_leaking = np.isin(field_indices, encoder.target_encoder.leaking_fields)[:, None]
        unseen = add_constant(op, encoder.target_encoder.unseen_positions.astype(np.float32))
        encodings = op.Where(add_constant(op, is_leaking), unseen, encodings)
    if encoder.crosses:
        crosses = op.Gather(get_table(CROSS_TABLE), _look_up_crosses(op, encoder, ids))
        encodings = op.Concat(encodings, op.Cast(crosses, to=ir.DataType.FLOAT), axis=1)
    return op.Div(encodings, float(STEPS_PER_KNOT))


def _average_encodings(
    op: OpBuilder, table: ir.Value, bag: MultiValuedIds, n_rows: ir.Value, n_encodings: int
) -> tuple[ir.Value, ir.Value]:
    """Return an ``(n, 1, 1)`` mask of non-empty rows, and ``(n, 1, n_encodings)`` rounded means."""
    encodings = op.Cast(op.Gather(table, bag.ids), to=ir.DataType.DOUBLE)
    weighted = op.Mul(encodings, op.Unsqueeze(bag.weights, [1]))
    sums = op.Unsqueeze(sum_segments(op, weighted, bag.row_indices, n_rows, n_encodings), [1])
    total_weights = op.Unsqueeze(sum_segments(op, bag.weights, bag.row_indices, n_rows), [1, 2])
    means = op.Floor(op.Add(op.Div(sums, total_weights), ROUNDING_OFFSET))
    return op.Greater(total_weights, 0.0), op.Cast(means, to=ir.DataType.FLOAT)


def _look_up_crosses(op: OpBuilder, encoder: FeatureEncoder, ids: ir.Value) -> ir.Value:
    """Return ``(n, n_crosses)`` indices into the table of feature-cross encodings."""
    assert encoder.target_encoder is not None
    salts, key_index = encoder.target_encoder.cross_salts.view(np.int64), encoder.cross_index
    id_hashes = gather_constant(op, encoder.vocabulary.keys.view(np.int64), ids)
    columns = []
    for cross_index, field_indices in enumerate(encoder.crosses):
        hashes = add_constant(op, salts[[cross_index]])
        for field_index in field_indices:  # ReduceSum may round via float64; Add wraps exactly
            hashes = op.Add(hashes, op.Gather(id_hashes, [int(field_index)], axis=1))
        entry_indices = np.flatnonzero(key_index.namespaces == cross_index)[1:]  # without the OOV
        entry_hashes = key_index.keys[entry_indices].view(np.int64)
        columns.append(map_keys(op, hashes, entry_hashes, entry_indices, cross_index))
    return op.Concat(*columns, axis=1)
