"""A network input whose structure makes its linear layers cheaper than computing its values."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor


class LazyTensor(Tensor):
    """A read-only tensor whose values are computed by the first operation that needs them.

    These optional functions do not need them:

    - ``flatten_fields()`` is ``x.flatten(-2)``.
    - ``compute_linear(weight, bias)`` is ``linear(x, weight, bias)``.
    - ``compute_bilinear(hidden, inner, outer)`` is ``linear(x * linear(hidden, inner), outer)``.
    - ``compute_cubic(quadratic, cubic)`` is a CIN's output, from the coefficients of its forms.
    """

    compute_values: Callable[[], Tensor]
    flatten_fields: Callable[[], Tensor] | None = None
    compute_linear: Callable[..., Tensor] | None = None
    compute_bilinear: Callable[..., Tensor] | None = None
    compute_cubic: Callable[[Tensor, Tensor], Tensor] | None = None

    @classmethod
    def create(cls, compute_values: Callable[[], Tensor], **functions: Any) -> LazyTensor:
        tensor = Tensor().as_subclass(cls)
        vars(tensor).update(functions, compute_values=compute_values)
        return tensor

    @cached_property
    def plain(self) -> Tensor:
        return self.compute_values()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.flatten and args[1:] == (-2,) and args[0].flatten_fields:
            return args[0].flatten_fields()
        return func(*_to_plain(args), **{name: _to_plain(x) for name, x in (kwargs or {}).items()})


def _to_plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_to_plain, value))
    return value.plain if isinstance(value, LazyTensor) else value
