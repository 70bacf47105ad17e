"""The computation of one training step."""

import torch
from torch import Tensor, nn

from skctr._objectives.objective import Objective
from skctr._training.acceleration import CudaGraphRunner, StepOutputs, compile_function
from skctr._training.batches import Batch
from skctr._training.state import TrainingState
from skctr.nn import FieldModel


class WeightedLoss(nn.Module):
    """The weighted sum of the objective's per-row losses."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, logits: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        return self.objective.compute_loss(logits, y).dot(weights)


class TrainingStep:
    """With ``is_static``, the step takes padded batches, and runs the same kernels each time.

    That holds for a fit on an accelerator or with ``compile``. An update is too short to gain from
    it, and a CPU would only compute the padding.
    """

    def __init__(
        self, state: TrainingState, criterion: WeightedLoss, compile: bool, allows_cuda_graph: bool
    ) -> None:
        self._state, self._criterion, device = state, criterion, state.module.bias.device
        self.is_static = (compile or device.type != "cpu") and not state.is_update
        self._compiled_loss, self._graph_runner = None, None
        if compile and self.is_static:
            self._compiled_loss = compile_function(_compute_loss)
            if allows_cuda_graph and device.type == "cuda":
                self._graph_runner = CudaGraphRunner(device)
        self._random_pools = state.list_random_pools()

    @property
    def uses_cuda_graph(self) -> bool:
        return self._graph_runner is not None and self._is_initialized

    @property
    def _is_initialized(self) -> bool:
        """The first step allocates the random pools, which would break a graph."""
        return self._state.optimizer.n_steps > 0

    def compute_gradients(self, batch: Batch) -> StepOutputs:
        module, optimizer = self._state.module, self._state.optimizer
        compute_loss = _compute_loss
        if self._compiled_loss and self._is_initialized:
            compute_loss = self._compiled_loss
            optimizer.compile()
        embeddings = optimizer.gather_embeddings(batch.inputs, batch.weights)
        if not batch.y.shape[0]:  # this rank has run out of rows, but takes the other ranks' step
            logits = batch.weights.new_zeros(0, len(module.bias))
            return {"loss": batch.weights.sum(), "y_pred": logits}
        tracker = self._state.intercept_tracker
        time_offsets = tracker.offsets if tracker else None
        with torch.enable_grad():
            loss, logits = compute_loss(module, self._criterion, batch, embeddings, time_offsets)
            if loss.requires_grad:
                loss.backward()
        return {"loss": loss.detach() * self._criterion.objective.reporting_scale, "y_pred": logits}

    def run_in_cuda_graph(self, batch: Batch) -> StepOutputs:
        """Compute the gradients and apply them."""
        assert self._graph_runner is not None
        optimizer = self._state.optimizer
        optimizer.advance_schedule()
        key = optimizer.get_graph_key(), [pool.buffer.data_ptr() for pool in self._random_pools]
        return self._graph_runner.run(self._run_on_device, batch, key)

    def _run_on_device(self, batch: Batch) -> StepOutputs:
        self._state.optimizer.zero_grad()
        outputs = self.compute_gradients(batch)
        self._state.optimizer.apply_gradients()
        return outputs


def _compute_loss(
    module: FieldModel,
    criterion: WeightedLoss,
    batch: Batch,
    embeddings: Tensor,
    time_offsets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the loss, and the detached logits."""
    logits = module(batch.inputs, embeddings)
    logits = batch.add_offsets(logits.squeeze(1) if logits.shape[1] == 1 else logits.mean(1))
    if time_offsets is not None:
        logits = logits + time_offsets[batch.time_bins]
    return criterion(logits, batch.y, batch.weights), logits.detach()
