"""The members of the ensemble: their number, their validation rows and their training order."""

from collections.abc import Iterator

import numpy as np
import torch

from skctr._data.factorization import FactorizedData
from skctr._data.sources.base import RowSource
from skctr._data.splits.folds import GOLDEN_RATIO, Splitter
from skctr._data.splits.holdout import (
    Holdout,
    make_latest_holdout,
    make_random_holdouts,
    make_time_blocks,
)
from skctr._inference.model import Member
from skctr._objectives.objective import Objective
from skctr._training.batches import Batch
from skctr._training.context import FitContext
from skctr._training.stages.plan import FitPlan, MemberPlan

_SMALL_SAMPLE_MEMBERS, _MAX_SMALL_SAMPLE_ROWS = 5, 100_000
_MAX_MEMBERS, _MAX_ENSEMBLE_ROWS = 6, 500_000
_MIN_PAIR_IMPROVEMENT = 0.01  # the fraction of the loss that two more members must promise
_MIN_ROUTED_FRACTION = 0.1  # of the user's validation rows, for a member to stop on them
_AUTO_FRACTION, _SMALL_SAMPLE_FRACTION = 0.1, 0.2  # of the rows, for validation_fraction="auto"
_MIN_AUTO_SAMPLES = 20  # with fewer, "auto" holds out no random rows
_MIN_ROWS_PER_SIDE, _MIN_BLOCKS_PER_SIDE = 200, 2  # with fewer expected, a side may be empty
_FOLD_OFFSET = 1 - GOLDEN_RATIO  # between members that have no random holdout


def plan_members(
    plan: FitPlan, source: RowSource, sample: FactorizedData
) -> tuple[MemberPlan, ...]:
    """A member stops on the user's validation rows if it would predict them, or on a holdout."""
    routes, members = _list_routes(plan), list[MemberPlan]()
    n_required, n_planned = _count_members(plan, source, len(routes))
    if plan.context.params.out_of_time_only:
        routes = routes[:1]
    for is_out_of_time in routes:
        uses_validation_set = source.validation_set is not None and (
            len(routes) == 1
            or plan.mask_routed_validation_rows(source, is_out_of_time).mean()
            >= _MIN_ROUTED_FRACTION
        )
        uses_scorer = _can_use_scorer(plan, source, sample, bool(uses_validation_set))
        holdouts = [Holdout(fold_offset=index * _FOLD_OFFSET) for index in range(n_planned)]
        if not uses_validation_set and plan.splitter and plan.context.needs_validation:
            usable = _make_holdouts(plan, plan.splitter, source, sample, is_out_of_time, n_planned)
            is_auto = isinstance(plan.context.params.n_estimators, str)
            holdouts = usable if is_auto else usable + holdouts[len(usable) :]
        for index, holdout in enumerate(holdouts):
            member = MemberPlan(
                len(members),
                is_out_of_time,
                holdout,
                bool(uses_validation_set),
                is_optional=index >= n_required,
                has_time_intercept=is_out_of_time,
                uses_scorer=uses_scorer,
            )
            members.append(member)
    return tuple(members)


def requires_serial_training(context: FitContext, source: RowSource) -> bool:
    """Return whether the members share something exclusive: files, ranks or callbacks."""
    return source.n_chunks > 1 or context.group.size > 1 or bool(context.callbacks)


def group_members(members: tuple[MemberPlan, ...], size: int) -> Iterator[tuple[MemberPlan, ...]]:
    """Yield groups of up to ``size`` members to train in parallel. Optional ones come in pairs."""
    n_required = sum(not member.is_optional for member in members)
    optional_pairs = (members[start : start + 2] for start in range(n_required, len(members), 2))
    for block in members[:n_required], *optional_pairs:
        yield from (block[start : start + size] for start in range(0, len(block), size))


@torch.no_grad()
def should_train(
    member: MemberPlan, objective: Objective, trained: list[Member], held_out: Batch | None
) -> bool:
    """Extrapolate the ensemble's loss: ``k`` members achieve ``1 - 1/k`` of the possible gain."""
    completes_pair = member.number % 2 == 1
    if not member.is_optional or completes_pair:
        return True
    if held_out is None:
        return False
    y, weights = held_out.y.cpu(), held_out.weights.cpu().double()
    member_logits = [other.module(held_out.inputs).mean(1).cpu().double() for other in trained]
    ensemble_loss, *member_losses = (
        float(weights @ objective.compute_loss(held_out.add_offsets(logits), y))
        for logits in (objective.average_logits(member_logits), *member_logits)
    )
    k = len(trained)
    expected_improvement = (np.mean(member_losses) - ensemble_loss) * 2 / (k - 1) / (k + 2)
    return bool(expected_improvement > _MIN_PAIR_IMPROVEMENT * abs(ensemble_loss))


def _can_use_scorer(
    plan: FitPlan, source: RowSource, sample: FactorizedData, uses_validation_set: bool
) -> bool:
    """A member that would not predict the user's validation groups stops on its loss instead."""
    context, validation_set = plan.context, source.validation_set
    if not context.validates_by_group:
        return context.scorer is not None
    if validation_set is not None and validation_set.groups is not None:
        return uses_validation_set or sample.groups is not None
    if uses_validation_set or sample.groups is None:
        raise ValueError(
            f"scoring={context.params.scoring!r} needs the group of each validation row. Pass "
            + ("groups." if validation_set is None else "groups_val with X_val.")
            + " With metadata routing, call set_fit_request(groups=True) on the estimator."
        )
    return True


def _list_routes(plan: FitPlan) -> list[bool]:
    """Return ``is_out_of_time`` of each temporal route. In-time rows need a column to find them."""
    if plan.time_column is None or plan.time_bins is None:
        return [False]
    if plan.time_column.number_index is None or len(plan.time_bins.starts) == 1:
        return [True]
    return [True, False]


def _count_members(plan: FitPlan, source: RowSource, n_routes: int) -> tuple[int, int]:
    """Return the number of required members per route, and the number with the optional ones."""
    context, n_estimators = plan.context, plan.context.params.n_estimators
    if not isinstance(n_estimators, str):
        return int(n_estimators), int(n_estimators)
    if not context.needs_validation:
        return 1, 1
    if source.validation_set is None and plan.splitter and _is_small_sample(source, plan.splitter):
        return _SMALL_SAMPLE_MEMBERS, _SMALL_SAMPLE_MEMBERS
    is_expensive = source.n_rows > _MAX_ENSEMBLE_ROWS or n_routes > 1
    if is_expensive or requires_serial_training(context, source):
        return 1, 1
    return 2, _MAX_MEMBERS


def _is_small_sample(source: RowSource, splitter: Splitter) -> bool:
    return splitter.is_small_sample and source.n_rows <= _MAX_SMALL_SAMPLE_ROWS


def _make_holdouts(
    plan: FitPlan,
    splitter: Splitter,
    source: RowSource,
    sample: FactorizedData,
    is_out_of_time: bool,
    n_members: int,
) -> list[Holdout]:
    """Return those of ``n_members`` holdouts that leave rows on both sides."""
    params = plan.context.params
    is_auto = isinstance(params.validation_fraction, str)
    fraction = min(_AUTO_FRACTION, source.max_validation_fraction)
    fraction = fraction if is_auto else float(params.validation_fraction)
    if is_auto and splitter.n_samples < _MIN_AUTO_SAMPLES and params.validation_split != "last":
        return [Holdout()]
    if is_out_of_time and params.validation_split == "last":
        latest = _make_latest_holdout(fraction, splitter.get_time_span(sample)[1])
        holdouts = [latest._replace(fold_offset=index * _FOLD_OFFSET) for index in range(n_members)]
    else:
        if is_auto and _is_small_sample(source, splitter):
            fraction = _SMALL_SAMPLE_FRACTION
        blocks = _make_time_blocks(plan, sample, fraction) if is_out_of_time else None
        holdouts = [
            holdout._replace(time_blocks=blocks)
            for holdout in make_random_holdouts(fraction, n_members)
        ]
    # With few rows or groups, a holdout may contain all of them or none.
    has_few_units = len(sample) * min(fraction, 1 - fraction) < _MIN_ROWS_PER_SIDE
    if source.n_chunks == 1 and (has_few_units or sample.groups is not None):
        holdouts = [holdout for holdout in holdouts if _divides_rows(plan, holdout, sample)]
    if not holdouts and not is_auto:
        raise ValueError(
            f"validation_fraction={fraction} holds out none or all of the {len(sample):,} rows. "
            "Pass a fraction nearer to 0.5, 'auto', or a validation set."
        )
    return holdouts or [Holdout()]


def _make_latest_holdout(fraction: float, end_times: np.ndarray) -> Holdout:
    holdout = make_latest_holdout(fraction, end_times)
    latest_fraction = (end_times > holdout.after_time).mean()
    if not 0 < latest_fraction <= 0.5 + fraction:
        raise ValueError(
            f"validation_split='last' would hold out {latest_fraction:.0%} of the rows instead of "
            f"{fraction:.0%}, because most rows, or their groups, end at the same time. Pass "
            "validation_split='random', or a validation set."
        )
    return holdout


def _make_time_blocks(plan: FitPlan, sample: FactorizedData, fraction: float) -> np.ndarray | None:
    """Return None also if the blocks are too coarse for an explicit ``validation_fraction``."""
    if plan.time_column is None or plan.time_column.number_index is None:
        return None
    blocks = make_time_blocks(sample.times, plan.time_column.is_timestamp(plan.schema))
    if blocks is None or isinstance(plan.context.params.validation_fraction, str):
        return blocks
    return blocks if len(blocks) * min(fraction, 1 - fraction) >= _MIN_BLOCKS_PER_SIDE else None


def _divides_rows(plan: FitPlan, holdout: Holdout, sample: FactorizedData) -> bool:
    split = plan.split(MemberPlan(0, False, holdout), sample, 0)
    return 0 < len(split.train_indices) < len(split.data)
