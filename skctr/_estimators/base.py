"""The scikit-learn interface that all estimators share.

Training code is imported inside the methods that need it, so that a process which only loads a
model and predicts imports neither it nor skorch.
"""

import inspect
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from skctr._data.records import convert_records, is_records, read_records
from skctr._data.sources.in_memory import InMemorySource
from skctr._data.table import Table, count_rows, make_empty_table
from skctr._devices import resolve_device
from skctr._estimators import attributes
from skctr._estimators.fixed_parameters import (
    find_changed_parameters,
    format_fixed_parameters,
    validate_unchanged_parameters,
)
from skctr._inference.importances import compute_importances
from skctr._inference.model import Model
from skctr._inference.predictor import Predictor
from skctr._objectives.label_validation import count_label_columns
from skctr._objectives.losses import TweedieLoss
from skctr._objectives.offsets import apply_offsets, read_prediction_offsets
from skctr._objectives.sample_weights import read_weights
from skctr._openmp import register_fork_handler
from skctr._parameters import Parameters
from skctr._persistence.state import dump_model, load_model, migrate_parameters
from skctr._torch_modes import use_default_modes

if TYPE_CHECKING:
    from skctr._training.net import FieldNet

_FITTED_ATTRIBUTES = ("_predictor", "_net", "_fixed_params", "n_features_in_", "feature_names_in_")

register_fork_handler()


def _list_names(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else [] if names is None else list(names)


@dataclass(kw_only=True, eq=False, repr=False)
class FieldEstimator(BaseEstimator, Parameters):
    """
    Attributes
    ----------
    n_features_in_ : int
        The number of columns during fit.
    feature_names_in_ : ndarray of str
        Their names, if they were all strings.
    fields_ : DataFrame
        Each column's ``type``, its feature encodings (``views``) and its ``n_categories``. The
        encodings of the time column end with "clock".
    combinations_ : list of tuple
        The feature crosses, in the order in which they were selected.
    feature_importances_ : ndarray
        Each column's fraction of the model's loss reduction on held-out rows.
    n_estimators_ : int
        The number of networks, in-time and out-of-time together.
    history_ : DataFrame
        One row per validation step: ``epoch``, ``loss`` and ``val_loss``. A classifier also has
        ``auc`` and ``val_auc``, ``scoring`` adds ``val_score``, and an ensemble has ``member``.
    net_ : skorch.NeuralNet
        The net of the first ensemble member. Its ``module_`` is a :class:`skctr.nn.FieldModel`.
    """

    # No other step of a Pipeline or a search uses validation data or offsets, so they are routed by
    # default. Groups are often meant only for a splitter or a scorer, and are routed on request.
    __metadata_request__fit: ClassVar = {
        **dict.fromkeys(["X_val", "y_val", "sample_weight_val", "groups_val"], True),
        **dict.fromkeys(["offset", "offset_val"], True),
        "groups": False,
    }
    __metadata_request__partial_fit: ClassVar = {"offset": True, "groups": False}
    __metadata_request__predict: ClassVar = {"offset": True}
    __metadata_request__score: ClassVar = {"offset": True}

    if TYPE_CHECKING:  # set by a fit; at run time, the annotations would make them parameters
        _predictor: Predictor = field(init=False)
        _net: FieldNet | None = field(init=False)
        _fixed_params: dict[str, str] = field(init=False)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Extend a public estimator's docstring with the sections of its base classes."""
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("skctr.") and hasattr(cls, "_network_type"):
            bases = [base for base in cls.__mro__ if base.__module__.startswith("skctr.")]
            bases.sort(key=lambda base: base is FieldEstimator)  # the attributes come last
            cls.__doc__ = "\n".join(inspect.cleandoc(base.__doc__ or "") for base in bases)
            cls.__doc__ = re.sub(r"\n(Parameters|Attributes)\n", r"\n\g<0>", cls.__doc__)
            cls.__module__ = "skctr"  # so that a pickle refers to no private module

    @use_default_modes
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
        groups: Any = None,
        groups_val: Any = None,
    ) -> Self:
        """Fit a new model.

        Parameters
        ----------
        X : pandas, polars or Arrow table, list of dicts, array or sparse matrix
            The raw table, or an encoder's output.
        y : array-like
            For a classifier, each row's class, or a column of 0 and 1 per label. For a regressor,
            a number per row, or a column per output. Among several columns, NaN marks a label
            that was not observed.
        sample_weight : array-like, optional
            The number of samples that each row stands for or, for a regressor, its exposure.
        offset : array-like, optional
            A known term of each row's prediction on the link scale, such as ``log(exposure)``.
            With several outputs, it has a column for each. In predictions, it defaults to 0.
        X_val, y_val, sample_weight_val, offset_val : optional
            A validation set for early stopping, used instead of held-out rows of ``X``. The model
            is not trained on it.
        groups : array-like, optional
            Each row's customer or session. No internal split divides a group.
        groups_val : array-like, optional
            The groups of ``X_val``, for a group metric in ``scoring``.
        """
        from skctr._training.context import FitContext
        from skctr._training.fit import fit_model

        self._reset()
        context, table = FitContext.from_params(self), self._validate_training_table(X)
        loss = self._make_loss(count_label_columns(y))
        source = InMemorySource(
            table,
            y,
            sample_weight,
            groups,
            loss,
            offset=offset,
            validation_set=(X_val, y_val, sample_weight_val, groups_val, offset_val),
        )
        result = fit_model(context, loss, source)
        return self._set_model(result.model, result.net)

    @use_default_modes
    def _partial_fit(
        self, X: Any, y: Any, weights: Any, offset: Any, groups: Any, encoder: Any = None
    ) -> Self:
        """``encoder`` is a fitted label encoder for a first call. By default, ``y`` fits one."""
        from skctr._training.context import FitContext
        from skctr._training.update import start_incremental_fit, update_model

        context = FitContext.from_params(self)
        if not self.__sklearn_is_fitted__():
            table, loss = self._validate_training_table(X), self._make_loss(count_label_columns(y))
            source = InMemorySource(
                table, y, weights, groups, loss, offset=offset, label_encoder=encoder
            )
            result = start_incremental_fit(context, loss, source)
            return self._set_model(result.model, result.net)

        validate_unchanged_parameters(self, self._fixed_params)
        self._require_offset(offset, "partial_fit")
        state, objective = self._model.incremental_state, self._model.objective
        # The weight unit of a Tweedie loss includes the exposure, which the offset then supplies.
        if weights is None and (offset is None or not isinstance(objective.loss, TweedieLoss)):
            weights = state.weight_unit
        X = self._convert_records(X)
        n_rows = count_rows(X)
        weights = read_weights(weights, n_rows)
        if weights.any() and count_label_columns(y) > 1:  # its rows may lack all labels
            weights = objective.label_encoder.read_weighted(y, weights)[1]
        if weights.any():
            table = self._validate_table(X)
            self._predictor.lookup.validate_dtypes(table)
            source = InMemorySource(
                table,
                y,
                weights,
                groups,
                objective.loss,
                offset=offset,
                label_encoder=objective.label_encoder,
                previous_weight=state.total_weight,
            )
            model, self._net = update_model(context, source, self._model)
            self._predictor = Predictor(model, precomputes_encodings=False)
        return self

    @use_default_modes
    def fit_dataset(
        self,
        dataset: Any,
        label: str | Sequence[str],
        *,
        weight: str | None = None,
        offset: str | Sequence[str] | None = None,
        groups: str | None = None,
        validation: Any = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> Self:
        """Fit a new model on files, in memory that does not grow with their number of rows.

        Parameters
        ----------
        dataset : pyarrow.dataset.Dataset
            Every column but the label, the weight and the offset is a feature.
        label, weight : str
            The names of those columns. ``label`` can also be a list of names.
        offset : str or list of str, optional
            The name of the column of offsets, as in :meth:`fit`, or one name per output.
        groups : str, optional
            The name of a column of groups, as in :meth:`fit`. It remains a feature.
        validation : pyarrow.dataset.Dataset, optional
            A validation set with the same columns. At most about 200,000 of its rows are used.
        checkpoint_dir : path, optional
            A local or mounted directory. The same call resumes from it after an interruption.
        distributed : bool, default=False
            Whether to divide the work among the ranks that ``torchrun`` started. All ranks must
            make the same call, and all get the same model.
        """
        from skctr._data.sources.dataset import ColumnRoles
        from skctr._training.context import FitContext
        from skctr._training.fit_dataset import fit_on_dataset

        self._reset()
        context = FitContext.from_params(self, distributed)
        roles = ColumnRoles(_list_names(label), weight, groups, _list_names(offset))
        settings = self.get_params(deep=False)
        result = fit_on_dataset(context, dataset, validation, roles, checkpoint_dir, settings)
        return self._set_model(result.model, result.net)

    def predict_members(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Return each ensemble member's prediction, on a leading axis.

        The mean over that axis is ``predict_proba(X)`` or, for a regressor, ``predict(X)``. With a
        time column, a row gets the predictions of the members that its time is routed to.
        """
        table, objective = self._validate_table(X), self._model.objective
        offsets = read_prediction_offsets(offset, objective, table.n_rows)
        predict = partial(self._predictor.predict_members, table)
        predictions = apply_offsets(objective.link, predict, offsets).numpy()
        has_one_target = not objective.label_encoder.output_names
        return predictions[..., 0] if has_one_target else predictions

    def get_embeddings(self, column: Any) -> pd.DataFrame:
        """Return the embeddings of a column's ids, indexed by id, the most frequent first."""
        return attributes.collect_embeddings(self._model, self._predictor.lookup, column)

    def set_params(self, **params: Any) -> Self:
        """Set parameters, including a callback's as ``callbacks__<name>__<parameter>``."""
        nested = {key: params.pop(key) for key in list(params) if key.startswith("callbacks__")}
        super().set_params(**params)
        for key, value in nested.items():
            from skctr._training.callbacks import set_callback_parameter

            self.callbacks = set_callback_parameter(self.callbacks, key, value)
        return self

    # These are computed on access, so that neither loading nor an update pays for them.

    @property
    def fields_(self) -> pd.DataFrame:
        return attributes.describe_fields(self._model)

    @property
    def combinations_(self) -> list[tuple[Any, ...]]:
        return attributes.describe_crosses(self._model)

    @property
    def feature_importances_(self) -> np.ndarray:
        return compute_importances(self._model)

    @property
    def n_estimators_(self) -> int:
        return sum(len(member.module.networks) for member in self._model.members)

    @property
    def history_(self) -> pd.DataFrame:
        return attributes.describe_history(self._model)

    @property
    @use_default_modes
    def net_(self) -> FieldNet:
        model = self._model
        if self._net is None:
            from skctr._training.net import make_idle_net

            self._net = make_idle_net(self, model.objective, model.members[0])
        self._predictor.use_first_module()
        return self._net

    @property
    def _model(self) -> Model:
        """Raises scikit-learn's NotFittedError before a fit."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._predictor.model

    def _predict_logits(self, X: Any) -> torch.Tensor:
        table = self._validate_table(X)
        return self._predictor.predict_logits(table)

    def _predict_outputs(self, X: Any, offset: Any = None) -> np.ndarray:
        logits, objective = self._predict_logits(X), self._model.objective
        offsets = read_prediction_offsets(offset, objective, len(logits))
        return apply_offsets(
            objective.link, lambda shift: objective.predict(logits + shift), offsets
        ).numpy()

    def _require_offset(self, offset: Any, method: str) -> None:
        """Labels include the effect of their offsets, so a missing offset cannot default to 0."""
        if offset is None and self._model.incremental_state.has_offsets:
            raise ValueError(
                f"The model was fitted with an offset, so {method} needs one. Pass offset=0 for "
                "rows without any. In a search, enable scikit-learn's metadata routing."
            )

    def _validate_training_table(self, X: Any) -> Table:
        table = Table(X)
        table.validate_unique_names()
        empty_table = make_empty_table(table.column_names, table.n_columns)
        validate_data(BaseEstimator(), empty_table, skip_check_array=True)
        return table

    def _convert_records(self, X: Any) -> Any:
        return convert_records(self._wrap_record(X), self._model.schema.column_names)

    def _wrap_record(self, X: Any) -> Any:
        """If every column holds lists, the lists of a dict are cells instead of columns."""
        has_only_lists = all(field.dtype_family == "list" for field in self._model.schema.fields)
        return [X] if has_only_lists and isinstance(X, Mapping) else X

    def _validate_table(self, X: Any) -> Table:
        """Check that ``X`` has the columns of the first fit."""
        schema = self._model.schema
        if is_records(X):  # building a frame would add a tenth to the latency
            cells = read_records(self._wrap_record(X), schema.column_names)
            return Table(cells, column_names=schema.column_names)
        table = Table(X)
        if table.column_names != schema.column_names or table.n_columns != schema.n_columns:
            # scikit-learn ignores names that are not strings.
            if (
                table.column_names
                and schema.column_names
                and not hasattr(self, "feature_names_in_")
            ):
                raise ValueError(
                    "The feature names should match those that were passed during fit, in the "
                    f"same order: {schema.column_names[:50]}, not {table.column_names[:50]}."
                )
            empty_table = make_empty_table(table.column_names, table.n_columns)
            validate_data(self, empty_table, reset=False, skip_check_array=True)
        return table

    def _set_model(self, model: Model, net: FieldNet | None) -> Self:
        """Set all fitted attributes at once, so that a failed fit sets none."""
        self._reset()
        empty_table = make_empty_table(model.schema.column_names, model.schema.n_columns)
        validate_data(self, empty_table, skip_check_array=True)
        self._predictor, self._net = Predictor(model), net
        self._fixed_params = format_fixed_parameters(self)
        return self

    def _reset(self) -> None:
        for name in _FITTED_ATTRIBUTES:
            self.__dict__.pop(name, None)

    def __sklearn_is_fitted__(self) -> bool:
        return "_predictor" in self.__dict__

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Return the parameters as they were set, and the fitted model as plain data."""
        state = {
            name: value for name, value in vars(self).items() if name not in _FITTED_ATTRIBUTES
        }
        if self.__sklearn_is_fitted__():
            state["fitted"] = dump_model(self._model)
            state["fitted"]["changed_params"] = find_changed_parameters(self, self._fixed_params)
        return state

    @use_default_modes
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__()  # type: ignore[misc]  # a parameter newer than the file gets its default
        self.__dict__.update({name: value for name, value in state.items() if name != "fitted"})
        if "fitted" in state:
            model = load_model(state["fitted"], self)
            migrate_parameters(state["fitted"], self)
            try:
                device = resolve_device(self.device)
            except ValueError:
                message = f"device={self.device!r} is not available; using the CPU."
                warnings.warn(message, stacklevel=3)
                device = torch.device("cpu")
            for member in model.members:
                member.module.to(device)
            self._set_model(model, net=None)
            self._fixed_params |= state["fitted"].get("changed_params", {})
