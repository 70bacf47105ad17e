"""``fit_dataset``: the fit of a new model on an Arrow dataset, with checkpoints."""

import os
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from skctr._data.sources.csv_reader import make_reader
from skctr._data.sources.dataset import ColumnRoles, DatasetSource
from skctr._persistence.checkpoint import Checkpoint, validate_checkpoint_directory
from skctr._training.context import FitContext
from skctr._training.fit import FitResult, fit_model


def fit_on_dataset(
    context: FitContext,
    dataset: Any,
    validation: Any,
    roles: ColumnRoles,
    checkpoint_dir: str | os.PathLike[str] | None,
    settings: dict[str, Any],
) -> FitResult:
    """A checkpoint is resumed only if the files, ``roles`` and ``settings`` are unchanged."""
    if checkpoint_dir is not None:
        validate_checkpoint_directory(checkpoint_dir)
    group, reader, checkpoint = context.group, make_reader(dataset), None
    validation_reader = (
        None if validation is None else make_reader(validation, "validation dataset")
    )
    needs_fingerprint = checkpoint_dir or group.size > 1
    fingerprints = group.gather(reader.compute_fingerprint() if needs_fingerprint else 0)
    if checkpoint_dir:
        settings = settings | roles._asdict() | {"dataset": fingerprints}
        settings["estimator"] = type(context.params)
        if isinstance(settings["random_state"], np.random.RandomState):
            settings["random_state"] = None  # every call advances it, so the saved seed is used
        settings["validation"] = validation_reader and validation_reader.compute_fingerprint()
        checkpoint = Checkpoint(checkpoint_dir, settings, context.seed, group, context.device)
        context = replace(context, seed=checkpoint.seed)
    loss, is_shared = context.params._make_loss(len(roles.labels)), len(set(fingerprints)) == 1
    source = DatasetSource(
        reader, validation_reader, roles, loss, group, is_shared, context.validates_by_group
    )
    with closing(source):
        return fit_model(context, loss, source, checkpoint)
