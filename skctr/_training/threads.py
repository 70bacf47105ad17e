"""The division of torch's threads among ensemble members, and within one member's training."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from statistics import median

import torch

from skctr._openmp import set_local_thread_count
from skctr._training.state import StepHook, TrainingState

_MIN_FLOPS_FOR_THREADS = 10**8  # per forward pass
_CYCLE_STEPS, _TRIAL_STEPS = 256, 5
_MIN_SPEEDUP = 1.2


def map_in_threads[T, U](function: Callable[[T, list[StepHook]], U], items: Sequence[T]) -> list[U]:
    """Call ``function(item, hooks)`` concurrently, with an equal part of torch's threads for each.

    After an error in another call or a Ctrl-C, the hooks raise CancelledError.
    """
    n_threads, is_cancelled = torch.get_num_threads(), threading.Event()
    n_workers = min(n_threads, len(items))
    if n_workers <= 1:
        return [function(item, []) for item in items]

    def raise_if_cancelled(state: TrainingState) -> None:
        if is_cancelled.is_set():
            raise CancelledError

    def run_worker(item: T) -> U:
        set_local_thread_count(n_threads // n_workers)
        return function(item, [raise_if_cancelled])

    pool = ThreadPoolExecutor(n_workers)
    try:
        futures = [pool.submit(run_worker, item) for item in items]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return [future.result() for future in futures]
    finally:
        is_cancelled.set()
        pool.shutdown(cancel_futures=True)


class ThreadTuner:
    """Halves the thread count while that is clearly faster, as it is when another process is busy.

    The trials are at fixed steps, so that two fits on an idle machine round identically.
    """

    def __init__(self, n_threads: int) -> None:
        self.full_count, self.half_count, self.selected_count = n_threads, n_threads // 2, n_threads
        self.step_seconds = defaultdict[int, deque[float]](partial(deque, maxlen=_TRIAL_STEPS))
        self.step_start = time.perf_counter()

    def __call__(self, state: TrainingState) -> None:
        n_threads, cycle_step = torch.get_num_threads(), state.optimizer.n_steps % _CYCLE_STEPS
        self.step_seconds[n_threads].append(time.perf_counter() - self.step_start)
        full, half = self.step_seconds[self.full_count], self.step_seconds[self.half_count]
        if cycle_step == 2 * _TRIAL_STEPS and full and half:
            is_contended = median(full) > _MIN_SPEEDUP * median(half)
            self.selected_count = self.half_count if is_contended else self.full_count
        next_count = self.selected_count
        if _TRIAL_STEPS <= cycle_step < 2 * _TRIAL_STEPS:  # try the other count
            next_count = self.full_count + self.half_count - self.selected_count
        if next_count != n_threads:
            set_local_thread_count(next_count)
        self.step_start = time.perf_counter()


@contextmanager
def tune_threads(device: torch.device, n_flops: int) -> Iterator[list[StepHook]]:
    """Use one thread for a small step or a GPU, and otherwise yield a ``ThreadTuner``."""
    n_threads = torch.get_num_threads()
    if n_threads == 1:
        yield []
        return
    try:
        if device.type == "cpu" and n_flops >= _MIN_FLOPS_FOR_THREADS:
            yield [ThreadTuner(n_threads)]
        else:
            set_local_thread_count(1)
            yield []
    finally:
        set_local_thread_count(n_threads)
