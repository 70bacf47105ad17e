"""Precomputed random tensors, for dropout masks and noise."""

from collections.abc import Callable

import torch
from torch import Tensor

# A 64-bit linear congruential generator chooses the offsets.
_LCG_MULTIPLIER = 6364136223846793005
_LCG_INCREMENT = 1442695040888963407


class RandomPool:
    """Returns slices, at random offsets, of one buffer ``sampler(size, generator=, dtype=)``.

    On a CPU, sampling a new dropout mask takes longer than the layer that it is applied to. The
    generator's state is a tensor on the buffer's device, so that a CUDA graph or compiled code
    advances it too. All devices draw the same values.
    """

    def __init__(self, sampler: Callable[..., Tensor], seed: int) -> None:
        self.sampler, self.seed = sampler, seed
        self.state = torch.tensor(seed)
        self.buffer = torch.empty(0)

    def draw_like(self, x: Tensor) -> Tensor:
        """Return a slice of the buffer with the shape, dtype and device of ``x``."""
        size, buffer = x.numel(), self.buffer
        if buffer.dtype != x.dtype or buffer.device != x.device or buffer.numel() <= 2 * size:
            generator = torch.Generator().manual_seed(self.seed)
            samples = self.sampler(3 * size + 2**16, generator=generator, dtype=torch.float32)
            buffer = self.buffer = samples.to(x)
            self.state = self.state.to(x.device)
        n_offsets = buffer.numel() - size
        if x.is_cpu and not torch.compiler.is_compiling():  # the same slice, without a copy
            state = (int(self.state) * _LCG_MULTIPLIER + _LCG_INCREMENT + 2**63) % 2**64 - 2**63
            self.state.fill_(state)
            start = (state >> 32) % 2**32 % n_offsets
            return buffer[start : start + size].view(x.shape)
        self.state.mul_(_LCG_MULTIPLIER).add_(_LCG_INCREMENT)
        offset = ((self.state >> 32) & (2**32 - 1)) % n_offsets
        return buffer.index_select(0, torch.arange(size, device=x.device) + offset).view(x.shape)
