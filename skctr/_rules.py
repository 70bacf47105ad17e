"""Validation rules for the values of estimator parameters."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


class Rule(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]


def validate_parameters(estimator: Any) -> None:
    """Each parameter must satisfy one of its ``_rules``, which any base class may declare."""
    rules = ChainMap(*(vars(base).get("_rules", {}) for base in type(estimator).__mro__))
    for name, alternatives in rules.items():
        validate_argument(type(estimator).__name__, name, getattr(estimator, name), *alternatives)


def validate_argument(owner_name: str, name: str, value: Any, *alternatives: Rule) -> None:
    if not any(rule.accepts(value) for rule in alternatives):
        raise ValueError(
            f"The {name!r} parameter of {owner_name} must be "
            f"{' or '.join(rule.description for rule in alternatives)}, not {value!r}."
        )


def accept_type(expected_type: type) -> Rule:
    return Rule(f"a {expected_type.__name__}", lambda value: isinstance(value, expected_type))


def accept_options(*options: str) -> Rule:
    description = " or ".join(map(repr, options))
    return Rule(description, lambda value: isinstance(value, str) and value in options)


def accept_integer(minimum: int, maximum: float = math.inf) -> Rule:
    upper_bound = "" if math.isinf(maximum) else f" to {maximum}"
    return Rule(
        f"an integer from {minimum}{upper_bound}",
        lambda value: isinstance(value, Integral) and minimum <= int(value) <= maximum,
    )


def accept_real(interval: str) -> Rule:
    """``interval`` is written as in ``"[0, 1)"``."""
    closed_sides: Any = {"[]": "both", "[)": "left", "(]": "right", "()": "neither"}
    left, right = map(float, interval[1:-1].split(","))
    allowed = pd.Interval(left, right, closed_sides[interval[0] + interval[-1]])
    return Rule(
        f"a number in {interval}", lambda value: isinstance(value, Real) and float(value) in allowed
    )


def accept_distinct(rule: Rule) -> Rule:
    def accepts(value: Any) -> bool:
        entries = _to_list(value)
        return all(map(rule.accepts, entries)) and 0 < len(entries) == len(set(entries))

    return Rule(f"{rule.description} or a list of distinct ones", accepts)


def to_layer_sizes(sizes: Any) -> list[int]:
    return [int(size) for size in _to_list(sizes)]


def _to_list(value: Any) -> list[Any]:
    """A set has no order, and validation would exhaust an iterator, so neither is expanded."""
    is_sequence = ARRAY.accepts(value) and not isinstance(value, Iterator | set | frozenset)
    return list(value) if is_sequence else [value]


NONE = Rule("None", lambda value: value is None)
AUTO = accept_options("auto")
BOOLEAN = Rule("True or False", lambda value: isinstance(value, bool | np.bool_))
CALLABLE = Rule("a callable", callable)
SEED = accept_integer(0, 2**32 - 1)
ARRAY = Rule("an array-like", pd.api.types.is_list_like)
LAYER_SIZES = Rule(
    "a positive integer or a list of them",
    lambda value: all(map(accept_integer(1).accepts, _to_list(value))),
)
