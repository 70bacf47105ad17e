"""The mutable state of one member's training."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from skctr._inference.time_intercept import TimeIntercept
from skctr._training.early_stopping import EarlyStopper
from skctr._training.optimizer import RowWiseOptimizer
from skctr._training.time_intercept import InterceptTracker
from skctr._training.weight_average import WeightAverage
from skctr.nn import FieldModel
from skctr.nn.noise import RandomPool


@dataclass
class TrainingState:
    """Everything that training changes, and therefore everything that a checkpoint holds."""

    module: FieldModel
    optimizer: RowWiseOptimizer
    average: WeightAverage
    stopper: EarlyStopper | None = None
    intercept_tracker: InterceptTracker | None = None
    best_intercept: TimeIntercept | None = None  # as validated with the best weights
    is_update: bool = False  # its batches may be too few to estimate statistics from
    has_timed_out: bool = False  # never in a checkpoint, which continues with more time
    epoch: int = 0  # the number of finished epochs
    step: int = 0  # the number of finished steps in the current epoch
    history: list[dict[str, float]] = field(default_factory=list)  # one per validation step
    epoch_records: list[dict[str, Any]] = field(default_factory=list)  # skorch's, without batches
    scheduler_states: dict[str, Any] = field(default_factory=dict)  # by callback name

    @property
    def should_stop(self) -> bool:
        return self.has_timed_out or (self.stopper is not None and self.stopper.should_stop)

    def list_random_pools(self) -> list[RandomPool]:
        owners = self.optimizer, *self.module.modules()
        return [x for owner in owners for x in vars(owner).values() if isinstance(x, RandomPool)]


type StepHook = Callable[[TrainingState], None]
"""Called after each training step and each epoch."""
