"""The floating-point precision of a training step."""

import math

import torch

_MIN_FLOPS_FOR_BFLOAT16 = 15 * 10**6  # per forward pass; below it, casting the weights costs more


def select_training_dtype(device: torch.device, n_flops: float = math.inf) -> torch.dtype:
    """Return bfloat16 if the device supports it natively and the step is large enough.

    Weights and predictions remain float32.
    """
    uses_bfloat16 = n_flops >= _MIN_FLOPS_FOR_BFLOAT16 and _supports_bfloat16(device)
    return torch.bfloat16 if uses_bfloat16 else torch.float32


def _supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.cpu._is_avx512_bf16_supported()  # older versions of torch have no public query
