"""The default size of the network, and its sparsity on a wide table."""

from collections.abc import Sequence

from skctr._features.encoder import FeatureEncoder
from skctr._inference.architecture import MAX_SMALL_OUTPUTS, Architecture
from skctr._rules import to_layer_sizes
from skctr._training.context import FitContext

MEDIUM_TABLE_ROWS, _LARGE_TABLE_ROWS = 50_000, 1_000_000
_MAX_NARROW_TABLE_COLUMNS = 16
_WIDE_TABLE_COLUMNS, _MAX_WIDE_TABLE_ROWS_PER_COLUMN = 128, 1000
_MAX_UNPENALIZED_COLUMNS = 32  # with fewer columns, the group lasso loses as often as it gains
_GROUP_LASSO = 1.0  # in standard errors; a higher one removes columns that only interact


def select_embedding_dim(context: FitContext, n_rows: int, n_columns: int, n_outputs: int) -> int:
    if not isinstance(context.params.embedding_dim, str):
        return int(context.params.embedding_dim)
    is_wide = n_columns > max(_WIDE_TABLE_COLUMNS, n_rows / _MAX_WIDE_TABLE_ROWS_PER_COLUMN)
    if is_wide and not context.min_expected_rows and n_outputs <= MAX_SMALL_OUTPUTS:
        return 4
    is_small = max(n_rows, context.min_expected_rows) < MEDIUM_TABLE_ROWS
    if is_small and n_columns > _MAX_NARROW_TABLE_COLUMNS and n_outputs <= MAX_SMALL_OUTPUTS:
        return 8
    return 16 if n_outputs <= 32 else 32 if n_outputs <= 128 else 64


def select_group_lasso(encoder: FeatureEncoder, has_validation: bool) -> float:
    """The penalty needs validation rows, whose loss relaxes it on a table with a strong signal."""
    has_many_columns = len(encoder.schema.column_fields) > _MAX_UNPENALIZED_COLUMNS
    return _GROUP_LASSO if has_many_columns and has_validation else 0.0


def select_architecture(
    context: FitContext, encoder: FeatureEncoder, n_rows: int, n_outputs: int
) -> Architecture:
    params = context.params
    dim = select_embedding_dim(context, n_rows, len(encoder.schema.column_fields), n_outputs)
    input_width = encoder.n_embedded_fields * dim + encoder.n_raw_numbers
    options = {
        "hidden_layer_sizes": to_layer_sizes(_select_hidden_sizes(context, n_rows, n_outputs)),
        "dropout": float(params.dropout),
        "batch_norm": bool(params.batch_norm),
        **params._get_network_options(input_width, n_outputs),
    }
    return Architecture(dim, n_outputs, options)


def _select_hidden_sizes(context: FitContext, n_rows: int, n_outputs: int) -> Sequence[int]:
    if not isinstance(context.params.hidden_layer_sizes, str):
        return context.params.hidden_layer_sizes
    n_rows = max(n_rows, context.min_expected_rows)
    if n_rows >= _LARGE_TABLE_ROWS or n_outputs > MAX_SMALL_OUTPUTS:
        return 256, 128
    return (128, 64) if n_rows >= MEDIUM_TABLE_ROWS else (64, 32)
