"""A thread pool for independent NumPy and Arrow calls, which release the GIL."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from operator import length_hint

import pyarrow as pa
from threadpoolctl import ThreadpoolController

_MIN_ITEM_SIZE = 2**14  # on smaller arrays, the threads would mostly wait for the GIL
_MAX_THREADS = 8  # each holds the temporary arrays of one item
_THREAD_NAME = "skctr-parallel"


def map_in_parallel[T, U](
    function: Callable[[T], U], items: Iterable[T], item_size: int
) -> Iterator[U]:
    """Yield ``function(item)`` in order, computing a few items ahead on other threads.

    ``item_size`` is the typical length of the arrays in one call. The threads end with the
    iteration, so a forked process inherits none.
    """
    n_threads = get_thread_count() if item_size >= _MIN_ITEM_SIZE else 1
    n_threads = min(n_threads, length_hint(items, _MAX_THREADS), _MAX_THREADS)
    if n_threads <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(n_threads, _THREAD_NAME) as pool:
        yield from pool.map(function, items, buffersize=2 * n_threads)


class _BlasLimit:
    """The limit is global, so the first of overlapping fits sets it and the last restores it."""

    def __init__(self) -> None:
        self._lock, self._n_users, self._stack = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Run NumPy's BLAS on one thread. Its idle threads would spin on the pool's cores."""
        with self._lock:
            if not self._n_users:
                self._stack.enter_context(_find_blas_libraries().limit(limits=1))
            self._n_users += 1
        try:
            yield
        finally:
            with self._lock:
                self._n_users -= 1
                if not self._n_users:
                    self._stack.close()


limit_blas_threads = _BlasLimit()


@cache
def _find_blas_libraries() -> ThreadpoolController:
    """A BLAS that uses OpenMP is omitted, since its thread count is also torch's."""
    return ThreadpoolController().select(threading_layer="pthreads")


def get_thread_count() -> int:
    """Return torch's count for the calling thread or, in a process without torch, Arrow's."""
    if threading.current_thread().name.startswith(_THREAD_NAME):
        return 1
    torch = sys.modules.get("torch")
    return int(torch.get_num_threads() if torch else pa.cpu_count())
