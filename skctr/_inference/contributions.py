"""Each column's contribution to each row's logit."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from skctr._data.fields.base import Field
from skctr._data.table import Table
from skctr._features.rows import IndexedRows
from skctr._inference.attribution import CHUNK_ELEMENTS, attribute_to_columns, sample_ids
from skctr._inference.inputs import count_batch_rows, iterate_inputs
from skctr._inference.integrated_gradients import OutputFunction, to_baseline_row
from skctr._inference.predictor import MemberPredictor, Predictor

_N_INTEGRATION_STEPS = 3
_N_BACKGROUND_SAMPLES = 8


def compute_contributions(predictor: Predictor, table: Table, output: int) -> np.ndarray:
    """Return ``(n_rows, n_columns + 1)``, with the baseline last. A row sums to its logit."""
    model, objective = predictor.model, predictor.model.objective
    contributions = np.empty((table.n_rows, table.n_columns + 1))
    background_ids = sample_ids(model.members[0].encoder, _N_BACKGROUND_SAMPLES)[..., None]
    chunk_rows = count_batch_rows(model.members[0].module, CHUNK_ELEMENTS)
    for selection, rows, members in predictor.route_rows(table, chunk_rows):
        # The logits of an ensemble's mean softmax are log-probabilities.
        normalizes = len(members) > 1 and not objective.link.is_monotonic
        select_output = partial(_select_output, output, normalizes)
        explanations = [_explain(member, rows, background_ids, select_output) for member in members]
        attributions, member_logits, member_baselines = zip(*explanations, strict=True)
        logits = objective.average_logits([*member_logits])[:, output].numpy()
        baseline = objective.average_logits([*member_baselines])[:, output].numpy()
        contributions[selection, :-1] = rescale_to_sum(np.mean(attributions, 0), logits - baseline)
        contributions[selection, -1] = baseline + model.logit_offset[output]
    for field in model.schema.column_fields:
        if field.n_columns > 1:
            _assign_to_active_columns(contributions, field, table)
    return contributions


def rescale_to_sum(attributions: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Distribute each row's integration error over its columns, in proportion to their size."""
    magnitudes = np.abs(attributions) + 1e-30
    errors = totals - attributions.sum(1)
    return attributions + magnitudes * (errors / magnitudes.sum(1))[:, None]


def _select_output(output: int, normalizes: bool, logits: Tensor) -> Tensor:
    return (logits.log_softmax(1) if normalizes else logits)[:, output]


@torch.no_grad()
def _explain(
    predictor: MemberPredictor,
    rows: IndexedRows,
    background_ids: np.ndarray,
    output: OutputFunction,
) -> tuple[np.ndarray, Tensor, Tensor]:
    """Return one member's attributions, its logits of the rows, and those of its baseline."""
    member = predictor.member
    module, baseline = member.module, member.importance.baseline
    device = module.bias.device
    embedded = module.embed(next(iterate_inputs(predictor.encode(rows), len(rows.dense), device)))
    attributions = attribute_to_columns(
        member.encoder,
        module,
        embedded,
        baseline,
        output,
        _N_INTEGRATION_STEPS,
        rows.ids,
        background_ids,
    )
    logits, baseline_logits = (
        module.read(inputs).cpu().double().mean(1)
        for inputs in (embedded, to_baseline_row(baseline, device))
    )
    intercepts = predictor.compute_intercepts(rows)
    if predictor.time_index is None:
        return attributions, logits + intercepts, baseline_logits + intercepts
    time_column = member.encoder.schema.fields[predictor.time_index].column_index
    attributions[:, time_column] += (output(logits + intercepts) - output(logits)).numpy()
    return attributions, logits + intercepts, baseline_logits


def _assign_to_active_columns(contributions: np.ndarray, field: Field, table: Table) -> None:
    """Move a one-hot field's contribution, in place, to the columns that hold a 1."""
    start, stop = field.column_index, field.column_index + field.n_columns
    block = contributions[:, start:stop]
    is_active = table.get_indicator_matrix(start, stop).toarray()
    rows = is_active.any(axis=1)
    block[rows] = is_active[rows] * (block[rows].sum(1) / is_active[rows].sum(1))[:, None]
