"""Round trips through pickle, joblib and skops, and the fixtures of released formats."""

import copy
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import skops.io
from sklearn.pipeline import make_pipeline
from tables import DENSE, SPARSE, assert_same, make_click_table

from skctr import DCNClassifier, DCNRegressor, XDeepFMClassifier, make_column_encoder
from skctr._persistence.state import FORMAT_VERSION, MIGRATIONS
from skctr._persistence.strings import dump_strings

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "saved"
LAST_RELEASED_FORMAT = 2  # a newer format has no fixtures, and is tested by the round trips


@pytest.mark.any_network
def test_fresh_process_defers_imports_prints_nothing_and_reproduces_fit(
    make_one_epoch_classifier, tmp_path
):
    X, y = make_click_table()
    model = make_pipeline(make_column_encoder(DENSE, SPARSE), make_one_epoch_classifier()).fit(X, y)
    joblib.dump((model, X, y), tmp_path / "model")
    code = (
        "import joblib, sys, skctr; assert 'torch' not in sys.modules; skctr.DCNClassifier;"
        "model, X, y = joblib.load('model', mmap_mode='r');"
        "probabilities = model.predict_proba(X);"
        "assert not {'skorch', 'skctr._training'} & sys.modules.keys();"
        "joblib.dump([probabilities, model.fit(X, y).predict_proba(X)], 'out')"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")
    for probabilities in joblib.load(tmp_path / "out"):
        assert_same(probabilities, model.predict_proba(X))


@pytest.mark.parametrize(
    "params", [{}, {"early_stopping": True, "batch_norm": True, "n_estimators": 2}]
)
def test_round_trip_preserves_predictions_and_fitted_attributes(
    make_one_epoch_classifier, estimator, params
):
    X, y = make_click_table()
    model = make_one_epoch_classifier(**params).fit(X, pd.Series(["no", "yes"], dtype=object)[y])
    model.set_params(embedding_dim=3, negatives_kept=0.1)  # must not affect the fitted model
    for loaded in (
        pickle.loads(pickle.dumps(model)),
        skops.io.loads(skops.io.dumps(model), trusted=[estimator]),
    ):
        assert_same(loaded.predict_proba(X), model.predict_proba(X))
        assert loaded.get_params() == model.get_params()
        assert vars(loaded).keys() == vars(model).keys()
        pd.testing.assert_frame_equal(loaded.history_, model.history_)
        pd.testing.assert_frame_equal(loaded.fields_, model.fields_)
        pd.testing.assert_frame_equal(loaded.get_embeddings("ad"), model.get_embeddings("ad"))


def test_pickle_holds_only_plain_data_and_does_not_grow_with_rows(make_one_epoch_classifier):
    sizes = []
    for n_rows in (5000, 40_000):
        X, y = make_click_table(n_rows)
        model = make_one_epoch_classifier(batch_size=1024, max_combinations=0).fit(X, y)
        saved = pickle.dumps(model)
        sizes.append(len(saved))
    strings = {value for _, value, _ in pickletools.genops(saved) if isinstance(value, str)}
    forbidden_modules = "skctr.", "torch", "skorch", "pandas", "pyarrow"
    assert not {string for string in strings if string.startswith(forbidden_modules)}
    assert sizes[1] < 1.1 * sizes[0]
    assert sizes[1] < 1.6 * sum(weight.nbytes for weight in model.net_.module_.parameters())


def test_unavailable_device_falls_back_to_cpu_on_load(make_one_epoch_classifier):
    X, y = make_click_table()
    model = make_one_epoch_classifier().fit(X, y).set_params(device="cuda:99")
    with pytest.warns(UserWarning, match="cuda:99"):
        loaded = pickle.loads(pickle.dumps(model))
    assert_same(loaded.predict_proba(X), model.predict_proba(X))


def test_newer_format_or_corrupt_state_raises(make_one_epoch_classifier, estimator):
    valid_state = make_one_epoch_classifier().fit(*make_click_table()).__getstate__()
    for corrupt, message in [
        (lambda s: s.update(format_version=FORMAT_VERSION + 1), "newer skctr"),
        (lambda s: s.pop("format_version"), "damaged"),
        (lambda s: s["model"]["members"][0].pop("transforms"), "damaged"),
        (lambda s: s["model"]["members"][0]["weights"]["bias"].fill(9), "damaged"),
    ]:
        state = copy.deepcopy(valid_state)
        corrupt(state["fitted"])
        with pytest.raises(ValueError, match=message):
            estimator().__setstate__(state)


FORMAT_1_FIXTURES = [
    "DCNClassifier.skops",
    "XDeepFMClassifier.skops",
    "timestamps.skops",
    "lists.skops",
    "one-hot.skops",
    "three-classes.skops",
    "five-members.skops",
    "pipeline.pickle",
]


FIRST_VERSIONS = dict.fromkeys(FORMAT_1_FIXTURES, 1) | {
    "labels.skops": 2,
    "regressor.skops": 2,
    "text.skops": 2,
    "monotone.skops": 2,
}


def predict_outputs(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


@pytest.mark.parametrize(
    ("fixture_name", "version"),
    [
        (fixture_name, v)
        for fixture_name, first in FIRST_VERSIONS.items()
        for v in range(first, LAST_RELEASED_FORMAT + 1)
    ],
)
def test_saved_model_predicts_round_trips_and_accepts_partial_fit(fixture_name, version):
    path = FIXTURE_DIRECTORY / fixture_name.replace(".", f"-{version}.")
    if path.suffix == ".pickle":
        saved = pickle.loads(path.read_bytes())
    else:
        saved = skops.io.load(path, trusted=[DCNClassifier, DCNRegressor, XDeepFMClassifier])
    model, X = saved["model"], pd.DataFrame(saved["rows"]).astype(saved.get("dtypes", {}))
    for loaded in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(predict_outputs(loaded, X), saved["probabilities"], atol=1e-5)
    if fixture_name.startswith("pipeline"):
        model, X = model[-1], model[0].transform(X)
    assert model.validation_fraction == "auto"
    assert not any(field.normalizes_ids for field in model._model.schema.fields)
    assert model.combinations_ or "Classifier" not in fixture_name
    model.partial_fit(X, saved.get("labels", np.arange(len(X)) % 2))
    assert 0 < np.abs(predict_outputs(model, X) - saved["probabilities"]).mean() < 0.2


def test_format_1_keeps_its_categorical_field_types():
    """Format 1 read UUIDs, date strings, digit strings, free text and vectors as ids."""
    saved = pickle.loads((FIXTURE_DIRECTORY / "forms-1.pickle").read_bytes())
    for model, expected in zip(saved["models"], saved["probabilities"], strict=True):
        np.testing.assert_allclose(
            model.predict_proba(pd.DataFrame(saved["rows"])), expected, atol=1e-5
        )


def test_format_1_migration_maps_other_members_ids_to_oov_entry():
    def make_member(keys, ids):
        rows = np.array(keys, float)[:, None]
        lengths, data = dump_strings(pa.array(ids, pa.large_string()))
        vocabulary = {"keys": np.array(keys), "owners": np.zeros(len(keys), int), "counts": rows}
        return {
            **dict.fromkeys(["fields", "scales", "history"], ()),
            "raw": False,
            "rates": None,
            "vocabulary": vocabulary | {"text_lengths": lengths, "text": data},
            "weights": {"embedding.table": rows},
            "accumulators": rows,
        }

    old = dict.fromkeys(["labels", "architecture", "offset"]) | {"classes": [0, 1]}
    members = [make_member([5, 1, 2], ["", "a", "b"]), make_member([5, 3, 1], ["", "c", "a"])]
    new = MIGRATIONS[1](old | {"members": members})
    assert new["vocabulary"]["text"].tobytes() == b"abc"
    for migrated, rows in zip(new["members"], [[5, 1, 2, 5], [5, 1, 5, 3]], strict=True):
        assert migrated["weights"]["embedding.table"].ravel().tolist() == rows
        assert migrated["id_sums"].ravel().tolist() == rows
