import numpy as np
import pandas as pd
import pytest

from skctr.datasets import make_clicks, read_avazu, read_criteo

AVAZU_COLUMNS = [
    "id",
    "click",
    "hour",
    "C1",
    "banner_pos",
    "site_id",
    "site_domain",
    "site_category",
    "app_id",
    "app_domain",
    "app_category",
    "device_id",
    "device_ip",
    "device_model",
    "device_type",
    "device_conn_type",
    "C14",
    "C15",
    "C16",
    "C17",
    "C18",
    "C19",
    "C20",
    "C21",
]


def test_make_clicks_is_reproducible_and_matches_requested_rates():
    X, y = make_clicks(20_000, click_rate=0.1, random_state=0)
    pd.testing.assert_frame_equal(X, make_clicks(20_000, click_rate=0.1, random_state=0)[0])
    user_counts = X["user"].value_counts()
    assert y.mean() == pytest.approx(0.1, abs=0.01)
    assert X["price"].isna().mean() == pytest.approx(0.05, abs=0.01)
    assert user_counts.max() > 100 * user_counts.median()


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".zip", ".xz"])
def test_read_criteo(tmp_path, suffix):
    rows = [
        ["1", "5", *[""] * 12, "00000123", "12e45678", *[""] * 24],
        ["0", *["-1"] * 13, *["68fd1e64"] * 26],
    ]
    path = tmp_path / f"train.txt{suffix}"
    pd.DataFrame(rows).to_csv(path, sep="\t", header=False, index=False)
    X, y = read_criteo(path)
    assert y.tolist() == [1, 0]
    assert X.shape == (2, 39)
    assert X.loc[0, ["I1", "C1", "C2"]].tolist() == [5, "00000123", "12e45678"]
    assert np.isnan(X.loc[0, "I2"])
    assert X["C3"].isna().tolist() == [True, False]
    assert len(read_criteo(path, nrows=1)[0]) == 1
    with pytest.raises(ValueError, match="not a labeled Avazu log"):
        read_avazu(path)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_read_avazu(tmp_path, suffix):
    path = tmp_path / f"train{suffix}"
    pd.DataFrame([[2**64 - 1, 1, 14102113, *["07"] * 21]], columns=AVAZU_COLUMNS).to_csv(
        path, index=False
    )
    X, y = read_avazu(path)
    assert y.tolist() == [1]
    assert X.columns.tolist() == AVAZU_COLUMNS[2:]
    assert X.loc[0, ["hour", "C21"]].tolist() == [pd.Timestamp("2014-10-21 13:00"), "07"]
    with pytest.raises(ValueError, match="not a labeled Criteo log"):
        read_criteo(path)
