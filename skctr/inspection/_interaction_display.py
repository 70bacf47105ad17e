"""Plots of feature interactions."""

from typing import Any, Self

import numpy as np
import pandas as pd

from skctr.inspection._interactions import feature_interactions
from skctr.inspection._plotting import PLAIN_TEXT, create_axes, import_pyplot, truncate_label


class InteractionDisplay:
    """The strongest pairs as bars, or every pair as a heat map.

    Parameters
    ----------
    interactions : DataFrame
        The result of :func:`feature_interactions`.

    Attributes
    ----------
    ax_, figure_
        matplotlib's objects, after :meth:`plot`.
    """

    def __init__(self, interactions: pd.DataFrame) -> None:
        self.interactions = interactions

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        kind: str = "bar",
        top: int = 15,
        ax: Any = None,
        **options: Any,
    ) -> Self:
        """Compute and plot. ``options`` are passed to :func:`feature_interactions`."""
        import_pyplot()  # fail before the computation
        return cls(feature_interactions(estimator, X, **options)).plot(ax, kind=kind, top=top)

    def plot(self, ax: Any = None, *, kind: str = "bar", top: int = 15) -> Self:
        """Draw the ``top`` pairs with ``kind="bar"``, or all of them with ``"heatmap"``."""
        if kind not in ("bar", "heatmap"):
            raise ValueError(f"kind must be 'bar' or 'heatmap', not {kind!r}.")
        pairs = self.interactions.sort_values("strength", ascending=False, kind="stable")
        self.ax_ = (
            self._plot_bars(ax, pairs.head(top)) if kind == "bar" else self._plot_heatmap(ax, pairs)
        )
        self.figure_ = self.ax_.figure
        return self

    def _plot_bars(self, ax: Any, pairs: pd.DataFrame) -> Any:
        ax = create_axes(7, 1.2 + 0.28 * len(pairs)) if ax is None else ax
        names = zip(pairs["feature_a"], pairs["feature_b"], strict=True)
        ax.barh(range(len(pairs)), pairs["strength"])
        ax.set_yticks(
            range(len(pairs)),
            [f"{truncate_label(a)} × {truncate_label(b)}" for a, b in names],
            **PLAIN_TEXT,
        )
        ax.set(xlabel="Joint effect", ylim=(max(len(pairs), 1) - 0.4, -0.6))
        return ax

    def _plot_heatmap(self, ax: Any, pairs: pd.DataFrame) -> Any:
        codes, names = pd.factorize(pairs[["feature_a", "feature_b"]].to_numpy().ravel())
        strength = np.full((len(names), len(names)), np.nan)
        strength[codes[::2], codes[1::2]] = strength[codes[1::2], codes[::2]] = pairs["strength"]
        size = 3.5 + 0.15 * len(names)
        ax = create_axes(size + 1, size) if ax is None else ax
        image = ax.imshow(strength, cmap="Blues", vmin=0)
        ax.figure.colorbar(image, ax=ax, label="Joint effect", shrink=0.7)
        labels = [truncate_label(name) for name in names]
        ax.set_xticks(range(len(names)), labels, rotation=90, **PLAIN_TEXT)
        ax.set_yticks(range(len(names)), labels, **PLAIN_TEXT)
        return ax
