"""From encoded rows to a module's input tensors, and from those to logits."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skctr._data.multi_valued import expand_ranges
from skctr._features.rows import EncodedRows, PackedIds
from skctr._features.target_encoder import STEPS_PER_KNOT
from skctr.nn import FieldModel, Inputs, Members

_CPU_BATCH_ELEMENTS = 2**19  # of a batch's field embeddings, so that they stay in the cache
_ACCELERATOR_BATCH_FACTOR = 32


def count_batch_rows(module: FieldModel, n_elements: int) -> int:
    """Return the number of rows whose field embeddings have about ``n_elements`` elements."""
    return max(64, n_elements // max(64, module.embedding.n_fields * module.embedding.dim))


def get_inference_batch_size(module: FieldModel) -> int:
    factor = 1 if module.bias.is_cpu else _ACCELERATOR_BATCH_FACTOR
    return count_batch_rows(module, _CPU_BATCH_ELEMENTS) * factor


def to_device(tensor: Any, device: torch.device) -> Any:
    """Move an optional tensor. A copy from pinned memory does not block the host."""
    if tensor is None or device.type == "cpu" or not tensor.is_cpu:
        return tensor
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def make_inputs(
    tensors: Iterable[Tensor | None],
    multi_ids: PackedIds | None,
    rows: np.ndarray | slice,
    device: torch.device,
) -> Inputs:
    """``tensors`` are the first four arrays of ``EncodedRows``, already indexed by ``rows``."""
    ids, numbers, target_encodings, dense = (to_device(tensor, device) for tensor in tensors)
    if target_encodings is not None:
        target_encodings = target_encodings.float().div_(STEPS_PER_KNOT)
    bags = None
    if multi_ids is not None:
        offsets = multi_ids.row_offsets
        batch_rows, entries = expand_ranges(offsets[:-1][rows], offsets[1:][rows])
        slots = batch_rows * ids.shape[1] + multi_ids.fields[entries]
        arrays = multi_ids.ids[entries], slots, multi_ids.weights[entries]
        bags = Members(*(to_device(torch.from_numpy(array), device) for array in arrays))
    return Inputs(ids, numbers, target_encodings, bags, dense)


def iterate_inputs(rows: EncodedRows, batch_size: int, device: torch.device) -> Iterator[Inputs]:
    for start in range(0, len(rows.ids), batch_size):
        batch = slice(start, start + batch_size)
        tensors = [None if array is None else torch.from_numpy(array[batch]) for array in rows[:4]]
        yield make_inputs(tensors, rows.multi_ids, batch, device)


@torch.inference_mode()
def compute_logits(module: FieldModel, batches: Iterable[Inputs]) -> Tensor:
    """Return ``(n_rows, n_outputs)`` logits, as float64 on the CPU."""
    outputs = [module(inputs) for inputs in batches]
    if not outputs:
        return torch.empty(0, len(module.bias), dtype=torch.float64)
    logits = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return torch.from_numpy(logits.cpu().numpy().mean(1, np.float64))
