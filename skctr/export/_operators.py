"""Array operations that ONNX has no single operator for."""

import numpy as np
import onnx
from onnxscript import OpBuilder, ir

ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 4


def add_constant(op: OpBuilder, array: np.ndarray) -> ir.Value:
    """Register ``array`` as an initializer; ``op`` converts only Python numbers and lists."""
    return op.initializer(ir.tensor(array), f"array_{len(op.builder.graph.initializers)}")


def gather_constant(op: OpBuilder, array: np.ndarray, indices: ir.Value) -> ir.Value:
    """Return ``array[indices]``."""
    return op.Gather(add_constant(op, array), indices)


def get_length(op: OpBuilder, values: ir.Value) -> ir.Value:
    """Return the size of axis 0, as a ``(1,)`` shape tensor."""
    return op.Shape(values, end=1)


def count_nonzero(op: OpBuilder, mask: ir.Value, *, keepdims: bool) -> ir.Value:
    """Count the true elements in each row of the ``(n, width)`` ``mask``."""
    return op.ReduceSum(op.Cast(mask, to=ir.DataType.INT64), [1], keepdims=int(keepdims))


def find_nonzero(op: OpBuilder, mask: ir.Value, axis: int = 0) -> ir.Value:
    """Return ``np.nonzero(mask)[axis]``."""
    return op.Gather(op.NonZero(mask), axis)


def get_previous(op: OpBuilder, values: ir.Value) -> ir.Value:
    """Return ``np.r_[0, values[:-1]]`` for 1-D ``values``."""
    return op.Slice(op.Concat([0], values, axis=0), [0], [-1])


def sum_segments(
    op: OpBuilder,
    values: ir.Value,
    segment_ids: ir.Value,
    n_segments: ir.Value,
    width: int | None = None,
) -> ir.Value:
    """Sum the ``values`` that have the same segment id.

    Shape: ``(m,)`` to ``(n_segments,)``, or ``(m, width)`` to ``(n_segments, width)``.
    ``segment_ids`` is ``(m,)``, and ``n_segments`` is a ``(1,)`` shape tensor.
    """
    shape = n_segments
    if width is not None:
        # ScatterND accepts whole rows, but onnxruntime's threads race on duplicate indices.
        segment_ids = op.Expand(op.Unsqueeze(segment_ids, [1]), [1, width])
        shape = op.Concat(n_segments, [width], axis=0)
    zeros = op.ConstantOfShape(shape, value=ir.tensor([0], dtype=values.dtype))
    return op.ScatterElements(zeros, segment_ids, values, reduction="add")


def map_keys(
    op: OpBuilder, queries: ir.Value, keys: np.ndarray, values: np.ndarray, default: int
) -> ir.Value:
    """Map each query that equals ``keys[i]`` to the int64 ``values[i]``, others to ``default``."""
    default_tensor = ir.tensor([int(default)])
    if not len(keys):
        return op.ConstantOfShape(op.Shape(queries), value=default_tensor)
    return op.builder.opset(ML_DOMAIN, ML_OPSET).LabelEncoder(
        queries,
        keys_tensor=ir.tensor(onnx.numpy_helper.from_array(keys)),  # encodes str objects as UTF-8
        values_tensor=ir.tensor(values.astype(np.int64)),
        default_tensor=default_tensor,
    )


def search_sorted(op: OpBuilder, edges: np.ndarray, values: ir.Value) -> ir.Value:
    """Return ``edges.searchsorted(values)`` for ``(n, 1)`` ``values``.

    A two-level search: ``sqrt(len(edges))`` comparisons select a block, and as many search it.
    """
    block_size = int(len(edges) ** 0.5) + 1
    padded_edges = np.pad(edges, (0, block_size**2 - len(edges)), constant_values=np.inf)
    blocks = padded_edges.reshape(block_size, block_size)
    is_past_block = op.Less(add_constant(op, blocks[:, -1]), values)
    block_indices = count_nonzero(op, is_past_block, keepdims=False)
    is_past_edge = op.Less(gather_constant(op, blocks, block_indices), values)
    block_starts = op.Unsqueeze(op.Mul(block_indices, block_size), [1])
    return op.Add(block_starts, count_nonzero(op, is_past_edge, keepdims=True))
