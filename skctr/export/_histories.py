"""Subgraphs for histories: their most recent entries, and their matches with the candidate."""

import numpy as np
from onnxscript import OpBuilder, ir

from skctr._data.fields.histories import HistoryField
from skctr._data.schema import Schema
from skctr.export._fields import MultiValuedIds, read_numbers
from skctr.export._operators import add_constant


def read_history(
    op: OpBuilder, schema: Schema, bag: MultiValuedIds, inputs: dict[str, ir.Value]
) -> tuple[MultiValuedIds, ir.Value]:
    """Return the entries of ``HistoryField.read``, and those of ``compute_match_features``.

    ``bag`` holds all the entries of the field's ``(n, max_length)`` padded strings.
    """
    field = schema.id_fields[bag.field_index]
    assert isinstance(field, HistoryField)
    candidate_field = schema.id_fields[schema.histories[bag.field_index]]
    lists, candidates = inputs[str(field.name)], inputs[str(candidate_field.name)]
    is_present = op.Not(op.Equal(lists, op.Constant(value_string="")))
    axis = add_constant(op, np.array(1))
    ranks = op.CumSum(op.Cast(is_present, to=ir.DataType.DOUBLE), axis, reverse=1)
    is_kept = op.And(is_present, op.LessOrEqual(ranks, float(field.max_length)))
    weights = op.Where(is_kept, op.Reciprocal(ranks), 0.0)

    entry_weights = op.Compress(weights, op.Reshape(is_present, [-1]))
    columns = bag.row_indices, bag.ids, entry_weights
    is_entry_kept = op.Greater(entry_weights, 0.0)
    bag = MultiValuedIds(bag.field_index, *(op.Compress(x, is_entry_kept) for x in columns))

    if candidates.dtype != ir.DataType.STRING:
        lists = op.Cast(read_numbers(op, candidate_field, lists), to=candidates.dtype)
    is_match = op.And(is_kept, op.Equal(lists, candidates))
    counts, match_weights, lengths = (
        op.ReduceSum(op.Cast(values, to=ir.DataType.FLOAT), [1])
        for values in (is_match, op.Where(is_match, weights, 0.0), is_kept)
    )
    log_counts, log_lengths = (op.Log(op.Add(values, 1.0)) for values in (counts, lengths))
    return bag, op.Concat(op.Sign(counts), log_counts, match_weights, log_lengths, axis=1)


def concat_entries(
    op: OpBuilder, histories: list[MultiValuedIds], n_id_fields: int
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return the ids, slots and weights of all entries, as in ``nn.Members``."""
    slots = [op.Add(op.Mul(bag.row_indices, n_id_fields), bag.field_index) for bag in histories]
    weights = op.Concat(*(bag.weights for bag in histories), axis=0)
    ids = op.Concat(*(bag.ids for bag in histories), axis=0)
    return ids, op.Concat(*slots, axis=0), op.Cast(weights, to=ir.DataType.FLOAT)
