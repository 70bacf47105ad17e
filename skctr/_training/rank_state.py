"""The part of a training state that differs between ranks, which a checkpoint holds for each."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from skctr._training.state import TrainingState


class RankState(NamedTuple):
    """Its tensors are on the CPU, so that a rank with another GPU can receive them."""

    buffers: list[Tensor]  # the running statistics of batch normalization
    pools: list[dict[str, Any]]  # the attributes of each RandomPool, which depend on batch sizes

    @classmethod
    def from_state(cls, state: TrainingState) -> Self:
        pools = [
            {name: x.cpu() if torch.is_tensor(x) else x for name, x in vars(pool).items()}
            for pool in state.list_random_pools()
        ]
        return cls([buffer.cpu() for buffer in state.average.list_buffer_copies()], pools)

    def restore(self, state: TrainingState) -> None:
        for buffer, values in zip(state.average.list_buffer_copies(), self.buffers, strict=True):
            buffer.copy_(values)
        for pool, attributes in zip(state.list_random_pools(), self.pools, strict=True):
            vars(pool).update(attributes)
