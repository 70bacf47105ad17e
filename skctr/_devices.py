"""Resolution of the ``device`` parameter."""

import os

import torch
import torch.distributed as dist


def resolve_device(requested: str | torch.device, distributed: bool = False) -> torch.device:
    """Return an available device, or raise a ValueError that names the requested one."""
    if requested == "auto":
        has_mps = torch.backends.mps.is_available() and not distributed
        requested = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    try:
        device = torch.device(requested)
        if distributed and device.type not in ("cpu", "cuda"):
            raise RuntimeError("ranks can exchange gradients only on CPUs and CUDA devices")
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", _select_gpu_index(distributed))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"device={requested!r} is not available here: {str(error).splitlines()[0]}. "
            "Use device='cpu', or 'auto'."
        ) from None
    return device


def _select_gpu_index(distributed: bool) -> int:
    """Return the GPU that the user's script has selected, or else a different one per rank."""
    if current_index := torch.cuda.current_device():
        return current_index
    rank = 0
    if distributed:
        rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
    return int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count()
