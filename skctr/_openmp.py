"""Control of the OpenMP runtime that torch computes with, for what torch has no function for."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# torch has loaded this library, and a symbol lookup in it also searches the runtimes that it links.
_LIBRARY = ctypes.CDLL("libtorch_cpu.so") if sys.platform == "linux" else None
_HAS_LOCAL_THREAD_COUNTS = hasattr(_LIBRARY, "omp_set_num_threads")
_OMP_PAUSE_SOFT = 1


def set_local_thread_count(n_threads: int) -> None:
    """Set torch's thread count for the calling thread alone.

    ``torch.set_num_threads`` also sets the count that every other thread adopts, permanently, at
    its first operation. It is used only where the runtime's own functions are not accessible.
    """
    if _LIBRARY is None or not _HAS_LOCAL_THREAD_COUNTS:
        torch.set_num_threads(n_threads)
        return
    torch.get_num_threads()  # a thread's first call resets its count, so it must come first
    _LIBRARY.omp_set_num_threads(n_threads)
    if hasattr(_LIBRARY, "MKL_Set_Num_Threads_Local"):
        _LIBRARY.MKL_Set_Num_Threads_Local(n_threads)


@contextmanager
def use_one_thread() -> Iterator[None]:
    """Compute on the calling thread alone, where that can be set without affecting the others."""
    n_threads = torch.get_num_threads()
    if n_threads == 1 or not _HAS_LOCAL_THREAD_COUNTS:
        yield
        return
    set_local_thread_count(1)
    try:
        yield
    finally:
        set_local_thread_count(n_threads)


def register_fork_handler() -> None:
    """Let a forked child compute. It would wait forever for the threads of GNU OpenMP's pool.

    The pool is released before a fork, and each process starts a new one when it needs one. A
    runtime older than OpenMP 5 cannot release it, so its children compute on one thread.
    """
    if _LIBRARY is None:
        return
    if release_pool := getattr(_LIBRARY, "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: release_pool(_OMP_PAUSE_SOFT))
    else:
        os.register_at_fork(after_in_child=lambda: set_local_thread_count(1))
