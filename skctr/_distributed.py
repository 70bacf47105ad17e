"""The collectives of a data-parallel fit. Each is a no-op in a single process."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from skctr._keepalive import enable_keepalive

_HOST_TIMEOUT_SECONDS = 60


class _GradientMessage(NamedTuple):
    """One rank's gradients. They share a buffer, as latency dominates the cost of a collective."""

    n_ids: Tensor
    ids: Tensor
    dense_gradients: Tensor
    embedding_gradients: Tensor


class ProcessGroup:
    def __init__(self, distributed: bool = False, device: torch.device | None = None) -> None:
        if distributed and not dist.is_initialized():
            if "RANK" not in os.environ:
                raise ValueError(
                    "distributed=True needs a process group. Start the script with torchrun, for "
                    "example: torchrun --nproc-per-node=2 train.py"
                )
            dist.init_process_group("nccl" if device and device.type == "cuda" else "gloo")
            atexit.register(_destroy_default_group)  # a process that exits inside it may abort
        self.size = dist.get_world_size() if distributed else 1
        self.rank = dist.get_rank() if distributed else 0
        self._id_capacity = 0  # of a gradient message

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's ``value``, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            self._run_collective(dist.all_gather_object, values, value)
        return values

    def sum(self, value: Any) -> Any:
        return np.sum(self.gather(value), axis=0)

    def broadcast(self, value: Any, source: int = 0) -> Any:
        values = [value]
        if self.size > 1:
            self._run_collective(dist.broadcast_object_list, values, source)
        return values[0]

    def run_on_first_rank[T](self, function: Callable[[], T]) -> T:
        """Call ``function`` on rank 0 only, and return its result on every rank."""
        return self.broadcast(None if self.rank else function())

    def average_in_place(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else []:
            self._run_collective(dist.all_reduce, tensor, on_cpu=tensor.is_cpu)
            tensor /= self.size

    def reduce_gradients(
        self, dense_gradients: list[Tensor], ids: Tensor, embedding_gradients: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Sum ``dense_gradients`` in place, and return all ranks' ids and embedding gradients."""
        if self.size == 1:
            return ids, embedding_gradients
        while True:
            messages = self._exchange(dense_gradients, ids, embedding_gradients)
            id_counts = torch.cat([message.n_ids for message in messages]).tolist()
            if max(id_counts) <= self._id_capacity:
                break
            self._id_capacity = max(id_counts) + max(id_counts) // 32
        total = messages[0].dense_gradients.float()
        for message in messages[1:]:
            total += message.dense_gradients
        sums = total.split([gradient.numel() for gradient in dense_gradients])
        for gradient, gradient_sum in zip(dense_gradients, sums, strict=True):
            gradient.copy_(gradient_sum.view_as(gradient))
        dim = embedding_gradients.shape[1]
        received = list(zip(messages, id_counts, strict=True))
        all_ids = torch.cat([message.ids[:n] for message, n in received])
        gradients = torch.cat([message.embedding_gradients[: n * dim] for message, n in received])
        return all_ids.to(ids.dtype), gradients.view(-1, dim)

    def _exchange(
        self, dense_gradients: list[Tensor], ids: Tensor, embedding_gradients: Tensor
    ) -> list[_GradientMessage]:
        """Return every rank's message, truncated to the current capacity."""
        capacity, dtype = self._id_capacity, embedding_gradients.dtype
        flattened = [gradient.flatten() for gradient in dense_gradients]
        content = _GradientMessage(
            ids.new_full((1,), len(ids)),
            ids[:capacity],
            torch.cat(flattened or [embedding_gradients[:0, 0]]),
            embedding_gradients[:capacity].flatten(),
        )
        dtypes = [torch.int32, torch.int32, dtype, dtype]
        lengths = 1, capacity, len(content.dense_gradients), capacity * embedding_gradients.shape[1]
        n_bytes = [n * dtype.itemsize for n, dtype in zip(lengths, dtypes, strict=True)]
        buffers = [ids.new_empty(sum(n_bytes), dtype=torch.uint8) for _ in range(self.size + 1)]
        outgoing, *incoming = (
            _GradientMessage(*map(Tensor.view, buffer.split(n_bytes), dtypes, strict=True))
            for buffer in buffers
        )
        for section, values in zip(outgoing, content, strict=True):
            section[: len(values)] = values
            section[len(values) :] = 0
        self._run_collective(dist.all_gather, buffers[1:], buffers[0], on_cpu=ids.is_cpu)
        return incoming

    def _run_collective(self, collective: Callable, *args: Any, on_cpu: bool = True) -> None:
        try:
            collective(*args, group=_get_cpu_group(dist.group.WORLD) if on_cpu else None)
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self.rank} of {self.size} cannot communicate with the other ranks. A rank "
                f"may have exited, or its host has not responded for {_HOST_TIMEOUT_SECONDS} "
                "seconds. Restart all ranks; with checkpoint_dir, the fit resumes from its last "
                f"checkpoint. Cause: {error}"
            ) from error


@lru_cache(maxsize=1)
def _get_cpu_group(world: Any) -> Any:
    """Return the group for Python objects and CPU tensors.

    A rank may wait in it for longer than NCCL's timeout, while another aggregates a larger shard.
    The wait fails at once if a rank dies, and after the host timeout if a host is unreachable.
    """
    atexit.register(_get_cpu_group.cache_clear)
    with enable_keepalive(_HOST_TIMEOUT_SECONDS):
        return dist.new_group(backend="gloo", timeout=timedelta(days=1))


def _destroy_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
