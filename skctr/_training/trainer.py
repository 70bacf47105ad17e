"""skorch's training loop, with weighted batches, row-wise steps and validation within epochs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from skorch import NeuralNet
from skorch.callbacks import EarlyStopping, EpochTimer, LRScheduler
from skorch.history import History
from torch import Tensor, nn

from skctr._training.batches import Batch, BatchLoader, BatchSchedule, EncodedDataset
from skctr._training.callbacks import has_hook
from skctr._training.deadline import Deadline
from skctr._training.optimizer import RowWiseOptimizer
from skctr._training.state import StepHook, TrainingState
from skctr._training.step import TrainingStep
from skctr._training.validation import Validator, schedule_validation_steps
from skctr._training.weight_average import get_float_tensors
from skctr.nn import FieldModel


@dataclass(frozen=True)
class TrainingContext:
    state: TrainingState
    dataset: EncodedDataset
    schedule: BatchSchedule
    validator: Validator
    hooks: list[StepHook]
    deadline: Deadline
    callback_validation: BatchLoader | None  # the validation rows that callbacks receive
    compile: bool


class _DeferredLoss(NamedTuple):
    """skorch records ``loss.item()`` after each step, which would wait for the device."""

    loss: Tensor

    def item(self) -> Tensor:
        return self.loss


class Trainer(NeuralNet):
    """During an epoch's steps, ``module_`` holds the training weights.

    At all other times it holds their average, so that a callback scores the weights that it saves
    and restores.
    """

    module_: FieldModel
    optimizer_: RowWiseOptimizer
    context_: TrainingContext | None = None  # only during training
    step_: TrainingStep | None = None  # likewise
    defers_losses_: bool  # until the end of the epoch, since no callback reads them earlier

    def run_training(self, context: TrainingContext) -> None:
        """Train, and leave the best averaged weights in the module."""
        state, self.context_ = context.state, context
        self._begin_training(context)
        try:
            while state.epoch < self.max_epochs and not state.should_stop:
                self.fit_loop(context.dataset, epochs=1)
                self._finish_epoch(context)
        except KeyboardInterrupt:
            # skorch's EarlyStopping stops this way. Any other KeyboardInterrupt is a real Ctrl-C.
            stoppers = self._find_callbacks(EarlyStopping).values()
            if not any(stopper.misses_ == stopper.patience for stopper in stoppers):
                raise
        if not any(getattr(callback, "load_best", False) for _, callback in self.callbacks_):
            self._restore_best_weights(context)
        self.notify("on_train_end", X=context.dataset, y=None)
        self.module_.eval().requires_grad_().zero_grad()
        self.context_ = self.step_ = None

    # The overridden steps of skorch's loop.

    def get_default_callbacks(self) -> list[Any]:
        return [("epoch_timer", EpochTimer())]

    def initialize_optimizer(self, triggered_directly: None = None) -> Self:
        self.optimizer_ = self.optimizer
        self.embedding_lr_ratio_ = self.optimizer_.param_groups[1]["lr"] / self.lr
        return self

    def get_split_datasets(self, X: Any, y: Any = None, **params: Any) -> tuple[Any, Any]:
        """The validator scores the validation rows, so skorch needs them only for callbacks."""
        loader = self._context.callback_validation
        return X, EncodedDataset([loader], len(loader)) if loader else None

    def get_iterator(self, dataset: Any, training: bool = False) -> Iterator[Batch]:
        dataset = self._require_encoded(dataset)
        size = self.batch_size if training else len(dataset)
        return (batch for loader in dataset.loaders for batch in loader.iterate_in_order(size))

    def run_single_epoch(self, iterator: Any, training: bool, **params: Any) -> None:
        batches = self._iterate_training_batches(self._context) if training else iterator
        super().run_single_epoch(batches, training, **params)

    def train_step(self, batch: Batch, **params: Any) -> dict[str, Any]:
        step = self._step
        is_graphed = step.uses_cuda_graph
        outputs = step.run_in_cuda_graph(batch) if is_graphed else super().train_step(batch)
        self._context.validator.record_batch(batch, outputs["y_pred"])
        if self.defers_losses_:
            return {"loss": _DeferredLoss(outputs["loss"])}
        return outputs | {"y_pred": outputs["y_pred"][: len(batch)]}

    def train_step_single(self, batch: Batch, **params: Any) -> dict[str, Tensor]:
        return self._step.compute_gradients(batch)

    def validation_step(self, batch: Batch, **params: Any) -> dict[str, Tensor]:
        """Return the validator's latest loss, and the logits of the single validation batch."""
        validator, loader = self._context.validator, self._context.callback_validation
        assert loader is not None
        loss = torch.tensor(self._context.state.history[-1]["val_loss"], dtype=torch.float64)
        logits = validator.logits if loader is validator.loader else self._predict_logits(loader)
        return {"loss": loss, "y_pred": logits.float()}

    def get_all_learnable_params(self) -> Iterator[tuple[str, Tensor]]:
        """Within a step, the gathered embeddings stand for the table, as they hold its gradient."""
        gathered, table = self.optimizer_.gathered, self.optimizer_.table
        for name, weight in super().get_all_learnable_params():
            yield name, gathered[1] if gathered and weight is table else weight

    def _predict_logits(self, loader: BatchLoader) -> Tensor:
        tracker = self.context_.state.intercept_tracker if self.context_ else None
        return loader.predict_logits(self.module_, tracker.intercept if tracker else None)

    def _begin_training(self, context: TrainingContext) -> None:
        """``on_train_begin`` resets the schedulers, so a checkpoint is restored after it."""
        state, saved_groups = context.state, [dict(group) for group in self.optimizer_.param_groups]
        callbacks, is_distributed = self.callbacks or [], context.schedule.group.size > 1
        allows_cuda_graph = not (is_distributed or has_hook(callbacks, "on_grad_computed"))
        self.step_ = TrainingStep(state, self.criterion_, context.compile, allows_cuda_graph)
        self.defers_losses_ = self.step_.is_static and not has_hook(callbacks, "on_batch_end")
        self.notify("on_train_begin", X=context.dataset, y=None)
        if state.epoch or state.step:
            self.history = History([{**record, "batches": []} for record in state.epoch_records])
            for group, saved_group in zip(self.optimizer_.param_groups, saved_groups, strict=True):
                group.update(saved_group)
            for name, callback in self._find_callbacks(LRScheduler).items():
                callback.lr_scheduler_.load_state_dict(state.scheduler_states[name])

    def _iterate_training_batches(self, context: TrainingContext) -> Iterator[Batch]:
        """Yield the rest of the epoch. Each ``yield`` returns after skorch has taken its step."""
        state, schedule = context.state, context.schedule
        validation_steps, history_start = schedule_validation_steps(schedule), len(state.history)
        self._enter_training_mode(state)
        batches = schedule.iterate_epoch(context.dataset, state.epoch, pad=self._step.is_static)
        for batch in itertools.islice(batches, state.step, None):
            yield batch
            state.step += 1
            state.average.update(self.optimizer_.n_steps)
            state.has_timed_out = context.deadline.has_expired(state.step)
            if state.step in validation_steps or state.has_timed_out:
                self._validate(context, state.epoch + state.step / schedule.steps_per_epoch)
                if state.should_stop:
                    break
                self._enter_training_mode(state)
            self._call_hooks(context)
        else:
            self._validate(context, state.epoch + 1.0)
        if self.defers_losses_:
            self._read_deferred_losses()
        if self.callbacks:
            state.average.clone_for_callbacks()
        train_losses = [scores["loss"] for scores in state.history[history_start:]]
        self._record_score("train_loss", float(np.mean(train_losses)))
        if context.validator.loader is not None:
            self._record_score("valid_loss", state.history[-1]["val_loss"])

    def _read_deferred_losses(self) -> None:
        if records := self.history[-1]["batches"]:
            losses = torch.stack([record["train_loss"] for record in records]).tolist()
            for record, loss in zip(records, losses, strict=True):
                record["train_loss"] = loss

    def _enter_training_mode(self, state: TrainingState) -> None:
        state.average.restore()
        for module in self.module_.modules():
            module.training = not (state.is_update and isinstance(module, nn.BatchNorm1d))

    def _validate(self, context: TrainingContext, epoch: float) -> None:
        state, validator = context.state, context.validator
        state.average.update(self.optimizer_.n_steps, force=True)
        train_rows = validator.pop_training_rows(epoch)
        tracker = state.intercept_tracker
        if tracker and train_rows and not state.is_update:
            tracker.track(train_rows)
        state.average.swap_in()
        scores = validator.score(
            self.module_.eval(), tracker.intercept if tracker else None, train_rows, epoch
        )
        state.history.append(scores)
        noise_level, is_best = validator.estimate_noise_level(scores["val_loss"]), True
        if state.stopper:
            scale = validator.objective.reporting_scale
            loss, constant_loss = scores["val_loss"] / scale, validator.constant_loss / scale
            score = scores.get("val_score", 0.0)
            weights = state.average.averages
            is_best = state.stopper.record(loss, weights, constant_loss, score, noise_level)
        if is_best and validator.loader is not None:
            self.optimizer_.noise_level.fill_(noise_level)
            self.optimizer_.relative_loss.fill_(validator.compute_relative_loss(scores["val_loss"]))
        if tracker and is_best:
            state.best_intercept = tracker.intercept

    def _restore_best_weights(self, context: TrainingContext) -> None:
        state = context.state
        if state.stopper and state.stopper.best_weights:
            weights = get_float_tensors(self.module_)
            for weight, best_weight in zip(weights, state.stopper.best_weights, strict=True):
                weight.data = best_weight

    def _finish_epoch(self, context: TrainingContext) -> None:
        state = context.state
        state.epoch, state.step = state.epoch + 1, 0
        state.epoch_records.append({k: v for k, v in self.history[-1].items() if k != "batches"})
        if not state.has_timed_out:
            self._call_hooks(context)

    def _call_hooks(self, context: TrainingContext) -> None:
        if context.hooks:
            context.state.scheduler_states = {
                name: callback.lr_scheduler_.state_dict()
                for name, callback in self._find_callbacks(LRScheduler).items()
            }
        for hook in context.hooks:
            hook(context.state)

    def _record_score(self, name: str, value: float) -> None:
        previous_values = [record[name] for record in self.history[:-1] if name in record]
        self.history.record(name, value)
        self.history.record(f"{name}_best", value < min(previous_values, default=math.inf))

    def _find_callbacks(self, callback_type: type) -> dict[str, Any]:
        return {name: c for name, c in self.callbacks_ if isinstance(c, callback_type)}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "context_": None, "step_": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle is trusted already, and torch's ``weights_only`` loader cannot read skorch's."""
        super().__setstate__({**state, "torch_load_kwargs": {"weights_only": False}})
        self.torch_load_kwargs = state["torch_load_kwargs"]

    @property
    def _context(self) -> TrainingContext:
        return self.context_ or self._raise_unsupported("has finished training", "partial_fit")

    @property
    def _step(self) -> TrainingStep:
        return self.step_ or self._raise_unsupported("has finished training", "partial_fit")

    def _require_encoded(self, X: Any) -> EncodedDataset:
        if not isinstance(X, EncodedDataset):
            self._raise_unsupported("reads only encoded rows", "predict_proba, predict or score")
        return X

    def _raise_unsupported(self, reason: str, method: str) -> NoReturn:
        raise TypeError(f"net_ {reason}. Call the estimator's own {method} instead.")
