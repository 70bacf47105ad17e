"""The settings of a fit that do not depend on its rows."""

from dataclasses import dataclass
from enum import Enum
from typing import Self

import numpy as np
import torch
from sklearn.utils import check_random_state

from skctr._devices import resolve_device
from skctr._distributed import ProcessGroup
from skctr._parameters import Parameters
from skctr._rules import validate_parameters
from skctr._training.callbacks import (
    NamedCallbacks,
    copy_callbacks,
    find_validation_monitors,
    validate_callbacks,
)
from skctr._training.deadline import Deadline
from skctr._training.scoring import Scorer


class RandomStream(Enum):
    """Each stage has its own generator, so that none depends on how much another has drawn.

    The values are only seed material. Changing one changes the model that a ``random_state`` gives.
    """

    DUPLICATES = b"twins"
    SPLIT = b"split"
    DESIGN = b"design"
    INITIALIZATION = b"module"
    BATCHES = b"batches"
    TRAINING_LAGS = b"gaps in training"
    VALIDATION_LAGS = b"gaps in validation"


@dataclass(frozen=True)
class FitContext:
    params: Parameters
    callbacks: NamedCallbacks
    device: torch.device
    group: ProcessGroup
    seed: int
    max_epochs: int | str
    needs_validation: bool
    scorer: Scorer | None  # None if the loss stops training
    deadline: Deadline
    min_expected_rows: int = 0  # the network is sized for at least this many rows

    @classmethod
    def from_params(cls, params: Parameters, distributed: bool = False) -> Self:
        """Validate the parameters, and join the process group."""
        validate_parameters(params)
        callbacks = copy_callbacks(params.callbacks)
        validate_callbacks(callbacks)
        device = resolve_device(params.device, distributed)
        if distributed and device.type == "cuda":
            torch.cuda.set_device(device)
        group = ProcessGroup(distributed, device)
        # For None, check_random_state returns numpy's global generator, which must not advance.
        state = params.random_state
        generator = np.random.RandomState() if state is None else check_random_state(state)
        seed = group.broadcast(int(generator.randint(2**31)))
        needs_validation = bool(params.early_stopping or find_validation_monitors(callbacks))
        scorer = Scorer.from_parameter(params.scoring)
        deadline = Deadline.from_timeout(params.timeout, group)
        return cls(
            params,
            callbacks,
            device,
            group,
            seed,
            params.max_epochs,
            needs_validation,
            scorer,
            deadline,
        )

    @property
    def validates_by_group(self) -> bool:
        return self.needs_validation and self.scorer is not None and self.scorer.needs_groups

    def make_rng(self, stream: RandomStream, *indices: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream.value, *indices])

    def make_seed(self, stream: RandomStream, *indices: int) -> int:
        return int(self.make_rng(stream, *indices).integers(2**62))
