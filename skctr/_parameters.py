"""The parameters that all estimators share, and the hooks through which a fit reads the others."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from skctr._data.fields.base import Field
from skctr._data.schema_inference import FIELD_TYPES
from skctr._objectives.losses import Loss
from skctr._objectives.objective import Objective
from skctr._rules import (
    ARRAY,
    AUTO,
    BOOLEAN,
    CALLABLE,
    LAYER_SIZES,
    NONE,
    SEED,
    Rule,
    accept_integer,
    accept_options,
    accept_real,
    accept_type,
)


@dataclass(kw_only=True, eq=False, repr=False)
class Parameters:
    """
    categorical_features : "auto", names, indices, mask or callable, default="auto"
        With "auto", strings, categoricals and booleans are ids, floats are numeric features, and
        integers are both. Otherwise the selected columns are ids, and other numbers are numeric.
    text_features : "auto", names, indices, mask or callable, default="auto"
        The free-text columns, which are tokenized. "auto" selects those with many unique values of
        about three words or more, unless ``categorical_features`` lists them.
    history_features : "auto" or dict, default="auto"
        ``{list column: id column}``: ordered histories, oldest first, whose entries are ids of that
        column. Only the last 100 entries are read. "auto" pairs columns whose values largely
        overlap, and ``{}`` pairs none.
    time_column : "auto", name, index or None, default="auto"
        The column with each row's event time: timestamps, or numbers such as days. "auto" selects
        a timestamp column if there is one. Without a time column, ``validation_split="last"``
        uses the row order as the time.
    out_of_time_only : bool, default=False
        With a time column, whether to train only the members for rows after the training period.
        They then predict every row.
    monotonic_cst : dict, array-like or None, default=None
        1 for a numeric feature in which the prediction must be non-decreasing, -1 for
        non-increasing, and 0 for no constraint. The keys of a dict are names or indices.
    min_frequency : int, default=1
        Ids that occur in fewer rows share their column's out-of-vocabulary embedding.
    max_categories : int or None, default=1_000_000
        The maximum vocabulary size of a column. The most frequent ids are kept.
    rate_features : bool, default=True
        Whether each id and each feature cross also gets a target encoding and a count.
    max_combinations : int, default=20
        The maximum number of feature crosses to select. Requires ``rate_features``.
    embedding_dim : int or "auto", default="auto"
        The size of each field's embedding. "auto" is 16, or 32 above 32 classes and 64 above 128.
        With up to four classes or labels, it is 8 for over 16 columns and under 50,000 rows, and 4
        for over 128 columns and under 1,000 rows per column.
    numeric_embedding : {"piecewise_linear", "raw"}, default="piecewise_linear"
        Whether a numeric feature gets a piecewise-linear embedding, or is only standardized.
    hidden_layer_sizes : sequence of int or "auto", default="auto"
        The layer sizes of the MLP. "auto" is (64, 32), or (128, 64) from 50,000 rows. From a
        million rows, or above four classes or labels, it is (256, 128).
    dropout : float, default=0.1
        The dropout rate of the MLP.
    batch_norm : bool, default=False
        Whether the MLP uses batch normalization.
    n_estimators : int or "auto", default="auto"
        The ensemble size. Each member has its own embeddings, folds and validation rows. With a
        time column, there are this many out-of-time members and this many in-time members. "auto"
        is between one and six; see the manual's page on the models.
    learning_rate : float, default=0.003
        The learning rate of AdamW, for all weights but the id embeddings. The piecewise-linear
        embeddings of the target encodings use half of it.
    embedding_learning_rate : float, default=0.2
        The learning rate of row-wise Adagrad, for the id embeddings.
    embedding_l2 : float, default=12.0
        The L2 penalty on each id embedding, relative to the loss summed over all rows. Above eight
        classes, it is multiplied by ``(3 / log2(n_classes))²``.
    batch_size : int or "auto", default="auto"
        "auto" is a fiftieth of the rows, or a hundredth with a time column, clipped to between 32
        and 2,048 per rank. An integer is the global batch size of all ranks.
    max_epochs : int or "auto", default="auto"
        "auto" is 200 with early stopping. Without it, it is 2, or enough epochs for 200 steps.
    timeout : float or None, default=None
        The time limit of a fit or an update, in seconds. Training then stops, and keeps the best
        weights so far. The ensemble may be smaller. Data preparation is not interrupted.
    early_stopping : bool, default=True
        Whether to stop when the validation loss stops improving, and restore the best weights.
    scoring : str, callable or None, default="loss"
        The metric of early stopping: the loss, "group_auc", "group_ndcg", "group_recall",
        "group_average_precision", a scikit-learn scorer or its name, or None for ``score``. A group
        metric needs the ``groups`` of ``fit``.
    validation_fraction : float or "auto", default="auto"
        The fraction of the rows to hold out for early stopping if there is no ``X_val``. "auto" is
        0.1, and at most 200,000 rows in ``fit_dataset``. A random split of a small sample gets 0.2,
        or none under 20 rows.
    validation_split : {"random", "last"}, default="random"
        Which rows to hold out. "last" holds out the most recent, except from in-time members.
    n_iter_no_change : int or "auto", default="auto"
        The number of validation steps without improvement after which training stops. There are
        about two validation steps per epoch. "auto" is 3, or 2 from 20,000 training rows. It is
        up to 8 for a regression target with little noise.
    device : str or torch.device, default="cpu"
        Any torch device, or "auto" for a GPU if one is available.
    compile : bool, default=False
        Whether a fit runs its training step through ``torch.compile``, and in a CUDA graph on a
        CUDA GPU. Compilation takes tens of seconds, and needs a C++ compiler.
    callbacks : list of skorch callbacks or None, default=None
        They are copied, and run in skorch's training loop. See the manual's page on callbacks.
    random_state : int, RandomState or None, default=None
        An integer makes a fit reproducible on the same kind of CPU with the same thread count.
    verbose : int, default=0
        Whether to show a progress bar.
    """

    categorical_features: Any = "auto"
    text_features: Any = "auto"
    history_features: Any = "auto"
    time_column: Any = "auto"
    out_of_time_only: bool = False
    monotonic_cst: Any = None
    min_frequency: int = 1
    max_categories: int | None = 1_000_000
    rate_features: bool = True
    max_combinations: int = 20
    embedding_dim: int | str = "auto"
    numeric_embedding: str = "piecewise_linear"
    hidden_layer_sizes: Sequence[int] | str = "auto"
    dropout: float = 0.1
    batch_norm: bool = False
    n_estimators: int | str = "auto"
    learning_rate: float = 3e-3
    embedding_learning_rate: float = 0.2
    embedding_l2: float = 12.0
    batch_size: int | str = "auto"
    max_epochs: int | str = "auto"
    timeout: float | None = None
    early_stopping: bool = True
    scoring: Any = "loss"
    validation_fraction: float | str = "auto"
    validation_split: str = "random"
    n_iter_no_change: int | str = "auto"
    device: str | torch.device = "cpu"
    compile: bool = False
    callbacks: list[Any] | None = None
    random_state: int | np.random.RandomState | None = None
    verbose: int = 0

    # The rules of all base classes apply.
    _rules: ClassVar[dict[str, list[Rule]]] = {
        "categorical_features": [AUTO, ARRAY, CALLABLE],
        "text_features": [AUTO, ARRAY, CALLABLE],
        "history_features": [AUTO, accept_type(dict)],
        "time_column": [accept_type(Hashable)],
        "out_of_time_only": [BOOLEAN],
        "monotonic_cst": [accept_type(dict), ARRAY, NONE],
        "min_frequency": [accept_integer(1)],
        "max_categories": [accept_integer(1), NONE],
        "rate_features": [BOOLEAN],
        "max_combinations": [accept_integer(0, 1000)],
        "embedding_dim": [AUTO, accept_integer(1)],
        "numeric_embedding": [accept_options("piecewise_linear", "raw")],
        "hidden_layer_sizes": [AUTO, LAYER_SIZES],
        "dropout": [accept_real("[0, 1)")],
        "batch_norm": [BOOLEAN],
        "n_estimators": [AUTO, accept_integer(1)],
        "learning_rate": [accept_real("(0, inf)")],
        "embedding_learning_rate": [accept_real("(0, inf)")],
        "embedding_l2": [accept_real("[0, inf)")],
        "batch_size": [AUTO, accept_integer(1)],
        "max_epochs": [AUTO, accept_integer(1)],
        "timeout": [accept_real("(0, inf]"), NONE],
        "early_stopping": [BOOLEAN],
        "scoring": [accept_type(str), CALLABLE, NONE],
        "validation_fraction": [AUTO, accept_real("(0, 1)")],
        "validation_split": [accept_options("random", "last")],
        "n_iter_no_change": [AUTO, accept_integer(1)],
        "device": [accept_type(str), accept_type(torch.device)],
        "compile": [BOOLEAN],
        "callbacks": [accept_type(list), accept_type(tuple), NONE],
        "random_state": [SEED, accept_type(np.random.RandomState), NONE],
        "verbose": [accept_integer(0), BOOLEAN],
    }

    # The extension points. Saved models refer to field types and losses by class name.
    _network_type: ClassVar[type[torch.nn.Module]]
    _field_types: ClassVar[tuple[type[Field], ...]] = FIELD_TYPES
    _loss_types: ClassVar[tuple[type[Loss], ...]]

    def _make_loss(self, n_label_columns: int) -> Loss:
        """Return an instance of one of ``_loss_types``."""
        raise NotImplementedError

    def _get_network_options(self, input_width: int, n_outputs: int) -> dict[str, Any]:
        """Return further keyword arguments of ``_network_type``. The values must be builtins."""
        return {}

    def _validate_input_size(self, n_fields: int, dim: int) -> None:
        """Raise a ValueError, before any row is encoded, if the network would be too large."""

    def _compute_class_weights(self, objective: Objective, totals: np.ndarray) -> np.ndarray:
        """Return the weight in the loss of each label statistic, given their ``totals``."""
        return np.ones(len(totals))

    def _compute_logit_offset(self, objective: Objective) -> np.ndarray:
        """Return the offset of the logits in prediction. Training does not use it."""
        return np.zeros(objective.n_outputs)
