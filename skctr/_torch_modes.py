"""Isolation from the caller's torch settings. Nothing here affects another thread."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function

_AUTOCAST_DEVICE_TYPES = "cpu", "cuda", "mps", "xpu"
_FLOAT_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.eye, torch.rand, torch.randn}
_SAMPLERS = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.bernoulli),
    *(Tensor.uniform_, Tensor.normal_, Tensor.random_, Tensor.bernoulli_),
}


def use_default_modes[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run ``function`` without the caller's grad mode, ``autocast`` and default device."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        contexts = _make_default_contexts()
        if not contexts:  # the usual case, in which latency matters
            return function(*args, **kwargs)
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            return function(*args, **kwargs)

    return wrapper


def _make_default_contexts() -> list[Any]:
    """Return a context for each mode that the caller has changed."""
    contexts: list[Any] = []
    if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
        contexts.append(torch.inference_mode(False))  # which also enables gradients
    for device_type in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICE_TYPES):
        contexts.append(torch.autocast(device_type, enabled=False))
    # A default device is a function mode, which is much faster to detect than to read.
    if has_torch_function((None,)) and torch.get_default_device().type != "cpu":
        contexts.append(torch.device("cpu"))
    return contexts


class SeededInitialization(TorchFunctionMode):
    """Within this context, layers draw float32 weights from a generator of their own.

    torch's layers use its default generator and its default dtype, which all threads share.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _SAMPLERS or "generator" in kwargs:  # nn.init passes generator=None
            kwargs["generator"] = kwargs.get("generator") or self.generator
        if func in _FLOAT_FACTORIES:
            kwargs["dtype"] = kwargs.get("dtype") or torch.float32
        return func(*args, **kwargs)
