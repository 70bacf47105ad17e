"""The label encoder of binary and multiclass targets."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from skctr._objectives.label_encoder import ClassificationEncoder, WeightedLabels
from skctr._objectives.label_statistics import ClassStatistics
from skctr._objectives.label_validation import MAX_CLASSES, find_classes, read_class_labels


@dataclass(frozen=True, eq=False)
class ClassEncoder(ClassificationEncoder):
    """``y`` is an index into ``classes``. A binary target has one logit, of ``classes[1]``."""

    classes: np.ndarray = field(default_factory=lambda: np.empty(0))

    @property
    def n_outputs(self) -> int:
        return 1 if len(self.classes) == 2 else len(self.classes)

    @property
    def output_names(self) -> list[Any]:
        return self.classes.tolist()

    def read(self, y: Any, weights: np.ndarray, name: str = "y") -> np.ndarray:
        return read_class_labels(y, len(weights), name)

    def summarize(self, chunks: list[WeightedLabels]) -> WeightedLabels:
        classes = pd.unique(np.concatenate([labels for labels, _ in chunks]))[: MAX_CLASSES + 1]
        return classes, np.ones(len(classes))

    def fit(self, labels: np.ndarray, weights: np.ndarray, n_rows: float) -> Self:
        classes = find_classes(labels, n_rows)
        weighted_labels = labels[weights > 0]
        if (weighted_labels == weighted_labels[0]).all():
            raise ValueError(
                f"The target has one class, {weighted_labels[0]}, among the rows with a positive "
                "weight. A classifier needs two or more; check that y is the label column."
            )
        return replace(self, classes=classes)

    def encode(self, labels: np.ndarray, name: str = "y") -> np.ndarray:
        codes, unique_labels = pd.factorize(labels)
        class_indices = {label: index for index, label in enumerate(self.classes.tolist())}
        for label in unique_labels.tolist():
            if label not in class_indices:
                raise ValueError(
                    f"{name} holds the label {label!r}, which is not among the classes "
                    f"{list(class_indices)[:10]}. Drop those rows, or include the class in the "
                    "first fit."
                )
        return np.array([class_indices[label] for label in unique_labels.tolist()], np.int64)[codes]

    def select_classes(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=1)

    def make_statistics(self) -> ClassStatistics:
        return ClassStatistics(len(self.classes))
