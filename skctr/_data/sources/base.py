"""The interface of row sources, and a re-iterable sequence of their chunks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from skctr._data.factorization import LabeledData
from skctr._objectives.label_encoder import LabelEncoder


class RowSource(Protocol):
    label_encoder: LabelEncoder  # fitted
    n_rows: int  # of all ranks
    n_chunks: int
    has_offsets: bool
    max_validation_fraction: float
    validation_set: LabeledData | None  # this rank's part of the user's validation rows
    validation_set_name: str  # for error messages

    def read_chunks(self) -> Iterator[LabeledData]:
        """Yield this rank's rows. Every call yields the same chunks."""

    def cache_chunks[T](self, values: Iterator[T]) -> Chunks[T]:
        """Make an iterator of one value per chunk re-iterable, within the source's memory bound."""


@contextmanager
def name_validation_set_in_errors(source: RowSource) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In {source.validation_set_name}: {error}") from None


class Chunks[T]:
    """One value per chunk of a source, recomputed by each iteration so that memory is bounded.

    The value of a source with a single chunk is computed once. The function and whatever it refers
    to are then released.
    """

    def __init__(self, n_chunks: int, generate: Callable[[], Iterable[T]]) -> None:
        self.n_chunks = n_chunks
        self._generate = list(generate()).copy if n_chunks == 1 else generate

    def __iter__(self) -> Iterator[T]:
        return iter(self._generate())

    def map[U](self, function: Callable[[T, int], U]) -> Chunks[U]:
        """Apply ``function(value, chunk_index)`` to each chunk."""
        return Chunks(self.n_chunks, lambda: map(function, self, range(self.n_chunks), strict=True))
