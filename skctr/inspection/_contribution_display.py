"""Plots of contributions."""

from typing import Any, Self

import numpy as np
import pandas as pd

from skctr._data.columns import (
    NUMERIC_FAMILIES,
    format_extension_values,
    get_dtype_family,
    normalize_column,
    to_numbers,
)
from skctr._data.table import Table
from skctr._estimators.wrappers import convert_model_records
from skctr._extras import import_optional
from skctr.inspection._contributions import contributions
from skctr.inspection._plotting import PLAIN_TEXT, create_axes, import_pyplot, truncate_label

_POSITIVE_COLOR, _NEGATIVE_COLOR, _NEUTRAL_COLOR = "#c0392b", "#2471a3", "#8c8c8c"
_MAX_POINTS = 2000


class ContributionDisplay:
    """A waterfall plot of one row, or a beeswarm plot of many.

    Parameters
    ----------
    contributions : DataFrame
        The result of :func:`contributions`.
    X : table
        The rows that it explains.

    Attributes
    ----------
    ax_, figure_
        matplotlib's objects, after :meth:`plot`.
    """

    def __init__(self, contributions: pd.DataFrame, X: Any) -> None:
        self.contributions, self.X = contributions, X

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, *, output: Any = None, top: int = 12, ax: Any = None
    ) -> Self:
        """Explain and plot. ``output`` is passed to :func:`contributions`."""
        import_pyplot()  # fail before the computation
        X = convert_model_records(estimator, X)
        return cls(contributions(estimator, X, output=output), X).plot(ax, top=top)

    def plot(self, ax: Any = None, *, top: int = 12) -> Self:
        """Draw the ``top`` columns, and the sum of any others."""
        table, matrix = Table(self.X), self.contributions.to_numpy()
        if matrix.shape != (table.n_rows, table.n_columns + 1) or top < 1:
            raise ValueError(
                f"contributions of shape {matrix.shape} do not explain X, which is {table} and "
                f"{table.n_rows} rows, or top={top} is below 1. Pass the rows that were explained."
            )
        order = np.argsort(-np.abs(matrix[:, :-1]).mean(0), kind="stable").tolist()
        shown = order if len(order) <= top + 1 else order[:top]
        values, labels = (
            matrix[:, shown],
            [truncate_label(table.get_column_name(index)) for index in shown],
        )
        if table.n_rows == 1:
            labels = [
                f"{name} = {_format_cell(table, index)}"
                for name, index in zip(labels, shown, strict=True)
            ]
        if others := order[len(shown) :]:
            values = np.column_stack([values, matrix[:, others].sum(1)])
            labels.append(f"{len(others):,} other columns")
        width = 5.5 + 0.075 * max(map(len, labels))
        self.ax_ = ax = create_axes(width, 1.5 + 0.32 * len(labels)) if ax is None else ax
        if table.n_rows == 1:
            _plot_waterfall(ax, values[0], matrix[0, -1])
        else:
            _plot_beeswarm(ax, values, [_rank_values(table, index) for index in shown])
        ax.set_yticks(range(len(labels)), labels, **PLAIN_TEXT)
        ax.set_ylim(len(labels) - 0.4, -0.6)
        self.figure_ = ax.figure
        return self


def _plot_waterfall(ax: Any, values: np.ndarray, baseline: float) -> None:
    """The bars accumulate from the baseline, at the bottom, to the prediction."""
    ends = baseline + values[::-1].cumsum()[::-1]
    bars = ax.barh(range(len(values)), np.abs(values), 0.7, np.minimum(ends, ends - values))
    for bar, value in zip(bars, values, strict=True):
        bar.set(color=_POSITIVE_COLOR if value > 0 else _NEGATIVE_COLOR)
        bar.sticky_edges.x.clear()
    ax.bar_label(bars, [f"{value:+.3g}" for value in values], padding=3, fontsize="small")
    for value, name, style in (baseline, "baseline", ":"), (ends[0], "this row", "--"):
        ax.axvline(
            value, color=_NEUTRAL_COLOR, ls=style, lw=1, zorder=0, label=f"{name}: {value:.4g}"
        )
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    ax.margins(x=0.18)
    ax.set_xlabel("Prediction on the link scale")


def _plot_beeswarm(ax: Any, values: np.ndarray, ranks: list[np.ndarray]) -> None:
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(values))[:_MAX_POINTS]
    colormap = (
        import_optional("matplotlib", "plot")
        .colormaps["coolwarm"]
        .with_extremes(bad=_NEUTRAL_COLOR)
    )
    for plot_row, column_values in enumerate(values[rows].T):
        counts, edges = np.histogram(column_values, 40)
        densities = counts[edges[1:-1].searchsorted(column_values, "right")] / counts.max()
        heights = plot_row + rng.uniform(-0.38, 0.38, len(rows)) * densities**0.5
        colors = ranks[plot_row][rows] if plot_row < len(ranks) else np.full(len(rows), np.nan)
        style = {"cmap": colormap, "vmin": 0, "vmax": 1, "plotnonfinite": True, "linewidths": 0}
        points = ax.scatter(column_values, heights, 9, colors, **style)
    ax.axvline(0, color=_NEUTRAL_COLOR, lw=1, zorder=0)
    ax.set_xlabel("Contribution")
    if any(np.isfinite(column).any() for column in ranks):
        bar = ax.figure.colorbar(points, ax=ax, aspect=35, label="Value; gray if not numeric")
        bar.set_ticks([0, 1], labels=["low", "high"])


def _rank_values(table: Table, column_index: int) -> np.ndarray:
    column = normalize_column(format_extension_values(table.get_column(column_index)))
    if get_dtype_family(column.type) not in (*NUMERIC_FAMILIES, "boolean", "timestamp", "duration"):
        return np.full(table.n_rows, np.nan)
    return pd.Series(to_numbers(column)).rank(pct=True).to_numpy()


def _format_cell(table: Table, column_index: int) -> str:
    value = normalize_column(format_extension_values(table.get_column(column_index)))[0].as_py()
    if isinstance(value, list):
        return truncate_label(
            f"[{', '.join(map(_format_value, value[:8]))}{', …' * (len(value) > 8)}]"
        )
    return truncate_label(_format_value(value))


def _format_value(value: Any) -> str:
    if pd.isna(value) or value == "":
        return "missing"
    if isinstance(value, float):
        return f"{value:.15g}" if value.is_integer() else f"{value:.6g}"
    return str(value)
