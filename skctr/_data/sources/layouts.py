"""Conversion of Arrow arrays to layouts that can be shuffled and concatenated."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from skctr._data.columns import get_dtype_family

_VIEW_REPLACEMENTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def to_plain_layout(array: pa.Array) -> pa.Array:
    """Replace dictionaries and views at any depth. Return any other array itself.

    Dictionaries differ between batches, and Arrow has no ``take`` kernel for string views.
    """
    dtype = array.type
    if types.is_dictionary(dtype):
        return to_plain_layout(array.dictionary).take(array.indices)
    if types.is_string_view(dtype) or types.is_binary_view(dtype):
        return array.cast(_VIEW_REPLACEMENTS[dtype])
    if types.is_struct(dtype):
        children = [to_plain_layout(child) for child in array.flatten()]
        return pa.StructArray.from_arrays(children, dtype.names, mask=array.is_null())
    if dtype.num_fields and get_dtype_family(dtype) == "list":
        elements = array.flatten()
        plain_elements = to_plain_layout(elements)
        is_view = types.is_list_view(dtype) or types.is_large_list_view(dtype)
        if is_view or plain_elements is not elements:
            # Arrow's cast of a list view produces invalid offsets.
            lengths = pc.list_value_length(array).fill_null(0).to_numpy()
            offsets = np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)
            return pa.LargeListArray.from_arrays(offsets, plain_elements, mask=array.is_null())
    return array
