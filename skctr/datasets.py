"""A synthetic click log, and readers for the Criteo and Avazu datasets."""

import os
from typing import Any

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv
from scipy.optimize import brentq
from scipy.special import expit
from sklearn.utils import check_random_state

__all__ = ["make_clicks", "read_avazu", "read_criteo"]

_N_SITES = 200


def make_clicks(
    n_samples: int = 10_000,
    *,
    n_users: int = 5_000,
    n_ads: int = 500,
    click_rate: float = 0.2,
    missing_rate: float = 0.05,
    random_state: int | np.random.RandomState | None = None,
) -> tuple[pd.DataFrame, pd.Series]:
    """Generate ad impressions with long-tailed ids, missing values and known feature crosses.

    The click probability depends on main effects and on two interactions: ``device`` ×
    ``ad_category`` and ``country`` × ``price``.

    Parameters
    ----------
    n_samples : int, default=10_000
        The number of impressions.
    n_users, n_ads : int
        The number of distinct ids to sample from.
    click_rate : float, default=0.2
        The expected fraction of clicks.
    missing_rate : float, default=0.05
        The fraction of missing values in ``country``, ``age`` and ``price``.
    random_state : int, RandomState or None
        Seeds the true effects as well as the samples, so training and test sets must be split from
        the result of one call.

    Returns
    -------
    X : DataFrame
        The string columns ``user``, ``ad``, ``site``, ``ad_category``, ``device`` and ``country``,
        and the numeric columns ``age``, ``price``, ``position`` and ``past_clicks``.
    y : Series
        1 for a click, and otherwise 0.

    Examples
    --------
    >>> X, y = make_clicks(1000, random_state=0)
    >>> X.shape
    (1000, 10)
    """
    if min(n_samples, n_users, n_ads) < 1 or not (0 < click_rate < 1 and 0 <= missing_rate < 1):
        raise ValueError(
            f"n_samples={n_samples}, n_users={n_users} and n_ads={n_ads} must be at least 1, "
            f"click_rate={click_rate} in (0, 1), and missing_rate={missing_rate} in [0, 1)."
        )
    seed = None if random_state is None else check_random_state(random_state).randint(2**31)
    rng = np.random.default_rng(seed)

    def sample_long_tail(n_values: int, size: int) -> np.ndarray:
        return ((n_values + 1) ** rng.random(size)).astype(int) - 1

    def sample_missing_mask() -> np.ndarray:
        return rng.random(n_samples) < missing_rate

    def decode_ids(
        names: list[str], codes: np.ndarray, mask: np.ndarray | None = None
    ) -> pd.Series:
        return pa.array(names).take(pa.array(codes, mask=mask)).to_pandas()

    devices = ["phone", "desktop", "tablet", "tv"]
    categories = ["cars", "fashion", "finance", "food", "games", "health", "sport", "travel"]
    countries = ["US", "IN", "BR", "DE", "JP", "GB", "FR", "MX"]
    user, ad, site, device = (
        sample_long_tail(n_values, n_samples)
        for n_values in (n_users, n_ads, _N_SITES, len(devices))
    )
    category = rng.integers(len(categories), size=n_ads)[ad]
    country = sample_long_tail(len(countries), n_users)[user]
    age = rng.integers(18, 75, n_users)[user]
    log_price = rng.normal(size=n_samples)
    position = 1 + sample_long_tail(10, n_samples)
    user_effect = rng.normal(size=n_users)[user]

    logits = 0.5 * user_effect + rng.normal(0, 0.5, n_ads)[ad]
    logits += rng.normal(0, 0.4, _N_SITES)[site]
    logits -= 0.5 * np.log(position) + ((age - 40) / 35) ** 2
    logits += rng.normal(0, 0.9, (len(devices), len(categories)))[device, category]
    logits += np.resize([0.7, -0.7], len(countries))[country] * log_price
    intercept = brentq(lambda bias: expit(logits + bias).mean() - click_rate, -100, 100)
    X = pd.DataFrame(
        {
            "user": decode_ids([f"u{i}" for i in rng.permutation(n_users)], user),
            "ad": decode_ids([f"a{i}" for i in rng.permutation(n_ads)], ad),
            "site": decode_ids([f"s{i}" for i in rng.permutation(_N_SITES)], site),
            "ad_category": decode_ids(categories, category),
            "device": decode_ids(devices, device),
            "country": decode_ids(countries, country, sample_missing_mask()),
            "age": np.where(sample_missing_mask(), np.nan, age),
            "price": np.where(sample_missing_mask(), np.nan, np.exp(3 + log_price).round(2)),
            "position": position,
            "past_clicks": rng.poisson(np.exp(0.6 * user_effect + rng.normal(size=n_samples))),
        }
    )
    is_click = rng.random(n_samples) < expit(logits + intercept)
    return X, pd.Series(is_click, name="click").astype(int)


def read_criteo(
    path: str | os.PathLike[str], *, nrows: int | None = None
) -> tuple[pd.DataFrame, pd.Series]:
    """Read a labeled Criteo log: ``train.txt`` of the Kaggle challenge, or a Terabyte day file.

    The file is tab-separated without a header, and its suffix determines the compression.

    Returns
    -------
    X : DataFrame
        The first ``nrows`` rows of the counts ``I1`` to ``I13`` and string ids ``C1`` to ``C26``.
    y : Series
        1 for a click, and otherwise 0.
    """
    column_types = {"label": pa.int8()}
    column_types |= {f"I{i}": pa.float64() for i in range(1, 14)}
    column_types |= {f"C{i}": pa.large_string() for i in range(1, 27)}
    description = "Criteo log (tab-separated, no header: a label, 13 counts and 26 ids)"
    X = _read_log(path, nrows, description, column_types, "\t", column_names=list(column_types))
    return X, X.pop("label")


def read_avazu(
    path: str | os.PathLike[str], *, nrows: int | None = None
) -> tuple[pd.DataFrame, pd.Series]:
    """Read Avazu's labeled log, ``train`` of the Kaggle challenge.

    The file is comma-separated with a header, and its suffix determines the compression.

    Returns
    -------
    X : DataFrame
        The first ``nrows`` rows of the timestamp ``hour`` and 21 string ids. The impression ``id``
        is dropped.
    y : Series
        1 for a click, and otherwise 0.
    """
    id_columns = ["C1", "banner_pos", "site_id", "site_domain", "site_category", "app_id"]
    id_columns += ["app_domain", "app_category", "device_id", "device_ip", "device_model"]
    id_columns += ["device_type", "device_conn_type", *(f"C{i}" for i in range(14, 22))]
    column_types = {"click": pa.int8(), "hour": pa.timestamp("s")}
    column_types |= dict.fromkeys(id_columns, pa.large_string())
    description = "Avazu log (comma-separated, with a header that starts with id,click,hour,C1)"
    X = _read_log(path, nrows, description, column_types, ",")
    return X, X.pop("click")


def _read_log(
    path: str | os.PathLike[str],
    nrows: int | None,
    description: str,
    column_types: dict[str, pa.DataType],
    delimiter: str,
    **read_options: Any,
) -> pd.DataFrame:
    options = {
        "read_options": csv.ReadOptions(**read_options),
        "parse_options": csv.ParseOptions(delimiter=delimiter),
        "convert_options": csv.ConvertOptions(
            column_types=column_types,
            include_columns=list(column_types),
            null_values=[""],
            strings_can_be_null=True,
            timestamp_parsers=["%y%m%d%H"],
        ),
    }
    batches, row_count = [], 0
    try:
        with (
            fsspec.filesystem("file").open(os.fspath(path), compression="infer") as file,
            csv.open_csv(file, **options) as reader,
        ):
            for batch in reader:
                batches.append(batch)
                row_count += len(batch)
                if nrows is not None and row_count >= nrows:
                    break
    except pa.ArrowException as error:
        raise ValueError(f"{path} is not a labeled {description}. {error}") from None
    return pa.Table.from_batches(batches, reader.schema)[:nrows].to_pandas()
