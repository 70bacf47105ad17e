"""A plot of the training history."""

import itertools
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from skctr._estimators.wrappers import unwrap_estimator
from skctr.inspection._plotting import create_axes


class HistoryDisplay:
    """The loss, and a classifier's AUC, by epoch, with the epoch of the kept weights marked.

    Each ensemble member has its own lines. The marked epoch is the first member's.

    Parameters
    ----------
    history : DataFrame
        An estimator's ``history_``.
    kept_epoch : float, optional
        By default, the epoch of the best validation score or, without validation, the last.

    Attributes
    ----------
    axes_, figure_
        matplotlib's objects, after :meth:`plot`.
    """

    def __init__(self, history: pd.DataFrame, kept_epoch: float | None = None) -> None:
        self.history = history
        if kept_epoch is None:
            kept_epoch = _find_best_epoch(_split_by_member(history)[0])
        self.kept_epoch = kept_epoch

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None) -> Self:
        """Plot a fitted estimator, the last step of a Pipeline, or the best of a search."""
        estimator = unwrap_estimator(estimator)[1]
        check_is_fitted(estimator)
        history = estimator.history_
        last_epoch = _split_by_member(history)[0]["epoch"].iloc[-1]
        return cls(history, None if estimator.early_stopping else last_epoch).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the loss and the AUC on two axes. If ``ax`` is a single one, it gets the loss."""
        titles = {"loss": "Log loss", "auc": "AUC"} if "auc" in self.history else {"loss": "Loss"}
        self.axes_ = np.ravel(
            create_axes(4.5 * len(titles), 3.4, len(titles)) if ax is None else ax
        )
        histories = _split_by_member(self.history)
        for axes, (name, title) in zip(self.axes_, titles.items(), strict=False):
            lines = (name, "training", "C0"), (f"val_{name}", "validation", "C1")
            for (column, label, color), history in itertools.product(lines, histories):
                if history[column].notna().any():
                    label = label if history is histories[0] else ""
                    axes.plot(history["epoch"], history[column], ".-", color=color, label=label)
            label = f"kept: epoch {self.kept_epoch:.3g}"
            axes.axvline(self.kept_epoch, color="gray", ls="--", label=label)
            axes.set(xlabel="Epoch", ylabel=title)
        self.axes_[0].legend()
        self.figure_ = self.axes_[0].figure
        return self


def _split_by_member(history: pd.DataFrame) -> list[pd.DataFrame]:
    return [rows for _, rows in history.groupby("member")] if "member" in history else [history]


def _find_best_epoch(history: pd.DataFrame) -> float:
    losses = history["val_loss"].to_numpy()
    if "val_score" in history:  # the loss only breaks its ties
        losses = history["val_loss"].where(history["val_score"] == history["val_score"].max())
        return history["epoch"].iloc[-1 if history["val_loss"].hasnans else losses.argmin()]
    return history["epoch"].iloc[-1 if np.isnan(losses[-1]) else np.nanargmin(losses)]
