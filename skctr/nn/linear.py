"""Linear layers that compute in the input's dtype, with the fastest available kernel."""

import platform

import torch
from torch import Tensor, nn

from skctr.nn.lazy import LazyTensor

_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and platform.machine() in ("x86_64", "AMD64")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_ONEDNN_MIN_OPERATIONS = 2_000_000  # multiply-adds; below this, oneDNN's setup overhead dominates


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x @ weight.T + bias``, with the weights cast to the dtype of ``x``.

    All three tensors may have a leading axis of ensemble members.
    """
    if isinstance(x, LazyTensor) and x.compute_linear:
        return x.compute_linear(weight, bias)
    if weight.dtype != x.dtype:
        weight = weight.to(x.dtype)
        bias = None if bias is None else bias.to(x.dtype)
    if weight.ndim == 3:
        return x.bmm(weight.mT) if bias is None else bias.unsqueeze(1).baddbmm(x, weight.mT)
    if (
        _HAS_ONEDNN
        and not torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and x.numel() * weight.shape[0] >= _ONEDNN_MIN_OPERATIONS
        and x.is_cpu
        and x.dtype == torch.float32
    ):
        # torch dispatches float32 to MKL, which has half of oneDNN's throughput on AMD CPUs.
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class Linear(nn.Linear):
    """``x @ weight.T + bias``, with float32 parameters, computed in the dtype of ``x``."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
