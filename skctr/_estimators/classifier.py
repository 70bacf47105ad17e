"""The base class of the classifiers."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from skctr._estimators.base import FieldEstimator
from skctr._objectives.class_labels import ClassEncoder
from skctr._objectives.label_encoder import ClassificationEncoder
from skctr._objectives.label_validation import count_label_columns
from skctr._objectives.losses import LogLoss, Loss, MultilabelLogLoss
from skctr._objectives.objective import Objective
from skctr._objectives.offsets import read_prediction_offsets
from skctr._objectives.scores import compute_score
from skctr._rules import NONE, accept_options, accept_real, accept_type


@dataclass(kw_only=True, eq=False, repr=False)
class FieldClassifier(ClassifierMixin, FieldEstimator):
    """
    class_weight : dict, "balanced" or None, default=None
        Class weights in the loss. They bias the probabilities away from the true rates.
    negatives_kept : float, default=1.0
        The fraction of the rows of ``classes_[0]`` that remain after your downsampling.
        Predictions are corrected to the class rates before it.
    """

    class_weight: dict[Any, float] | str | None = None
    negatives_kept: float = 1.0

    _loss_types: ClassVar[tuple[type[Loss], ...]] = LogLoss, MultilabelLogLoss
    _rules: ClassVar = {
        "class_weight": [accept_type(dict), accept_options("balanced"), NONE],
        "negatives_kept": [accept_real("(0, 1]")],
    }
    __metadata_request__decision_function: ClassVar = {"offset": True}
    __metadata_request__predict_proba: ClassVar = {"offset": True}

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        groups: Any = None,
    ) -> Self:
        """Train for one pass over more rows, continuing from any earlier fit.

        The result depends on the rows, not on how they are divided into calls, and a call that
        fails changes nothing. New ids get embeddings, and the target statistics include the new
        labels. The field types, the feature crosses and the architecture stay as first fitted, and
        a change to their parameters raises a ValueError.

        Parameters
        ----------
        X, y, sample_weight, offset, groups
            As in :meth:`fit`.
        classes : array-like, optional
            Every class. Required in a first call whose rows lack a class, and ignored if ``y``
            has several columns.
        """
        encoder = None
        if classes is not None and count_label_columns(y) == 1:
            encoder, weights = ClassEncoder(), np.ones(len(classes))
            encoder = encoder.fit(encoder.read(classes, weights, "classes"), weights, np.inf)
            if self.__sklearn_is_fitted__() and not np.array_equal(encoder.classes, self.classes_):
                raise ValueError(
                    f"classes={classes!r} is not the same as on the first fit: {self.classes_!r}. "
                    "A new class needs a new fit."
                )
        return self._partial_fit(X, y, sample_weight, offset, groups, encoder)

    def decision_function(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Return the log-odds of ``classes_[1]``, or a logit for each of more classes or labels."""
        logits = self._predict_logits(X)
        offsets = read_prediction_offsets(offset, self._model.objective, len(logits))
        return (logits if offsets is None else logits + offsets).squeeze(1).numpy()

    def predict_proba(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Return the probability of each of ``classes_`` or, if multilabel, of each label."""
        return self._predict_outputs(X, offset)

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Return each row's most probable class or, if multilabel, 0 or 1 for each label."""
        probabilities = self._predict_outputs(X, offset)
        return self.classes_.take(self._label_encoder.select_classes(probabilities))

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return the accuracy. If multilabel, a row is correct if all its observed labels are.

        A model that was fitted with an ``offset`` requires one.
        """
        self._require_offset(offset, "score")
        predictions = self.predict(X, offset=offset)
        return compute_score(self._model.objective, y, predictions, sample_weight)

    @property
    def classes_(self) -> np.ndarray:
        """In the order of ``predict_proba``'s columns. If multilabel, ``[0, 1]`` for each label."""
        return self._label_encoder.classes

    @property
    def _label_encoder(self) -> ClassificationEncoder:
        return cast(ClassificationEncoder, self._model.objective.label_encoder)

    def _make_loss(self, n_label_columns: int) -> Loss:
        if n_label_columns <= 1:
            return LogLoss()
        for name, default in ("class_weight", None), ("negatives_kept", 1):
            if (value := getattr(self, name)) != default:
                raise ValueError(
                    f"{name}={value!r} is for one label, but y has {n_label_columns}. Leave it at "
                    f"{default}, and weight the rows with sample_weight."
                )
        return MultilabelLogLoss()

    def _compute_class_weights(self, objective: Objective, totals: np.ndarray) -> np.ndarray:
        encoder = objective.label_encoder
        if self.class_weight is None or not isinstance(encoder, ClassEncoder):
            return super()._compute_class_weights(objective, totals)
        if isinstance(self.class_weight, str):
            return totals.sum() / len(totals) / np.where(totals > 0, totals, totals.sum())
        weights = dict.fromkeys(encoder.classes.tolist(), 1.0)
        for label, weight in self.class_weight.items():
            if label not in weights or not 0 <= weight < math.inf:
                raise ValueError(
                    f"class_weight holds {label!r}: {weight!r}. Its keys must be among the classes "
                    f"{list(weights)[:10]}, and its values finite and not negative."
                )
            weights[label] = weight
        return np.array(list(weights.values()), float)

    def _compute_logit_offset(self, objective: Objective) -> np.ndarray:
        """Correct for the downsampling of ``classes_[0]``."""
        offset = super()._compute_logit_offset(objective)
        if isinstance(objective.label_encoder, ClassEncoder):
            offset[0] = math.log(self.negatives_kept) * (1 if objective.n_outputs == 1 else -1)
        return offset

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
