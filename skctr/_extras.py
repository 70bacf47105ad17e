"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any


def import_optional(module: str, extra: str) -> Any:
    """Import ``module``, or raise an ImportError that names the ``extra`` that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.split('.')[0]}, which the extra skctr[{extra}] installs. "
            f"In skctr's source directory, run: pip install '.[{extra}]'"
        ) from error
