"""Refitting of a member's knots in an update, with weights that keep its predictions."""

from dataclasses import replace

import numpy as np
import torch

from skctr._data.factorization import FactorizedData
from skctr._features.knot_refitting import initialize_histogram, update_transform
from skctr._features.numeric_transforms import mask_raw_numbers
from skctr._features.quantile_transform import N_KNOTS, QuantileTransform
from skctr._inference.model import IncrementalState, Member
from skctr._training.stages.plan import FitPlan, MemberPlan

_OLD_KNOT_WEIGHT = 100.0  # in the least squares, since a discrete feature has no other values


def refit_knots(
    plan: FitPlan,
    member_plan: MemberPlan,
    member: Member,
    data: FactorizedData,
    previous: IncrementalState,
) -> tuple[Member, np.ndarray]:
    """Return ``member`` and its fields' histograms. Its module must be a copy, and is modified."""
    encoder, weights = member.encoder, plan.discount_replays(data).weights
    is_used = (weights > 0) & ~(data.times > member_plan.max_time)
    numbers, weights = data.numbers[:, is_used], weights[is_used]
    transforms, is_raw = (
        [*encoder.transforms],
        mask_raw_numbers(plan.schema, encoder.uses_raw_numbers),
    )
    if previous.knot_histograms:
        histograms = previous.knot_histograms[member_plan.number].copy()
    else:
        weight = previous.total_weight / previous.weight_unit
        fields = zip(transforms, data.numbers, is_raw, strict=True)
        histograms = np.array([initialize_histogram(t, x, weight, raw) for t, x, raw in fields])
    min_frequency = plan.context.params.min_frequency
    horizon_index = plan.time_column.number_index if plan.time_column and plan.time_bins else None
    for index, old in enumerate(encoder.transforms):
        is_masked = np.isinf(old.knots[0])
        if is_masked or (member.is_out_of_time and index == horizon_index):
            continue
        transforms[index], histograms[index] = update_transform(
            old, histograms[index], numbers[index], weights, is_raw[index], min_frequency
        )
        if transforms[index].knots is old.knots or is_raw[index]:
            continue
        if index in plan.schema.monotonic_directions:
            _convert_spline(member, index, old, transforms[index])
        else:
            _convert_embedding(member, index, old, transforms[index])
    return replace(member, encoder=replace(encoder, transforms=transforms)), histograms


def get_baseline_context(member: Member) -> torch.Tensor:
    """Return the ``(1, width)`` mean input of the monotonic splines' gates."""
    means = [mean.ravel() for mean in member.importance.baseline[:2] if mean is not None]
    return torch.from_numpy(np.concatenate(means)).to(member.module.bias)[None]


@torch.no_grad()
def _convert_embedding(
    member: Member, index: int, old: QuantileTransform, new: QuantileTransform
) -> None:
    """Project the piecewise-linear embedding onto the new knots, by least squares."""
    curves = member.module.embedding.curves
    assert curves is not None
    values = np.append(old.knots, np.interp(np.arange(N_KNOTS), new.positions, new.knots))
    weights = np.append(np.full(len(old.knots), _OLD_KNOT_WEIGHT), np.ones(N_KNOTS + 1))
    weights[-1] = old.missing_position < 0

    def compute_basis(transform: QuantileTransform) -> np.ndarray:
        positions = np.append(np.interp(values, transform.knots, transform.positions), -1)
        return weights[:, None] * (positions[:, None] - np.arange(N_KNOTS) + 0.5).clip(-0.5, 0.5)

    projection = np.linalg.lstsq(compute_basis(new), compute_basis(old))[0]
    increments = curves.increments[index]
    increments.copy_(torch.from_numpy(projection).to(increments) @ increments)


@torch.no_grad()
def _convert_spline(
    member: Member, index: int, old: QuantileTransform, new: QuantileTransform
) -> None:
    """Resample the monotonic spline as it is for an average row, and keep its mean output.

    A coefficient of 0 would have no gradient, so none falls below the smallest old one.
    """
    splines, context = member.module.ramps, get_baseline_context(member)
    assert splines is not None
    slot = splines.feature_indices.tolist().index(index)

    def compute_mean_output(transform: QuantileTransform) -> torch.Tensor:
        numbers = context.new_zeros(len(old.knots), len(splines.is_constrained))
        positions = np.interp(old.knots, transform.knots, transform.positions)
        numbers[:, index] = torch.from_numpy(positions).to(numbers)
        return splines(splines.split(numbers)[1], context).mean(0)

    old_output, coefficients = compute_mean_output(old), splines.compute_coefficients(context)[0]
    values = np.interp(np.arange(N_KNOTS + 1), new.positions, new.knots)
    old_positions = np.interp(values, old.knots, old.positions)
    overlaps = np.diff((old_positions[:, None] - np.arange(N_KNOTS)).clip(0, 1), axis=0)
    resampled = coefficients[:, slot] @ torch.from_numpy(overlaps.T).to(coefficients)
    coefficients[:, slot] = resampled.maximum(coefficients[:, slot].amin(1, keepdim=True))

    gates = splines.gates.weight.unflatten(0, splines.heights.shape[:3])[:, slot]
    segment_size = splines.heights.shape[3]
    old_segments = old_positions[segment_size // 2 :: segment_size] // segment_size
    gates.copy_(gates[:, old_segments.astype(int).tolist()])
    splines.set_coefficients(coefficients, context)
    member.module.bias.add_(old_output - compute_mean_output(new))
