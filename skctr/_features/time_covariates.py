"""The fields that mostly vary between time bins, such as a promotion flag or the weather.

Within a bin, such a field has little variation to be learned from, so a time-varying intercept
would absorb its effect. As a covariate of the intercept's model, its effect is left to the network.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from skctr._data.factorization import FactorizedData
from skctr._data.fields.temporal import CalendarField
from skctr._data.schema import Schema

WINSORIZED_FRACTION = 0.01


class CovariateKernels(NamedTuple):
    """One ``(n_bins, n_bins)`` linear kernel per covariate, scaled to unit row variance."""

    of_columns: list[np.ndarray]
    of_calendar: list[np.ndarray]  # the hour, the weekday and the weekend


def compute_covariate_kernels(
    data: FactorizedData, schema: Schema, bin_means: sparse.csr_array, is_timestamp: bool
) -> CovariateKernels:
    """``bin_means`` is the ``(n_bins, n_rows)`` matrix that averages the rows of each bin.

    A field that never returns to an earlier value is a function of the time, and no covariate: the
    intercept can extrapolate a trend, and the network cannot.
    """
    columns = [_make_numeric_kernel(values, bin_means) for values in data.numbers]
    # A short log has too few of each weekday to tell it from a shock, but may show the weekend.
    calendar = [_make_numeric_kernel(_mask_weekends(data.times), bin_means)] if is_timestamp else []
    for field, codes, uniques in zip(schema.id_fields, data.codes, data.uniques, strict=True):
        kernels = calendar if isinstance(field, CalendarField) else columns
        kernels.append(_make_id_kernel(codes, len(uniques.keys), bin_means))
    return CovariateKernels(_select_kernels(columns), _select_kernels(calendar))


def _make_numeric_kernel(values: np.ndarray, bin_means: sparse.csr_array) -> np.ndarray | None:
    features = _standardize(values.astype(float), bin_means.mean(axis=0))  # bins count equally
    means = bin_means @ features
    steps = np.diff(means)
    is_monotonic = (steps >= -1e-9).all() or (steps <= 1e-9).all()
    return np.outer(means, means) if not is_monotonic or _is_binary(features) else None


def _make_id_kernel(
    codes: np.ndarray, n_ids: int, bin_means: sparse.csr_array
) -> np.ndarray | None:
    one_hot = sparse.csr_array(
        (np.ones(len(codes)), codes, np.arange(len(codes) + 1)), (len(codes), n_ids)
    )
    frequencies = bin_means @ one_hot
    modes = frequencies.argmax(axis=1)
    never_returns = np.count_nonzero(np.diff(modes)) < len(np.unique(modes))
    if never_returns and not _is_binary(modes):
        return None
    return _center_kernel((frequencies @ frequencies.T).toarray())


def _select_kernels(kernels: list[np.ndarray | None]) -> list[np.ndarray]:
    """The mean of a kernel's diagonal is the fraction of the variance that lies between bins."""
    return [kernel for kernel in kernels if kernel is not None and kernel.diagonal().mean() > 0.5]


def _mask_weekends(seconds: np.ndarray) -> np.ndarray:
    return ~np.is_busday(seconds.astype("datetime64[s]").astype("datetime64[D]"))


def _standardize(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return np.zeros(len(values))
    quantiles = WINSORIZED_FRACTION, 0.5, 1 - WINSORIZED_FRACTION
    lower, median, upper = np.quantile(values[is_finite], quantiles, method="nearest")
    values = (np.nan_to_num(values, nan=median).clip(lower, upper) - median) / (upper - lower or 1)
    values -= weights @ values
    return values / (np.sqrt(weights @ np.square(values)) or 1)


def _is_binary(values: np.ndarray) -> bool:
    return bool(((values == values.min()) | (values == values.max())).all())


def _center_kernel(gram: np.ndarray) -> np.ndarray:
    """From the Gram matrix of the bins' mean one-hot vectors."""
    means = gram.mean(axis=0)
    centered = gram - means - means[:, None] + means.mean()
    return centered / max(1 - means.mean(), 1e-9)
