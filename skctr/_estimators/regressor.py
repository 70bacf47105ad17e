"""The base class of the regressors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from skctr._estimators.base import FieldEstimator
from skctr._objectives.losses import (
    AbsoluteError,
    BinomialLoss,
    Loss,
    MultiQuantileLoss,
    PinballLoss,
    SquaredError,
    TweedieLoss,
)
from skctr._objectives.scores import compute_score
from skctr._rules import ARRAY, accept_distinct, accept_options, accept_real

_UNBOUNDED_LOSSES = "squared_error", "absolute_error", "quantile"
_NON_NEGATIVE_LOSSES = "poisson", "gamma", "tweedie", "log_loss"


@dataclass(kw_only=True, eq=False, repr=False)
class FieldRegressor(RegressorMixin, FieldEstimator):
    """
    loss : str, default="squared_error"
        "squared_error", "absolute_error" and "quantile" accept any number. "poisson" and "tweedie"
        need ``y >= 0``, "gamma" ``y > 0``, and "log_loss" fractions in [0, 1]. For counts and
        fractions, ``y`` is the rate and ``sample_weight`` the exposure or the number of trials.
    quantile : float or list of float, default=0.5
        The quantile to predict with ``loss="quantile"``. Other losses ignore it. With a list,
        ``predict`` returns one column per entry, and the quantiles never cross.
    power : float, default=1.5
        The power of ``loss="tweedie"``, from 1 to 3: 1 is "poisson" and 2 is "gamma". Other
        losses ignore it.
    """

    loss: str = "squared_error"
    quantile: float | Sequence[float] = 0.5
    power: float = 1.5

    _loss_types: ClassVar[tuple[type[Loss], ...]] = (
        SquaredError,
        AbsoluteError,
        PinballLoss,
        MultiQuantileLoss,
        TweedieLoss,
        BinomialLoss,
    )
    _rules: ClassVar = {
        "loss": [accept_options(*_UNBOUNDED_LOSSES, *_NON_NEGATIVE_LOSSES)],
        "quantile": [accept_distinct(accept_real("(0, 1)"))],
        "power": [accept_real("[1, 3]")],
    }

    def partial_fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, groups: Any = None
    ) -> Self:
        """Train for one pass over more rows, as a classifier's ``partial_fit`` does.

        The first call fixes the loss. The scale of ``y`` follows all the rows so far.

        Parameters
        ----------
        X, y, sample_weight, offset, groups
            As in :meth:`fit`.
        """
        return self._partial_fit(X, y, sample_weight, offset, groups)

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Return each row's conditional mean or, depending on ``loss``, its median or quantile.

        The result has one column per output of a multi-output ``y``, or per entry of ``quantile``.
        """
        predictions = self._predict_outputs(X, offset)
        has_columns = self._model.objective.label_encoder.output_names
        return predictions if has_columns else predictions[:, 0]

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return R², averaged over the outputs, each on the rows that observe it.

        With a list of quantiles, return the mean of their ``sklearn.metrics.d2_pinball_score``. A
        model that was fitted with an ``offset`` requires one.
        """
        self._require_offset(offset, "score")
        predictions = self.predict(X, offset=offset)
        return compute_score(self._model.objective, y, predictions, sample_weight)

    def _make_loss(self, n_label_columns: int) -> Loss:
        if self.loss == "quantile":
            return self._make_quantile_loss(n_label_columns)
        losses = {
            "squared_error": SquaredError(),
            "absolute_error": AbsoluteError(),
            "poisson": TweedieLoss(1.0),
            "gamma": TweedieLoss(2.0),
            "tweedie": TweedieLoss(float(self.power)),
            "log_loss": BinomialLoss(),
        }
        return losses[self.loss]

    def _make_quantile_loss(self, n_label_columns: int) -> Loss:
        quantiles = np.asarray(self.quantile, float)
        if not quantiles.ndim:
            return PinballLoss(float(quantiles))
        if n_label_columns > 1:
            raise ValueError(
                f"quantile={self.quantile!r} is a list, which needs one target, but y has "
                f"{n_label_columns} columns. Pass one quantile, or fit a model for each column."
            )
        return MultiQuantileLoss(quantiles.tolist())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss in _NON_NEGATIVE_LOSSES
        # The check of this tag fits negative targets, whatever positive_only says.
        is_quantile_list = self.loss == "quantile" and ARRAY.accepts(self.quantile)
        tags.target_tags.multi_output = not (is_quantile_list or tags.target_tags.positive_only)
        return tags
