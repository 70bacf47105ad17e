"""From encoded, labeled rows to batches on the device."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from skorch.dataset import Dataset
from torch import Tensor

from skctr._distributed import ProcessGroup
from skctr._features.rows import EncodedRows
from skctr._inference.inputs import compute_logits, get_inference_batch_size, make_inputs, to_device
from skctr._inference.time_intercept import TimeIntercept
from skctr._objectives.label_encoder import LabelEncoder
from skctr._training.id_dropout import IdDropout
from skctr.nn import FieldModel, Inputs, Members
from skctr.nn.noise import RandomPool

_MAX_DEVICE_MEMORY_FRACTION = 1 / 3  # for the data; the rest is for the network
_CAPACITY_STANDARD_DEVIATIONS = 5


@dataclass
class Batch:
    inputs: Inputs
    y: Tensor
    weights: Tensor
    time_bins: Tensor | None
    label_encoder: LabelEncoder
    offsets: Tensor | None = None  # the user's, as a term of the logits
    n_padding_rows: int = 0  # the last rows, which have a weight of 0

    def add_offsets(self, logits: Tensor) -> Tensor:
        return logits if self.offsets is None else logits + self.offsets.to(logits.device)

    def __len__(self) -> int:
        return self.y.shape[0] - self.n_padding_rows

    def __iter__(self) -> Iterator[Any]:
        """skorch's callbacks unpack a batch as ``X, y``, which have no padding rows."""
        inputs = _truncate_inputs(self.inputs, len(self)) if self.n_padding_rows else self.inputs
        return iter((inputs, self.label_encoder.decode(self.y[: len(self)])))


class BatchLoader:
    """Holds rows as whole tensors: on the device if they fit, or else on the host.

    ``id_dropout`` drops other ids in each shuffled pass, and the same ids in each ordered pass.
    """

    def __init__(
        self,
        rows: EncodedRows,
        y: np.ndarray,
        weights: np.ndarray,
        label_encoder: LabelEncoder,
        device: torch.device,
        time_bins: np.ndarray | None = None,
        id_dropout: IdDropout | None = None,
        times: np.ndarray | None = None,
        offsets: np.ndarray | None = None,
    ) -> None:
        self.y, self.weights = y, weights.astype(np.float32)
        self.time_bins = None if time_bins is None else time_bins.astype(np.int32)
        self.label_encoder, self.device, self.id_dropout = label_encoder, device, id_dropout
        self.times, self.offsets, self._multi_ids = times, offsets, rows.multi_ids
        self._n_id_fields = rows.ids.shape[1]
        arrays = [*rows[:4], self.y, self.weights, self.time_bins, offsets]
        n_bytes = sum(a.nbytes for a in (*arrays, *(rows.multi_ids or ())) if a is not None)
        self._storage = device if _fits_on_device(device, n_bytes) else torch.device("cpu")
        self._tensors = [
            None if array is None else torch.from_numpy(array).to(self._storage) for array in arrays
        ]

    def __len__(self) -> int:
        return len(self.y)

    def iterate_in_order(self, batch_size: int) -> Iterator[Batch]:
        uniform_pool = RandomPool(torch.rand, 0)
        for start in range(0, len(self), batch_size):
            rows = slice(start, start + batch_size)
            tensors = [None if tensor is None else tensor[rows] for tensor in self._tensors]
            yield self._make_batch(self._make_inputs(tensors, rows), tensors, uniform_pool)

    def iterate_shuffled(self, n_batches: int, rng: np.random.Generator) -> Iterator[Batch]:
        """The batch sizes differ by at most one, so that no batch is a tiny remainder."""
        order = rng.permutation(len(self))
        uniform_pool = RandomPool(torch.rand, int(rng.integers(2**62)))
        indices = torch.from_numpy(order).to(self._storage).tensor_split(n_batches)
        for rows, index in zip(np.array_split(order, n_batches), indices, strict=True):
            tensors = self._select(index)
            yield self._make_batch(self._make_inputs(tensors, rows), tensors, uniform_pool)

    def iterate_padded(
        self, n_batches: int, batch_size: int, rng: np.random.Generator
    ) -> Iterator[Batch]:
        """Yield the batches of :meth:`iterate_shuffled` in one shape, and without host values.

        A batch is padded with the rows that follow it, and its list entries with repeats of the
        first ones. The padding has a weight of 0.
        """
        order = rng.permutation(len(self))
        uniform_pool = RandomPool(torch.rand, int(rng.integers(2**62)))
        sizes = len(self) // n_batches + (np.arange(n_batches) < len(self) % n_batches)
        positions = np.arange(max(batch_size, int(sizes[0])))
        rows = order.take((sizes.cumsum() - sizes)[:, None] + positions, mode="wrap")
        indices = torch.from_numpy(rows).to(self._storage)
        masks = torch.from_numpy(positions < sizes[:, None]).to(self.device)
        multi_ids = self._multi_ids
        capacity = _compute_capacity(np.diff(multi_ids.row_offsets), rows) if multi_ids else 0
        for index, mask, size in zip(indices, masks, sizes.tolist(), strict=True):
            tensors = self._select(index)
            inputs = make_inputs(tensors[:4], None, slice(None), self.device)
            if capacity:
                inputs = inputs._replace(members=self._select_entries(index, capacity))
            batch = self._make_batch(inputs, tensors, uniform_pool)
            yield replace(batch, weights=batch.weights * mask, n_padding_rows=len(positions) - size)

    def sample(self, max_rows: int) -> Batch:
        """Return evenly spaced rows without id dropout: those with a weight, if there are any."""
        rows = np.flatnonzero(self.weights) if self.weights.any() else np.arange(len(self))
        rows = rows[np.linspace(0, len(rows) - 1, min(max_rows, len(rows))).astype(int)]
        tensors = self._select(torch.from_numpy(rows).to(self._storage))
        return self._make_batch(self._make_inputs(tensors, rows), tensors, None)

    def predict_logits(self, module: FieldModel, time_intercept: TimeIntercept | None) -> Tensor:
        batches = self.iterate_in_order(get_inference_batch_size(module))
        logits = compute_logits(module, (batch.inputs for batch in batches))
        if time_intercept and self.times is not None:
            logits = logits + torch.from_numpy(time_intercept.evaluate(self.times))
        return logits if self.offsets is None else logits + torch.from_numpy(self.offsets)

    def _select(self, index: Tensor) -> list[Tensor | None]:
        return [
            None if tensor is None else tensor.index_select(0, index) for tensor in self._tensors
        ]

    @cached_property
    def _entry_tensors(self) -> list[Tensor]:
        return [torch.from_numpy(array).to(self._storage) for array in self._multi_ids or ()]

    def _select_entries(self, index: Tensor, capacity: int) -> Members:
        """Return the list entries of the rows ``index``, repeated until there are ``capacity``."""
        row_offsets, fields, ids, weights = self._entry_tensors
        stops = row_offsets[1:][index]
        ends = (stops - row_offsets[index]).cumsum(0)
        positions = torch.arange(capacity, device=self._storage)
        wrapped = positions % ends[-1].clamp(min=1)
        rows = torch.searchsorted(ends[:-1], wrapped, right=True)
        entries = (wrapped + (stops - ends)[rows]).clamp_(max=len(ids) - 1)  # for empty lists alone
        slots = rows * self._n_id_fields + fields[entries]
        tensors = ids[entries], slots, weights[entries] * (positions < ends[-1])
        return Members._make(to_device(tensor, self.device) for tensor in tensors)

    def _make_inputs(self, tensors: list[Tensor | None], rows: slice | np.ndarray) -> Inputs:
        return make_inputs(tensors[:4], self._multi_ids, rows, self.device)

    def _make_batch(
        self, inputs: Inputs, tensors: list[Tensor | None], uniform_pool: RandomPool | None
    ) -> Batch:
        if self.id_dropout and uniform_pool:
            inputs = self.id_dropout(inputs, uniform_pool)
        y, weights, time_bins, offsets = (to_device(tensor, self.device) for tensor in tensors[4:])
        return Batch(inputs, y, weights, time_bins, self.label_encoder, offsets)


class EncodedDataset(Dataset):
    """The training or validation rows as skorch's callbacks receive them.

    ``loaders`` can be iterated repeatedly, and has one loader for each of this rank's chunks.
    """

    def __init__(self, loaders: Iterable[BatchLoader], n_rows: int) -> None:
        self.loaders, self.n_rows = loaders, n_rows

    def __len__(self) -> int:
        return self.n_rows

    def __getitem__(self, index: Any) -> Any:
        raise TypeError("These rows are read in batches. Use net.get_iterator(dataset).")

    @property
    def X(self) -> EncodedDataset:
        return self

    @cached_property
    def y(self) -> np.ndarray:
        chunks = [rows.label_encoder.decode(torch.from_numpy(rows.y)) for rows in self.loaders]
        return torch.cat(chunks).numpy()


@dataclass(frozen=True)
class BatchSchedule:
    """Divides the training rows into steps. The sizes are totals over all ranks."""

    n_rows: int
    n_samples: int  # fewer than n_rows if rows are replicated
    batch_size: int
    seed: int
    group: ProcessGroup

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.n_rows // self.batch_size)

    @property
    def steps_per_pass(self) -> int:
        """The number of steps in which each independent sample is seen once."""
        return -(-self.n_samples // self.batch_size)

    def iterate_epoch(self, dataset: EncodedDataset, epoch: int, pad: bool) -> Iterator[Batch]:
        """All ranks take the same number of steps, on empty batches if one runs out of rows."""
        rng = np.random.default_rng([self.seed, epoch, self.group.rank])
        for loader in dataset.loaders:
            if n_rows := sum(self.group.gather(len(loader))):
                n_batches = -(-n_rows // self.batch_size)
                if pad and len(loader):
                    size = -(-self.batch_size // self.group.size)
                    yield from loader.iterate_padded(n_batches, size, rng)
                else:
                    yield from loader.iterate_shuffled(n_batches, rng)
            del loader  # before the next chunk is encoded


def _truncate_inputs(inputs: Inputs, n_rows: int) -> Inputs:
    members = inputs.members
    if members is not None:
        is_kept = members.slots < n_rows * inputs.ids.shape[1]
        members = Members._make(tensor[is_kept] for tensor in members)
    rows: Any = (tensor[:n_rows] if isinstance(tensor, Tensor) else None for tensor in inputs)
    return Inputs._make(rows)._replace(members=members)


def _compute_capacity(lengths: np.ndarray, batch_rows: np.ndarray) -> int:
    """Return a number of list entries that no batch exceeds, and that other passes choose too.

    It is rounded up to three significant bits, so that similar chunks agree on it as well.
    """
    batch_size = batch_rows.shape[1]
    margin = _CAPACITY_STANDARD_DEVIATIONS * lengths.std() * batch_size**0.5
    capacity = int(max(lengths.mean() * batch_size + margin, lengths[batch_rows].sum(1).max()))
    unit = 1 << max(0, capacity.bit_length() - 3)
    return -(-capacity // unit) * unit


def _fits_on_device(device: torch.device, n_bytes: int) -> bool:
    """A device that cannot report its free memory receives one batch at a time."""
    free_bytes = 0
    if device.type == "cuda":
        free_bytes = torch.cuda.mem_get_info(device)[0]
    elif device.type == "mps":
        free_bytes = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return n_bytes < free_bytes * _MAX_DEVICE_MEMORY_FRACTION
