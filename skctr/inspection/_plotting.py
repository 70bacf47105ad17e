"""Axes and labels for the displays."""

from typing import Any

from skctr._extras import import_optional

PLAIN_TEXT = {"parse_math": False, "usetex": False}  # a user's name or value is never markup


def truncate_label(value: Any, max_length: int = 32) -> str:
    label, half = " ".join(str(value).split()), max_length // 2
    return label if len(label) <= max_length else f"{label[:half]}…{label[1 - half :]}"


def import_pyplot() -> Any:
    return import_optional("matplotlib.pyplot", "plot")


def create_axes(width: float, height: float, ncols: int = 1) -> Any:
    return import_pyplot().subplots(ncols=ncols, figsize=(width, height), layout="constrained")[1]
