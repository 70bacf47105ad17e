"""Two ways to run a training step of static shapes faster: ``torch.compile`` and CUDA graphs."""

import copy
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor

from skctr._training.batches import Batch

type StepOutputs = dict[str, Tensor]
type _Step = Callable[[Batch], StepOutputs]
type _Capture = tuple[torch.cuda.CUDAGraph, list[Tensor], StepOutputs]

_WARMUP_CALLS = 2  # before a capture, for compilation and the lazy initialization of libraries


def compile_function[F: Callable[..., Any]](function: F) -> F:
    """Return ``function`` compiled for static shapes, with a cache of its own.

    torch keeps eight compilations per code object and then stops compiling, so that without a copy
    of the code, only the first fits of a parameter search would be compiled.
    """
    private_copy: Any = FunctionType(function.__code__.replace(), function.__globals__)
    return cast(F, torch.compile(private_copy, dynamic=False))


class CudaGraphRunner:
    """Captures the kernels of ``step(batch)`` once, and then launches all of them in one call.

    A replay repeats the host values and the memory addresses of the capture. A change of ``key`` or
    of the batch's shapes discards the graph, and another is captured once they are constant again.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._key: object = None
        self._n_warmup_calls = 0
        self._captured: _Capture | None = None

    def run(self, step: _Step, batch: Batch, key: object) -> StepOutputs:
        tensors = list(_iterate_tensors(batch))
        key = key, [tensor.shape for tensor in tensors]
        if key != self._key:
            self._key, self._n_warmup_calls, self._captured = key, 0, None
        with torch.cuda.device(self._stream.device):
            if self._n_warmup_calls < _WARMUP_CALLS:
                self._n_warmup_calls += 1
                return self._warm_up(step, batch)
            self._captured = self._captured or self._capture(step, copy.deepcopy(batch))
            graph, inputs, outputs = self._captured
            for destination, source in zip(inputs, tensors, strict=True):
                destination.copy_(source)
            graph.replay()
        return {name: output.clone() for name, output in outputs.items()}

    def _warm_up(self, step: _Step, batch: Batch) -> StepOutputs:
        """Run the step on the stream of the capture, for which cuBLAS allocates a workspace."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = step(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def _capture(self, step: _Step, batch: Batch) -> _Capture:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            outputs = step(batch)
        return graph, list(_iterate_tensors(batch)), outputs


def _iterate_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | Batch):
        for item in value if isinstance(value, tuple) else vars(value).values():
            yield from _iterate_tensors(item)
