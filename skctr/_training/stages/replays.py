"""Which rows of an update the model has already counted, and the sketch of the others."""

from dataclasses import replace

import numpy as np

from skctr._data.factorization import FactorizedData
from skctr._data.splits.folds import Split
from skctr._data.splits.row_hasher import RowHasher
from skctr._features.seen_samples import SeenSampleSketch, make_fingerprints
from skctr._hashing import factorize_keys, find_first_indices
from skctr._inference.model import IncrementalState, Member, Model
from skctr._objectives.multi_output import MultiOutputEncoder
from skctr._objectives.regression_labels import RegressionEncoder
from skctr._training.stages.plan import FitPlan, UpdateRows


def detect_replays(
    plan: FitPlan, data: FactorizedData, model: Model
) -> tuple[FitPlan, SeenSampleSketch]:
    """Return the plan with its ``update_rows``, and the model's sketch after the comparison."""
    keys = RowHasher.for_all_fields(plan.schema)(data)
    fingerprints = make_fingerprints(keys, _compute_label_codes(plan, data.y))
    replays, sketch = model.incremental_state.seen_samples.detect_replays(fingerprints)
    is_counted = model.vocabulary.rare_id_counter.mask_counted_rows(keys)
    rows = UpdateRows(
        keys,
        fingerprints,
        1 - replays.probabilities,
        replays.has_conflict,
        (replays.probabilities < 1) & (~is_counted | replays.allows_duplicate),
    )
    return replace(plan, update_rows=rows), sketch


def sketch_new_rows(plan: FitPlan, split: Split) -> SeenSampleSketch:
    """Replicas of one sample count once, as they are no evidence that rows match by chance."""
    data, is_new = split.data, split.data.mask_first_fragments()
    if rows := plan.update_rows:
        fingerprints = rows.fingerprints[data.row_indices]
        has_conflict = rows.has_conflict[data.row_indices]
        is_new &= rows.new_fractions[data.row_indices] > 0.5
    else:
        keys = RowHasher.for_all_fields(plan.schema)(data)
        fingerprints = make_fingerprints(keys, _compute_label_codes(plan, data.y))
        has_conflict = np.zeros(len(data), bool)
    sample_keys = split.duplicate_keys.astype(np.uint64) ^ fingerprints.astype(np.uint64) << 32
    new_rows = find_first_indices(factorize_keys(sample_keys)[0])
    new_rows = new_rows[is_new[new_rows]]
    return SeenSampleSketch.from_rows(fingerprints[new_rows], has_conflict[new_rows])


def shrink_sketch(state: IncrementalState, members: list[Member]) -> IncrementalState:
    n_weights = sum(weight.numel() for member in members for weight in member.module.parameters())
    return replace(state, seen_samples=state.seen_samples.shrink(n_weights))


def _compute_label_codes(plan: FitPlan, y: np.ndarray) -> np.ndarray:
    encoder = plan.objective.label_encoder
    if isinstance(encoder, RegressionEncoder | MultiOutputEncoder):
        return encoder.hash_labels(y)
    return plan.objective.statistics.compute_codes(y)
