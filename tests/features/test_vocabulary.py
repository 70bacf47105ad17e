"""The vocabulary's limits and its key index."""

import pickle

import numpy as np
import pandas as pd
import pytest
from tables import assert_same, make_shop_table, make_small_dcn

from skctr._features.key_index import KeyIndex


def test_rare_ids_share_oov_embedding(make_one_epoch_classifier):
    X = pd.DataFrame({"id": np.repeat(list("abcde"), [50, 30, 5, 2, 1])})
    y = np.arange(len(X)) % 2
    for limit, expected_ids in [({"min_frequency": 5}, "abc"), ({"max_categories": 2}, "ab")]:
        model = make_one_epoch_classifier(**limit).fit(X, y)
        assert model.get_embeddings("id").index.tolist() == list(expected_ids)
        assert_same(*model.predict_proba(pd.DataFrame({"id": ["d", "never seen"]})))


def test_embeddings_are_indexed_by_original_values(make_one_epoch_classifier):
    X, y = make_shop_table()
    model = make_one_epoch_classifier().fit(X, y)
    embeddings = model.get_embeddings("shop")
    assert embeddings.shape == (20, 8)
    assert embeddings.index[0] == X["shop"].value_counts().idxmax()
    assert set(embeddings.index) == set(X["shop"])
    with pytest.raises(ValueError, match="'x' has no ids"):
        model.get_embeddings("x")


def test_key_index_finds_keys_after_appends_of_any_size(monkeypatch):
    monkeypatch.setattr("skctr._features.key_index._MIN_RECENT_KEYS", 0)
    keys = np.random.default_rng(0).integers(2**63, size=5000).astype(np.uint64)
    index = KeyIndex(keys[:1])
    for stop in (1000, 1001, 1001, 1300, 1700, 4000, 4100):
        index.append(keys[len(index) : stop], np.zeros(stop - len(index), np.int16))
        assert index.get_indices(keys, 0).tolist() == [i * (i < stop) for i in range(5000)]


@pytest.mark.parametrize("embedding", ["piecewise_linear", "raw"])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_saved_model_holds_no_value_below_min_frequency(embedding, method):
    rng = np.random.default_rng(0)
    phones, names = rng.integers(2 * 10**9, 9 * 10**9, 400), [f"secret{i}" for i in range(400)]
    X = pd.DataFrame({"phone": phones, "email": names, "tags": [[name] * 6 for name in names]})
    X = pd.concat([X.assign(shop="frequent", when=pd.to_datetime(phones, unit="s"))] * 2)
    y = np.repeat([0, 1], 400)
    model = make_small_dcn(
        min_frequency=5, max_combinations=0, max_epochs=1, numeric_embedding=embedding
    )
    saved = pickle.dumps(getattr(model, method)(X, y, sample_weight=rng.integers(1, 90, 800)))
    assert b"frequent" in saved
    assert b"secret" not in saved
    assert not any(np.float64(phone).tobytes() in saved for phone in phones)
