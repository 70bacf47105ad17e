"""rank_top_k beside a stable sort of the predictions for the cross join."""

import tracemalloc
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from tables import make_small_dcn, make_small_regressor

from skctr import DCNClassifier, XDeepFMClassifier, make_column_encoder
from skctr.preprocessing import EventFeatures
from skctr.ranking import _field_terms, _pair_predictor, _scorer, rank_top_k
from skctr.ranking._top_k import select_top_k

START = pd.Timestamp("2026-01-01")
BASIC_COLUMNS = ["segment", "genre", "age", "price"]
HISTORIES = {"clicked": "item", "buyers": "user", "related": "item"}


def make_frames(n_users=13, n_items=11):
    rng = np.random.default_rng(0)

    def make_lists(n_rows, prefix, n_ids):
        lengths = rng.integers(7, size=n_rows)
        return [[f"{prefix}{i}" for i in rng.integers(n_ids, size=n)] for n in lengths]

    users = {
        "user": [f"u{i}" for i in range(n_users)],
        "segment": [f"s{i % 4}" for i in range(n_users)],
        "age": rng.integers(20, 30, n_users),
        "clicked": make_lists(n_users, "i", n_items),
        "time": START + pd.to_timedelta(np.arange(n_users) * 3, "D"),  # also after the training
        "is_phone": np.arange(n_users) % 3 == 0,
        "is_tablet": np.arange(n_users) % 3 == 1,
    }
    items = {
        "item": [f"i{i}" for i in range(n_items)],
        "genre": [f"g{i % 4}" for i in range(n_items)],
        "price": np.where(np.arange(n_items) == 2, np.nan, rng.random(n_items)),
        "tags": make_lists(n_items, "t", 5),
        "title": [f"the red model {i} of brand {i % 3}" for i in range(n_items)],
        "vector": list(rng.normal(size=(n_items, 6))),
        "buyers": make_lists(n_items, "u", n_users),
        "related": make_lists(n_items, "i", n_items),
    }
    return pd.DataFrame(users, np.arange(n_users)[::-1] + 100), pd.DataFrame(items)


USERS, ITEMS = make_frames()


def make_log(columns=BASIC_COLUMNS, n_rows=600):
    """The last users and items never occur. The label needs a cross of the two sides."""
    rng = np.random.default_rng(0)
    users, items = rng.integers(len(USERS) - 2, size=n_rows), rng.integers(9, size=n_rows)
    X = USERS.iloc[users].reset_index(drop=True).join(ITEMS.iloc[items].reset_index(drop=True))
    X["time"] = START + pd.to_timedelta(np.linspace(0, 25, n_rows), "D")
    return X[columns], (rng.random(n_rows) < 0.05 + 0.9 * ((users + items) % 4 == 0)).astype(int)


@cache
def fit_basic_model():
    return make_small_dcn(max_epochs=1).fit(*make_log())


def predict_cross_join(model, users, items, column=-1):
    X = users.merge(items, how="cross")[list(model.feature_names_in_)]
    predict = getattr(model, "predict_proba", model.predict)
    return predict(X).reshape(len(users), len(items), -1)[..., column]


def assert_ranks_scores(result, scores, users, items, k):
    """Only scores that differ by float32 rounding may swap."""
    k = min(k, len(items))
    assert result.columns.tolist() == ["user", "item", "rank", "score"]
    assert result["user"].tolist() == users.index.repeat(k).tolist()
    assert result["rank"].tolist() == list(range(1, k + 1)) * len(users)
    assert not result.duplicated(["user", "item"]).any()
    pairs = users.index.get_indexer(result["user"]), items.index.get_indexer(result["item"])
    np.testing.assert_allclose(result["score"], scores[pairs], atol=1e-6)
    np.testing.assert_allclose(result["score"], -np.sort(-scores)[:, :k].ravel(), atol=1e-6)


def assert_equals_cross_join(model, users=USERS, items=ITEMS, k=20, column=-1, **options):
    result = rank_top_k(model, users, items, k, **options)
    assert_ranks_scores(result, predict_cross_join(model, users, items, column), users, items, k)


def randomize_weights(model):
    """A short fit leaves many terms too small for an error in them to show."""
    rng = np.random.default_rng(0)
    for member in model._model.members:
        for name, weight in member.module.named_parameters():
            scale = 0.2 if name.endswith(("table", "scales", "offsets")) else 0.03
            weight.detach().numpy()[...] += rng.normal(0, scale, weight.shape)
    model._predictor = type(model._predictor)(model._model)
    return model


@pytest.fixture(autouse=True)
def use_pair_terms_for_small_frames(monkeypatch):
    monkeypatch.setattr(_pair_predictor, "_MIN_PAIRS", 0)
    monkeypatch.setattr(_pair_predictor, "_MIN_PAIRS_PER_ROW", 1)
    monkeypatch.setattr(_field_terms, "_MIN_ROWS_FOR_MATRICES", 4)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_scorer, "_MAX_BLOCK_PAIRS", 50)
    monkeypatch.setattr(_scorer, "_MAX_JOIN_CELLS", 0)
    monkeypatch.setattr(_scorer, "_MIN_JOIN_ROWS", 50)
    monkeypatch.setattr(_pair_predictor, "_count_batch_pairs", lambda module: 16)


@pytest.mark.usefixtures("small_blocks")
def test_every_field_type_on_either_side():
    model = make_small_dcn(
        max_epochs=1,
        cross_rank=4,
        max_combinations=3,
        history_features=HISTORIES,
        text_features=["title"],
        monotonic_cst={"price": -1},
        negatives_kept=0.2,
    ).fit(*make_log([*USERS, *ITEMS][::-1], 2600))
    assert model._model.routes_by_time
    assert model.combinations_
    randomize_weights(model)
    assert_equals_cross_join(model)
    assert_equals_cross_join(model, users=ITEMS, items=USERS)
    assert_equals_cross_join(model, users=USERS[:1], k=3)
    assert_equals_cross_join(model, users=USERS.assign(clicked=None, time=pd.NaT))
    # A group of one-hot columns in both frames.
    assert_equals_cross_join(model, USERS.drop(columns="is_phone"), ITEMS.assign(is_phone=True))


@pytest.mark.parametrize(
    "model",
    [
        make_small_dcn(n_estimators=2, cross_type="gated", structure="stacked", batch_norm=True),
        make_small_dcn(cross_rank=4),
        make_small_dcn(cross_rank=50),
        make_small_dcn(cross_type="vector", numeric_embedding="raw"),
        make_small_regressor(loss="poisson", n_experts=2, rate_features=False),
        XDeepFMClassifier(n_estimators=1, cin_layer_sizes=(4, 4), random_state=0),
    ],
)
def test_networks_before_and_after_an_update(model):
    X, y = make_log()
    assert_equals_cross_join(randomize_weights(model.set_params(max_epochs=1).fit(X, y)), k=4)
    assert_equals_cross_join(model.partial_fit(X[:20], y[:20]))


def test_output_selects_a_class_or_a_label():
    X, y = make_log(n_rows=100)
    assert_equals_cross_join(fit_basic_model(), column=0, output=0)
    labels = pd.DataFrame({"click": y, "like": y[::-1]})
    for targets, output in (np.take(["a", "b", "c"], y + y[::-1]), "b"), (labels, "like"):
        model = make_small_dcn(max_epochs=1).fit(X, targets)
        assert_equals_cross_join(model, column=1, output=output)
        with pytest.raises(ValueError, match="output=None must be one of"):
            rank_top_k(model, USERS, ITEMS, 3)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "encoder",
    [
        make_column_encoder(["age", "price"], ["segment", "genre"], dense_encoder=StandardScaler()),
        make_column_transformer((OneHotEncoder(), ["segment", "genre"]), remainder="passthrough"),
        FunctionTransformer(lambda X: X.assign(price=X["price"] * X["age"])),
        FunctionTransformer(lambda X: X.assign(price=X["price"] * 2)),
    ],
)
def test_pipelines_whose_columns_depend_on_one_side_or_on_both(encoder):
    assert_equals_cross_join(make_pipeline(encoder, make_small_dcn(max_epochs=1)).fit(*make_log()))


def test_search_and_frozen_estimator_of_another_library():
    encoder = make_column_transformer((OneHotEncoder(), ["segment", "genre"]), ("passthrough", [2]))
    pipeline = make_pipeline(encoder, LogisticRegression())
    assert_equals_cross_join(GridSearchCV(pipeline, {}, cv=2).fit(*make_log()))
    assert_equals_cross_join(FrozenEstimator(fit_basic_model()))


def test_overridden_prediction_is_used():
    class ReversedClassifier(DCNClassifier):
        def predict_proba(self, X):
            return super().predict_proba(X)[:, ::-1]

    model = ReversedClassifier()
    vars(model).update(vars(fit_basic_model()))
    assert_equals_cross_join(model)


def test_candidates_of_earlier_users_are_no_events():
    X, y = make_log(["user", "item", "time"])
    events = EventFeatures("user", "item", history_length=3)
    nested = make_column_transformer((events, list(X))).set_output(transform="pandas")
    model = make_small_dcn(max_epochs=1, out_of_time_only=True)
    pipeline, users = make_pipeline(nested, model).fit(X, y), USERS[-5:]
    nested.n_jobs = 2
    result = rank_top_k(pipeline, users, ITEMS, 5)
    nested.n_jobs = None
    scores = np.vstack([predict_cross_join(pipeline, users[i : i + 1], ITEMS) for i in range(5)])
    assert_ranks_scores(result, scores, users, ITEMS, 5)
    assert abs(scores - predict_cross_join(pipeline, users, ITEMS)).max() > 1e-4


@pytest.mark.parametrize("k", [1, 3, 17, 60])
def test_selection_equals_a_stable_sort(k):
    scores = np.random.default_rng(k).choice([-np.inf, 0, 1, 2], (20, 50))
    top_scores, indices = select_top_k(np.split(scores, [1, 8, 9, 40], axis=1), k)
    np.testing.assert_array_equal(indices, (-scores).argsort(kind="stable")[:, :k])
    np.testing.assert_array_equal(top_scores, np.take_along_axis(scores, indices, 1))


def test_memory_does_not_grow_with_the_pairs(small_blocks, monkeypatch):
    monkeypatch.setattr(_scorer, "_MIN_JOIN_ROWS", 20_000)
    model = DummyRegressor().fit(pd.DataFrame({"a": [0], "b": [0]}), [1])
    for n_users, n_items in (1, 500_000), (700, 700):
        users, items = pd.DataFrame({"a": range(n_users)}), pd.DataFrame({"b": range(n_items)})
        tracemalloc.start()
        result = rank_top_k(model, users, items, 2)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert result["item"].tolist() == [0, 1] * n_users
        assert peak_bytes < 8 * n_users * n_items / 2


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("label_dtype", [int, float, str, "category"])
def test_excluded_pairs_leave_the_order_of_the_others(label_dtype):
    full = rank_top_k(fit_basic_model(), USERS, ITEMS, 99)
    is_excluded = (np.random.default_rng(0).random(len(full)) < 0.6) | (full["user"] == 103)
    unknown = pd.DataFrame({"user": [7, 104], "item": [1, 99]})
    exclude = pd.concat([full[is_excluded], full[is_excluded], unknown])[["item", "user"]]
    result = rank_top_k(fit_basic_model(), USERS, ITEMS, 4, exclude=exclude.astype(label_dtype))
    expected = full[~is_excluded].groupby("user").head(4).reset_index(drop=True)
    expected["rank"] = expected.groupby("user").cumcount() + 1
    pd.testing.assert_frame_equal(result, expected)


def test_index_levels_are_features_and_name_the_excluded_columns():
    model = fit_basic_model()
    users, items = USERS.set_index(["segment", "user"]), ITEMS.set_index("genre")
    result = rank_top_k(model, users, items, 99)
    assert result["score"].equals(rank_top_k(model, USERS, ITEMS, 99)["score"])
    assert result["user"].tolist() == users.index.repeat(len(items)).tolist()

    is_excluded = (result["user"] == ("s1", "u5")) & (result["item"] == "g2")
    assert is_excluded.sum() == 3  # items with one label
    log = pa.table({"genre": ["g2"], "user": ["u5"], "segment": ["s1"]})
    for exclude in log, result[is_excluded][:1]:
        remaining = rank_top_k(model, users, items, 99, exclude=exclude)
        assert remaining["score"].tolist() == result["score"][~is_excluded].tolist()


@pytest.mark.parametrize(
    "convert", [pl.from_pandas, pa.table, lambda frame: frame.to_dict("records")]
)
def test_tables_without_an_index_are_labeled_by_row_number(convert):
    model, users = fit_basic_model(), USERS.reset_index(drop=True)
    expected = rank_top_k(model, users, ITEMS, 3)
    pd.testing.assert_frame_equal(rank_top_k(model, convert(users), convert(ITEMS), 3), expected)
    for frames in (users[:0], ITEMS), (users, ITEMS[:0]):
        result = rank_top_k(model, *map(convert, frames), 3, exclude=convert(expected[:0]))
        assert result.shape == (0, 4)


def test_transformers_get_polars_frames_from_polars_frames():
    X, y = make_log(["age", "price"])
    step = FunctionTransformer(lambda X: X.with_columns(pl.col("price").fill_null(0)))
    pipeline = make_pipeline(step, LogisticRegression()).fit(pl.from_pandas(X), y)
    result = rank_top_k(pipeline, pl.from_pandas(USERS), pl.from_pandas(ITEMS), 2)
    assert len(result) == 2 * len(USERS)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": 0}, ValueError, "'k' parameter of rank_top_k"),
        ({"model": make_small_dcn()}, NotFittedError, "not fitted"),
        ({"users": USERS.drop(columns="age")}, ValueError, "'age' is in neither"),
        ({"items": ITEMS.assign(age=1)}, ValueError, "'age' is in users and in items"),
        ({"users": USERS.iloc[0]}, TypeError, "users must be a table"),
        ({"items": np.ones((2, 2))}, TypeError, "items must be a table"),
        ({"exclude": pd.DataFrame({"a": [1], "item": [1]})}, ValueError, "needs a column 'user'"),
        ({"exclude": pd.DataFrame({"user": ["u1"], "item": [1]})}, ValueError, "set_index"),
        ({"items": ITEMS.assign(price=["1"] * 7 + ["x"] * 4)}, ValueError, "row 7 holds 'x'"),
    ],
)
def test_invalid_arguments_are_named(arguments, error, message):
    defaults = {"model": fit_basic_model(), "users": USERS, "items": ITEMS, "k": 3}
    with pytest.raises(error, match=message):
        rank_top_k(**defaults | arguments)
