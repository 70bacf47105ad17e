"""Conversion of a model to a label encoder that an update has changed.

The conversion copies the whole model. It is rare, as it takes a twofold change of a regression
target, or the first missing label of a multilabel one.
"""

import copy
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.linalg import block_diag

from skctr._data.factorization import FactorizedData
from skctr._features.dynamic_array import DynamicArray
from skctr._features.encoder import FeatureEncoder
from skctr._features.ngram_fitting import make_codebook
from skctr._features.target_encoder import compute_priors, pair_columns
from skctr._inference.architecture import build_module
from skctr._inference.model import Member, Model, OptimizerState
from skctr._objectives.multi_output import list_column_encoders
from skctr._objectives.objective import Objective
from skctr._training.context import RandomStream
from skctr._training.knot_conversion import get_baseline_context
from skctr._training.stages.plan import FitPlan

# A logit of 0 is the best constant for all the rows so far. The bias itself learns slowly, and a
# network that must cancel a larger one becomes noisy.
_MAX_BIAS = 1.0
_OUTPUT_WEIGHT_PATTERN = re.compile(r"\.(mlp_head|cross_head|first_order|heads)\.")


class _Sample(NamedTuple):
    """Labels whose statistics span those of any row, as the old and the new objective have them."""

    old: np.ndarray  # (n_rows, n_old_statistics)
    new: np.ndarray  # (n_rows, n_new_statistics)
    weights: np.ndarray

    def fit_map(self, old_projection: np.ndarray, new_projection: np.ndarray) -> np.ndarray:
        """Return the matrix from one projection of the statistics, or of their sums, to the other.

        It is exact for the total weight and the mean, and a least-squares fit for the rank.
        """
        scales = np.sqrt(self.weights)[:, None]
        old, new = self.old @ old_projection * scales, self.new @ new_projection * scales
        return np.linalg.lstsq(old, new, rcond=1e-6)[0]


def convert_target(plan: FitPlan, model: Model, data: FactorizedData) -> Model:
    """Return ``model`` in terms of ``plan.objective``, with the same predictions.

    Only a constant intercept that is far from that of all the rows so far moves toward it.
    """
    old, new = model.objective, plan.objective
    old_columns, new_columns = (list_column_encoders(o.label_encoder) for o in (old, new))
    is_refitted = [a.knots is not b.knots for a, b in zip(old_columns, new_columns, strict=True)]
    if not any(is_refitted) and type(old.statistics) is type(new.statistics):
        return model
    sample, state = _make_sample(old, new), model.incremental_state
    matrix = sample.fit_map(np.eye(sample.old.shape[1]), np.eye(sample.new.shape[1]))
    totals, weights = (state.totals @ matrix).clip(0), plan.discount_replays(data).weights
    all_totals = totals + new.statistics.compute_totals(data.y, weights / state.sample_unit)
    members = []
    for number, member in enumerate(model.members):
        encoder = _convert_encoder(
            member.encoder, sample, all_totals, new.statistics.event_increments
        )
        member = replace(member, encoder=encoder)
        if any(len(column.knots) > 1 for column in old_columns):
            member = _convert_output(member, old, new)
        elif old.is_regression:
            member = _reinitialize_member(plan, model, member, number)
        members.append(member)
    # A row's statistics sum to 1, so a column of ones projects them to the offset's constant.
    old_codebook = np.pad(make_codebook(old.statistics), ((0, 0), (0, 1)), constant_values=1)
    ngram_map = sample.fit_map(old_codebook, make_codebook(new.statistics))
    return replace(
        model,
        ngram_models=[
            ngram_model.transform_targets(ngram_map[:-1], ngram_map[-1])
            for ngram_model in model.ngram_models
        ],
        objective=new,
        incremental_state=replace(state, totals=totals),
        members=members,
    )


def _make_sample(old: Objective, new: Objective) -> _Sample:
    """Of several regression outputs, a row observes at most one, so each is mapped on its own."""
    if not old.is_regression:
        old_y = new_y = np.eye(old.n_outputs + 1, old.n_outputs)
        weights = np.ones(len(old_y))
    else:
        columns = list_column_encoders(old.label_encoder)
        weights = np.concatenate([column.knot_weights for column in columns])
        labels = np.concatenate([column.origin + column.scale * column.knots for column in columns])
        if len(columns) > 1:
            is_observed = block_diag(*(np.ones((len(column.knots), 1)) for column in columns))
            labels = pd.DataFrame(np.where(is_observed, labels[:, None], np.nan))
            labels = labels.reindex(range(len(labels) + 1)).rename(columns=str)
            weights = np.append(weights, 1)
        old_y, new_y = old.label_encoder.encode(labels), new.label_encoder.encode(labels)
    statistics = old.statistics.compute(old_y), new.statistics.compute(new_y)
    return _Sample(statistics[0].toarray(), statistics[1].toarray(), weights)


def _convert_encoder(
    encoder: FeatureEncoder, sample: _Sample, totals: np.ndarray, increments: np.ndarray
) -> FeatureEncoder:
    """The priors become those of a fit on all the rows, whose statistics sum to ``totals``."""
    target_encoder = encoder.target_encoder
    if target_encoder is None:
        return encoder
    old_columns = target_encoder.statistic_columns
    columns = old_columns if len(old_columns) == len(totals) else pair_columns(old_columns)
    matrix = sample.fit_map(*(np.eye(c.max() + 1)[c] for c in (old_columns, columns)))
    priors, increments = compute_priors(columns, totals, increments)
    if decay := target_encoder.time_decay:
        matrix = block_diag(matrix, matrix)
        decay = replace(decay, totals=(decay.totals @ matrix).clip(0), event_increments=increments)
    target_encoder = replace(
        target_encoder, statistic_columns=columns, priors=priors, time_decay=decay
    )
    tables = [(table.array @ matrix).clip(0).astype(np.float32) for table in encoder.statistics]
    return replace(encoder.with_statistics(tables), target_encoder=target_encoder)


def _reinitialize_member(plan: FitPlan, model: Model, member: Member, number: int) -> Member:
    """A constant target has taught the network nothing, and may have saturated its output."""
    context, n_ids = plan.context, len(member.encoder.vocabulary)
    seed = context.make_seed(RandomStream.INITIALIZATION, number)
    module = build_module(context.params._network_type, model.architecture, member.encoder, seed)
    optimizer_state = OptimizerState(DynamicArray(np.ones(n_ids, np.float32)), [], 0.0)
    importance = member.importance._replace(weight=0.0)
    return replace(
        member,
        module=module,
        optimizer_state=optimizer_state,
        importance=importance,
        time_intercept=None,
    )


@torch.no_grad()
def _convert_output(member: Member, old: Objective, new: Objective) -> Member:
    """Each new logit is an affine function of the old one, for every regression link.

    The learning-rate schedule is rewound by the factor of the change, so that it is learned.
    """
    old_columns, new_columns = (list_column_encoders(o.label_encoder) for o in (old, new))
    origins = torch.tensor([column.origin for column in new_columns], dtype=torch.float64)
    scales = torch.tensor([column.scale for column in new_columns], dtype=torch.float64)
    predictions = old.predict(torch.arange(2).double()[:, None].expand(-1, old.n_outputs))
    logits = new.link.to_logits((predictions - origins) / scales).numpy()
    # An output whose label was constant starts again from the best constant.
    pairs = list(zip(old_columns, new_columns, strict=True))
    logits = np.where([len(a.knots) == 1 and a.knots is not b.knots for a, b in pairs], 0, logits)
    shifts, factors = logits[0], logits[1] - logits[0]

    module = copy.deepcopy(member.module)
    factor_column = module.bias.new_tensor(factors)[:, None]
    for name, weight in module.networks.named_parameters():
        if _OUTPUT_WEIGHT_PATTERN.search(name):
            weight.mul_(factor_column)
    scaled_bias = module.bias.cpu().numpy() * factors
    max_bias = np.maximum(_MAX_BIAS, np.abs(scaled_bias))
    bias = (scaled_bias + shifts).clip(-max_bias, max_bias)
    module.bias.copy_(torch.from_numpy(bias))
    if intercept := member.time_intercept:  # it takes what the bias cannot hold
        intercept = intercept.transform(factors, scaled_bias + shifts - bias)
    if splines := module.ramps:
        context = get_baseline_context(member)
        coefficients = splines.compute_coefficients(context)[0] * factor_column[..., None]
        splines.set_coefficients(coefficients, context)
    ratios = np.append(factors, [a.scale / b.scale for a, b in pairs])
    n_steps = member.optimizer_state.n_steps * float(min(ratios.min(), 1 / ratios.max()))
    optimizer_state = member.optimizer_state._replace(variances=[], n_steps=n_steps)
    return replace(member, module=module, optimizer_state=optimizer_state, time_intercept=intercept)
