"""The number of ensemble members, their holdouts, and their grouping for parallel training."""

import numpy as np
import pandas as pd
import pytest
from skorch.callbacks import EpochTimer
from tables import make_shop_table, make_small_dcn

from skctr._data.sources.in_memory import InMemorySource
from skctr._data.table import Table
from skctr._objectives.losses import LogLoss
from skctr._objectives.objective import Objective
from skctr._training.context import FitContext
from skctr._training.stages.ensemble import group_members
from skctr._training.stages.plan import MemberPlan
from skctr._training.stages.planning import plan_fit


@pytest.mark.parametrize(
    ("n_rows", "params", "expected_count"),
    [
        (3000, {}, 2),
        (300, {}, 5),
        (300, {"n_estimators": 1}, 1),
        (300, {"n_estimators": 7}, 7),
        (3000, {"n_estimators": 3, "early_stopping": False}, 3),
        (3000, {"early_stopping": False}, 1),
        (3000, {"callbacks": [EpochTimer()]}, 1),
    ],
)
def test_member_count_depends_on_rows_and_parameters(n_rows, params, expected_count):
    model = make_small_dcn(max_epochs=1, **{"n_estimators": "auto"} | params)
    assert model.fit(*make_shop_table(n_rows)).n_estimators_ == expected_count
    assert model.get_embeddings("shop").shape[1] == 8 * expected_count


def test_members_are_added_while_expected_improvement_exceeds_threshold(monkeypatch):
    monkeypatch.setattr("skctr._training.stages.ensemble._MIN_PAIR_IMPROVEMENT", 0)
    model = make_small_dcn(n_estimators="auto", max_epochs=1).fit(*make_shop_table(3000))
    assert model.n_estimators_ == 6


@pytest.mark.parametrize(
    ("n_required", "n_optional", "group_size", "expected_groups"),
    [
        (2, 4, 8, [[0, 1], [2, 3], [4, 5]]),
        (2, 4, 1, [[0], [1], [2], [3], [4], [5]]),
        (5, 0, 2, [[0, 1], [2, 3], [4]]),
    ],
)
def test_optional_members_are_grouped_in_pairs(n_required, n_optional, group_size, expected_groups):
    members = tuple(
        MemberPlan(number, is_out_of_time=False, is_optional=number >= n_required)
        for number in range(n_required + n_optional)
    )
    groups = group_members(members, group_size)
    assert [[member.number for member in group] for group in groups] == expected_groups


def measure_validation_fraction(n_rows, n_days=0, max_fraction=np.inf, **params):
    """Return the fraction of the rows that the first member holds out."""
    X, y = make_shop_table(n_rows)
    if n_days:
        X["day"] = pd.Timestamp("2026") + pd.to_timedelta(X.index * n_days // n_rows, "D")
    source = InMemorySource(Table(X), y, None, None, LogLoss())
    source.max_validation_fraction = max_fraction
    context = FitContext.from_params(make_small_dcn(**params))
    plan, sample = plan_fit(context, Objective(LogLoss(), source.label_encoder), source)
    return len(plan.split(plan.members[0], sample, 0).validation_indices) / n_rows


@pytest.mark.parametrize(
    ("n_rows", "options", "expected"),
    [
        (3000, {}, 0.1),
        (600, {}, 0.2),
        (16, {}, 0),
        (3000, {"max_fraction": 0.05}, 0.05),
        (600, {"validation_split": "last"}, 0.1),
        (600, {"validation_fraction": 0.02}, 0.02),
        (600, {"validation_fraction": 0.1}, 0.1),
        (16, {"validation_fraction": 0.5}, 0.5),
        (3000, {"validation_fraction": 0.3, "max_fraction": 0.05}, 0.3),
        (3000, {"validation_fraction": 0.01, "n_days": 25}, 0.01),
    ],
)
def test_only_the_automatic_validation_fraction_is_adjusted(n_rows, options, expected):
    assert measure_validation_fraction(n_rows, **options) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_fraction": 0.9999}, "validation_fraction=0.9999 holds out none or all"),
        ({"validation_fraction": 1e-5}, "validation_fraction=1e-05 holds out none or all"),
        ({"validation_split": "last", "n_days": 1}, "validation_split='last' would hold out 0%"),
    ],
)
def test_split_parameter_that_cannot_be_applied_raises(options, message):
    with pytest.raises(ValueError, match=message):
        measure_validation_fraction(100, **options)
