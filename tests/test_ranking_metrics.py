import itertools
import math

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import average_precision_score, ndcg_score
from sklearn.model_selection import GridSearchCV

from skctr import metrics
from skctr.metrics import group_average_precision, group_ndcg, group_recall

METRICS = [group_ndcg, group_recall, group_average_precision]


def make_rows(seed, n_rows=90, n_scores=4):
    rng = np.random.default_rng(seed)
    grades = rng.integers(4, size=n_rows) * (rng.random(n_rows) < 0.5)
    return grades, rng.integers(n_scores, size=n_rows), rng.integers(n_rows // 3, size=n_rows)


def list_rankings(grades, scores):
    """Return the grades in every order that sorts the scores."""
    orders = itertools.permutations(range(len(scores)))
    return [grades[[*order]] for order in orders if (np.diff(scores[[*order]]) <= 0).all()]


def compute_dcg(grades):
    return sum((2.0**grade - 1) / math.log2(rank + 2) for rank, grade in enumerate(grades))


@pytest.mark.parametrize("k", [None, 1, 3, 10**12])
def test_ndcg_and_recall_are_means_over_all_orders_of_ties(k):
    grades, scores, groups = make_rows(0)
    is_small = np.bincount(groups)[groups] <= 5
    grades, scores, groups = grades[is_small], scores[is_small], groups[is_small]
    ndcgs, recalls = [], []
    for group in set(groups):
        rankings = list_rankings(grades[groups == group], scores[groups == group])
        ideal = compute_dcg(sorted(rankings[0], reverse=True)[:k])
        ndcgs.append(np.mean([compute_dcg(r[:k]) for r in rankings]) / ideal if ideal else 0)
        if ideal:
            recalls.append(np.mean([(r[:k] > 0).sum() / (r > 0).sum() for r in rankings]))
    assert 0 < len(recalls) < len(ndcgs)
    assert group_ndcg(grades, scores, groups, k=k) == pytest.approx(np.mean(ndcgs))
    assert group_recall(grades, scores, groups, k=k) == pytest.approx(np.mean(recalls))


@pytest.mark.parametrize("k", [None, 1, 3])
def test_average_precision_matches_a_naive_loop(k):
    grades, scores, groups = make_rows(1, n_scores=10**9)
    expected = []
    for group in set(groups[grades > 0]):
        ranking = grades[groups == group][np.argsort(-scores[groups == group])] > 0
        precisions = [ranking[: rank + 1].mean() for rank, hit in enumerate(ranking[:k]) if hit]
        expected.append(sum(precisions) / min(ranking.sum(), k or math.inf))
    assert group_average_precision(grades, scores, groups, k=k) == pytest.approx(np.mean(expected))


@pytest.mark.parametrize("seed", range(3))
def test_ties_and_weights_match_scikit_learn(seed):
    grades, scores, _ = (array.reshape(15, 6) for array in make_rows(seed))
    weights, groups = np.random.default_rng(seed).random(15), np.arange(15).repeat(6)
    grades[0] = 0
    rows, row_weights = (grades.ravel(), scores.ravel(), groups), weights.repeat(6)
    for k in None, 2:
        expected = ndcg_score(2**grades - 1, scores, k=k, sample_weight=weights)
        assert group_ndcg(*rows, k=k, sample_weight=row_weights) == pytest.approx(expected)
    pairs = zip(grades > 0, scores, strict=True)
    expected = np.mean([average_precision_score(*pair) for pair in pairs if pair[0].any()])
    assert group_average_precision(*rows) == pytest.approx(expected)


def test_a_tie_across_rank_k_counts_in_proportion():
    assert group_average_precision([1, 0, 0, 0], [1, 1, 1, 1], [0] * 4, k=2) == 0.5 * 0.25


@pytest.mark.parametrize("metric", METRICS)
def test_label_score_and_group_types_are_equivalent(metric):
    grades, scores, groups = make_rows(2)
    y = grades > 0
    expected = pytest.approx(metric(y.astype(int), scores, groups, k=2))
    for labels in y, y * 2 - 1, np.where(y, "yes", "no"), pd.Series(y, dtype="Int8"), y[:, None]:
        assert metric(labels, np.c_[-scores, scores], [*map(str, groups)], k=2) == expected
    weights = np.append(np.ones(len(y)), [0, 0])
    padded = np.append(y, [0, 1]), np.append(scores, [9, 9]), np.append(groups, [groups[0], 999])
    assert metric(*padded, k=2, sample_weight=weights) == expected


def test_large_grades_do_not_overflow():
    assert group_ndcg([5000, 0, 1, 0], [0, 1, 1, 0], [0, 0, 1, 1], k=1) == 0.5


def test_the_greater_of_two_positive_labels_is_relevant():
    assert group_recall([1, 2], [0, 1], [0, 0], k=1) == 1


@pytest.mark.parametrize("metric", METRICS[1:])
def test_no_relevant_row_is_undefined(metric):
    with pytest.warns(UndefinedMetricWarning, match="no group has a relevant row"):
        assert np.isnan(metric([0, 0], [1, 2], [0, 0]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": 0}, "k must be"),
        ({"groups": None}, "requires groups"),
        ({"groups": [0, None, 1]}, "1 of them missing"),
        ({"y_true": [-1, 0, 1]}, "non-negative grades"),
        ({"y_true": [0, np.nan, 1]}, "y_true"),
        ({"y_true": [0, 1]}, "y_true"),
        ({"y_score": np.eye(3)}, "one score per row"),
        ({"y_score": [0, np.nan, 1]}, "NaN"),
    ],
)
def test_invalid_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        group_ndcg(**{"y_true": [0, 1, 1], "y_score": [1, 2, 3], "groups": [0, 0, 1]} | changes)


@pytest.mark.parametrize("estimator_type", [LogisticRegression, LinearRegression])
def test_scorers_receive_groups_in_a_search(estimator_type):
    grades, scores, groups = make_rows(3)
    X, y, rows = scores[:, None], (grades > 0).astype(int), np.arange(len(grades))
    scorers = {name: getattr(metrics, f"{name}_scorer") for name in (m.__name__ for m in METRICS)}
    scorers["top_1"] = metrics.make_group_scorer(group_ndcg, k=1)
    search = GridSearchCV(estimator_type(), {}, scoring=scorers, cv=[(rows, rows)], refit="top_1")
    with config_context(enable_metadata_routing=True):
        search.fit(X, y, groups=groups)
    scores = scores * np.sign(search.best_estimator_.coef_).item()
    assert search.best_score_ == pytest.approx(group_ndcg(y, scores, groups, k=1))
    for metric in METRICS:
        score = search.cv_results_[f"mean_test_{metric.__name__}"].item()
        assert score == pytest.approx(metric(y, scores, groups))
