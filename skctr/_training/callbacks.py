"""Validation of the user's skorch callbacks, and their adaptation to a member or an update."""

import copy
from numbers import Real
from typing import Any

from skorch.callbacks import (
    BatchScoring,
    Callback,
    Checkpoint,
    EarlyStopping,
    EpochScoring,
    Freezer,
    InputShapeSetter,
    LoadInitState,
    LRScheduler,
    ParamMapper,
    TrainEndCheckpoint,
    Unfreezer,
    WarmRestartLR,
)

type NamedCallbacks = list[tuple[str, Any]]


def copy_callbacks(callbacks: Any) -> NamedCallbacks:
    """Return named instances. They are copies, since skorch mutates its callbacks."""
    named: NamedCallbacks = []
    for entry in copy.deepcopy(callbacks or []):
        name, callback = entry if isinstance(entry, tuple | list) else (None, entry)
        callback_type = callback if isinstance(callback, type) else type(callback)
        if not issubclass(callback_type, Callback):
            raise TypeError(f"callbacks holds {callback!r}, which is not a skorch Callback.")
        name = name or callback_type.__name__
        name += f"_{len(named)}" if name in dict(named) else ""
        named.append((name, callback() if callback is callback_type else callback))
    return named


def set_callback_parameter(callbacks: Any, key: str, value: Any) -> NamedCallbacks:
    """Apply ``callbacks__<name>__<parameter>``. skorch itself would accept a misspelled one."""
    named = dict(copy_callbacks(callbacks))
    name, _, parameter = key.removeprefix("callbacks__").partition("__")
    if name not in named or parameter not in named[name].get_params():
        valid = {name: list(callback.get_params()) for name, callback in named.items()}
        raise ValueError(f"Invalid parameter {key!r}. The callbacks and their parameters: {valid}.")
    named[name].set_params(**{parameter: value})
    return list(named.items())


def validate_callbacks(callbacks: NamedCallbacks) -> None:
    for _, callback in callbacks:
        if isinstance(callback, InputShapeSetter):
            raise ValueError(
                "callbacks holds an InputShapeSetter, but the network already takes its shape "
                "from X. Remove it."
            )
        if (
            isinstance(callback, LRScheduler)
            and callback.policy in ("WarmRestartLR", WarmRestartLR)
            and "max_lr" not in callback.kwargs
        ):
            raise ValueError(
                "callbacks holds an LRScheduler with WarmRestartLR, whose default max_lr would "
                "replace both learning_rate and embedding_learning_rate with 0.05. Pass the "
                "initial learning rate, such as LRScheduler(max_lr=0.002)."
            )


def find_validation_monitors(callbacks: NamedCallbacks) -> list[str]:
    """Return the names of the callbacks that monitor a validation score."""
    scores = {"valid_loss"}
    for _, callback in callbacks:
        if isinstance(callback, EpochScoring | BatchScoring) and not callback.on_train:
            scores.add(copy.copy(callback).initialize().name_)
    scores |= {f"{name}_best" for name in scores}
    monitors = {name: getattr(callback, "monitor", None) for name, callback in callbacks}
    return [name for name, score in monitors.items() if isinstance(score, str) and score in scores]


def has_early_stopping(callbacks: NamedCallbacks) -> bool:
    return any(isinstance(callback, EarlyStopping) for _, callback in callbacks)


def has_hook(callbacks: NamedCallbacks, name: str) -> bool:
    """Return whether a callback implements the method ``name`` for training batches."""
    return any(
        getattr(type(callback), name) is not getattr(Callback, name)
        for _, callback in callbacks
        if type(callback) is not LRScheduler or callback.step_every == "batch"
    )


def copy_for_member(
    callbacks: NamedCallbacks, member_index: int, lr_ratio: float
) -> NamedCallbacks:
    """``lr_ratio`` is ``embedding_learning_rate / learning_rate``."""
    callbacks = copy_callbacks(callbacks)
    checkpoints = {}
    for _, callback in callbacks:
        checkpoint = callback.checkpoint if isinstance(callback, LoadInitState) else callback
        if isinstance(checkpoint, Checkpoint | TrainEndCheckpoint):
            checkpoints[id(checkpoint)] = checkpoint
        if isinstance(callback, LRScheduler):  # a scalar learning rate is for the dense weights
            for name in ("base_lr", "min_lr", "max_lr"):
                if isinstance(lr := callback.kwargs.get(name), Real):
                    setattr(callback, name, [lr, lr * lr_ratio])
    for checkpoint in checkpoints.values():
        checkpoint.fn_prefix += f"member{member_index}_" if member_index else ""
        checkpoint.initialize()  # LoadInitState needs an initialized TrainEndCheckpoint
    return callbacks


def select_for_update(callbacks: NamedCallbacks, n_finished_epochs: int) -> NamedCallbacks:
    """Return the callbacks of a ``partial_fit``, which is one more epoch without validation rows.

    Those that control a whole fit are skipped. The freezers of finished epochs run again, in their
    order, since a saved model does not record which weights were frozen.
    """
    skipped_types: tuple[type, ...] = (EarlyStopping,)
    if n_finished_epochs:
        skipped_types += LRScheduler, LoadInitState
    monitors, repeated, selected = find_validation_monitors(callbacks), [], []
    for name, callback in copy_callbacks(callbacks):
        if name in monitors or isinstance(callback, skipped_types):
            continue
        if isinstance(callback, ParamMapper) and isinstance(callback.at, int) and n_finished_epochs:
            callback.at -= n_finished_epochs
            if callback.at < 1:
                if isinstance(callback, Freezer | Unfreezer):
                    repeated.append((name, callback))
                continue
        selected.append((name, callback))
    repeated.sort(key=lambda entry: entry[1].at)
    for _, callback in repeated:
        callback.at = 1
    return repeated + selected
