"""A digest of any parameter value, which is equal in every process that builds the same value."""

import copyreg
import dis
import hashlib
from collections.abc import Iterator
from numbers import Number
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np


def compute_fingerprint(value: Any) -> str:
    """Unlike a ``repr``, it covers all attributes. Unlike a pickle, it also covers lambdas."""
    return _compute_digest(value, {}).hex()


def _compute_digest(value: Any, visited: dict[int, tuple[Any, bytes]]) -> bytes:
    """``visited`` ends cycles. It holds each value, so that no other value can reuse its id."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | bytes | Number | type):
        return hashlib.sha256(value if isinstance(value, bytes) else repr(value).encode()).digest()
    if id(value) not in visited:
        visited[id(value)] = value, b""
        digests = [_compute_digest(part, visited) for part in _list_parts(value)]
        if isinstance(value, dict | set | frozenset):
            digests.sort()
        visited[id(value)] = value, hashlib.sha256(b"".join(digests)).digest()
    return visited[id(value)][1]


def _list_parts(value: Any) -> list[Any]:
    match value:
        case list() | tuple() | set() | frozenset():
            return list(value)
        case dict():
            return list(value.items())
        case np.ndarray() if not value.dtype.hasobject:
            return [value.dtype.str, value.shape, value.tobytes()]
        case ModuleType():
            return [value.__name__]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType():
            return _list_function_parts(value)
    try:
        if isinstance(value, CellType):
            return [value.cell_contents]
        if hasattr(value, "tolist"):  # a tensor's pickle contains its address
            return [value.tolist()]
        reduce = copyreg.dispatch_table.get(type(value))
        return [reduce(value) if reduce else value.__reduce_ex__(4)]
    except Exception:  # it cannot be pickled, as an open file or a client cannot
        return [type(value)]


def _list_function_parts(function: FunctionType) -> list[Any]:
    """An importable function is its name. Any other is its code and the variables that it reads."""
    if function.__module__ != "__main__" and "<" not in function.__qualname__:
        return [function.__module__, function.__qualname__]
    variables = {
        name: function.__globals__.get(name) for name in _find_global_names(function.__code__)
    }
    defaults = function.__defaults__, function.__kwdefaults__
    return [function.__code__, defaults, function.__closure__, variables]


def _find_global_names(code: CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_global_names(constant)
