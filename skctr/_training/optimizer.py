"""AdamW for the dense weights, and row-wise Adagrad for the embeddings that a batch uses."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from skctr._distributed import ProcessGroup
from skctr._training.acceleration import compile_function
from skctr.nn import FieldModel, Inputs
from skctr.nn.noise import RandomPool

_WARMUP_STEPS = 10
_EMBEDDING_NOISE = 0.5
_HISTORY_NOISE_MULTIPLIER = 3.0
_OOV_PSEUDO_COUNT = 0.5
_TARGET_ENCODING_LR_MULTIPLIER = 0.5  # at the full learning rate, those embeddings fit noise


class _WithoutCompiler(torch.optim.Optimizer):
    """torch's versions of these methods import its compiler, which adds a second to a first fit."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in self.param_groups[0]["params"]:
            weight.grad = None


class RowWiseOptimizer(_WithoutCompiler):
    """The first parameter group is the dense weights, and the second is the embedding table.

    A training step is :meth:`gather_embeddings`, a backward pass from the mean loss, and
    :meth:`step`.

    Rare ids overfit most, so each use of an id with count ``n`` has an L2 penalty of ``l2 / n``
    and Gaussian noise of ``0.5 / √(1 + n)``. With probability ``0.5 / (0.5 + n)``, the id is
    replaced by its field's OOV index, which trains that embedding. Histories and their candidates
    have three times the noise, since histories repeat each event in many rows and so inflate ``n``.
    The noise models the standard error of an id's effect, so it is multiplied by ``noise_level``:
    the labels' residual standard deviation, as a fraction of their total one.

    A group lasso shrinks each field's piecewise-linear embedding toward zero. It stays there unless
    its gradient over all rows exceeds about ``group_lasso * relative_loss²`` standard errors, where
    ``relative_loss`` is the fraction of a constant prediction's loss that remains. Without that
    factor, a table whose columns all interact would underfit.

    ``counts`` and ``accumulators`` have one entry per embedding. An id occurs
    ``n * batch_fraction`` times in an average batch.
    """

    def __init__(
        self,
        module: FieldModel,
        counts: Tensor,
        accumulators: Tensor,
        *,
        lr: float,
        embedding_lr: float,
        l2: float,
        batch_size: int,
        batch_fraction: float,
        seed: int,
        noise_level: float = 1.0,
        group_lasso: float = 0.0,
        dtype: torch.dtype = torch.float32,
        group: ProcessGroup | None = None,
    ) -> None:
        self.table = module.embedding.table
        dense_weights = [weight for weight in module.parameters() if weight is not self.table]
        super().__init__(
            [
                {"params": dense_weights, "n_steps": 0},
                {"params": [self.table], "lr": embedding_lr, "l2": l2},
            ],
            {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01},
        )
        self.state[self.table]["sum"] = accumulators
        self.lr_multipliers: dict[Tensor, float] = {}
        if target_embedding := module.embedding.rates:
            self.lr_multipliers[target_embedding.increments] = _TARGET_ENCODING_LR_MULTIPLIER
        # In learning rates: the mean Adam step for a gradient of that many standard errors.
        self.soft_threshold = group_lasso * min(batch_fraction, 1) ** 0.5
        all_curves = module.embedding.curves, module.embedding.rates
        self.sparse_weights = [c.increments for c in all_curves if c and group_lasso]
        self.relative_loss = counts.new_ones(())
        self.noise_level = counts.new_tensor(noise_level)
        self.noise_multipliers = None  # by id field
        if pooling := module.embedding.history_pooling:
            self.noise_multipliers = counts.new_ones(module.embedding.n_fields)
            self.noise_multipliers[pooling.history_fields] = _HISTORY_NOISE_MULTIPLIER
            self.noise_multipliers[pooling.candidate_fields] = _HISTORY_NOISE_MULTIPLIER
        self.counts, self.dtype, self.group = counts, dtype, group or ProcessGroup()
        self.gradient_scale = batch_size * len(module.networks)  # from the mean to the summed loss
        self.batch_fraction = batch_fraction
        self.normal_pool = RandomPool(torch.randn, seed)
        self.uniform_pool = RandomPool(torch.rand, seed + 1)
        self.gathered: tuple[Tensor, Tensor] | None = None  # the step's ids and their embeddings
        self.compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        # The step reads these on the device, where a CUDA graph does not freeze them.
        self.dense_lr, self.table_lr, self.warmup_step = (counts.new_zeros(()) for _ in range(3))
        self._device_schedule: tuple[float, ...] = ()  # their values before the next step

    @property
    def dense_weights(self) -> list[Tensor]:
        return self.param_groups[0]["params"]

    @property
    def accumulators(self) -> Tensor:
        return self.state[self.table]["sum"]

    @property
    def n_steps(self) -> int:
        return self.param_groups[0]["n_steps"]

    def __getstate__(self) -> dict[str, Any]:
        """``step`` is in the instance's dict only as the wrapper of a scheduler."""
        attributes = {name: value for name, value in vars(self).items() if name != "step"}
        return attributes | {"compiled": {}}

    def compile(self) -> None:
        """Compile the embedding lookup and update, once. AdamW is a fused kernel already."""
        functions = _gather_regularized, _step_embeddings
        self.compiled = self.compiled or {f: compile_function(f) for f in functions}

    def get_graph_key(self) -> Hashable:
        """Return what a callback can change, and a CUDA graph of :meth:`apply_gradients` cannot."""
        dense_group, table_group = self.param_groups
        tensors = *self.dense_weights, self.table, self.accumulators
        return (
            *(dense_group[name] for name in ("betas", "eps", "weight_decay")),
            table_group["l2"],
            *((tensor.data_ptr(), tensor.requires_grad) for tensor in tensors),
        )

    def gather_embeddings(self, inputs: Inputs, sample_weights: Tensor) -> Tensor:
        """Return the batch's regularized embeddings, as a leaf that collects their gradient."""
        ids, embeddings = self.compiled.get(_gather_regularized, _gather_regularized)(
            self.table.detach(),
            self.counts,
            inputs,
            self.noise_level,
            self.noise_multipliers,
            self.uniform_pool,
            self.normal_pool,
            self.dtype,
        )
        self.gathered = ids, embeddings.requires_grad_(self.table.requires_grad)
        return embeddings

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        if self.gathered is None:
            raise RuntimeError("There is no batch to step on. Call the estimator's partial_fit.")
        self.advance_schedule()
        self.apply_gradients()
        return loss

    def advance_schedule(self) -> None:
        """The host's part of a step: count it, and send the device what a callback has changed."""
        dense_group, table_group = self.param_groups
        schedule = dense_group["lr"], table_group["lr"], min(self.n_steps, _WARMUP_STEPS)
        if schedule != self._device_schedule:
            tensors = self.dense_lr, self.table_lr, self.warmup_step
            for tensor, value in zip(tensors, schedule, strict=True):
                tensor.fill_(value)
        dense_group["n_steps"] += 1
        self._device_schedule = *schedule[:2], min(self.n_steps, _WARMUP_STEPS)

    @torch.no_grad()
    def apply_gradients(self) -> None:
        """The device's part of a step."""
        assert self.gathered is not None
        (ids, embeddings), self.gathered = self.gathered, None
        weights = [weight for weight in self.dense_weights if weight.requires_grad]
        ids, embedding_gradients = self.group.reduce_gradients(
            [_ensure_gradient(weight) for weight in weights], ids, _ensure_gradient(embeddings)
        )
        self._step_dense(weights)
        if self.table.requires_grad:
            self.compiled.get(_step_embeddings, _step_embeddings)(
                self.table.detach(),
                self.accumulators,
                self.counts,
                ids,
                embedding_gradients,
                self.table_lr,
                self.param_groups[1]["l2"],
                self.gradient_scale,
                self.batch_fraction,
            )

    def _step_dense(self, weights: list[Tensor]) -> None:
        settings, by_multiplier = self.param_groups[0], dict[float, list[Tensor]]()
        for weight in weights:
            by_multiplier.setdefault(self.lr_multipliers.get(weight, 1), []).append(weight)
        scaled_lr = self.warmup_step.add_(1).clamp_(max=_WARMUP_STEPS) * self.dense_lr
        for multiplier, group in by_multiplier.items():
            states = [self.state[weight] or self._initialize_moments(weight) for weight in group]
            adamw(
                group,
                [_ensure_gradient(weight) for weight in group],
                exp_avgs=[state["exp_avg"] for state in states],
                exp_avg_sqs=[state["exp_avg_sq"] for state in states],
                max_exp_avg_sqs=[],
                state_steps=[state["step"] for state in states],
                lr=scaled_lr * (multiplier / _WARMUP_STEPS),
                beta1=settings["betas"][0],
                beta2=settings["betas"][1],
                eps=settings["eps"],
                weight_decay=settings["weight_decay"],
                fused=True,
                amsgrad=False,
                maximize=False,
            )
        for weight in self.sparse_weights:
            if weight.requires_grad:
                factor = self.soft_threshold * self.lr_multipliers.get(weight, 1) / _WARMUP_STEPS
                threshold = scaled_lr * self.relative_loss.square() * factor
                rms = weight.square().mean((1, 2), keepdim=True).sqrt_().add_(settings["eps"])
                weight.mul_((1 - threshold / rms).clamp_(min=0))

    def _initialize_moments(self, weight: Tensor) -> dict[str, Tensor]:
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        self.state[weight] = {"step": weight.new_zeros(()), **moments}
        return self.state[weight]


def _gather_regularized(
    table: Tensor,
    counts: Tensor,
    inputs: Inputs,
    noise_level: Tensor,
    noise_multipliers: Tensor | None,
    uniform_pool: RandomPool,
    normal_pool: RandomPool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return the ids after their random replacement, and their embeddings with noise."""
    n_fields = inputs.ids.shape[1]
    oov_ids = torch.arange(n_fields, device=table.device).expand_as(inputs.ids).flatten()
    if inputs.members is not None:
        oov_ids = torch.cat([oov_ids, inputs.members.slots % n_fields])
    ids = inputs.all_ids()
    counts = counts.index_select(0, ids)
    uniform = uniform_pool.draw_like(counts)
    is_dropped = (counts + _OOV_PSEUDO_COUNT).mul_(uniform) < _OOV_PSEUDO_COUNT
    ids = torch.where(is_dropped, oov_ids, ids)
    embeddings = table.index_select(0, ids)
    noise_scales = counts.add_(1).rsqrt_().mul_(noise_level)
    if noise_multipliers is not None:
        noise_scales.mul_(noise_multipliers.index_select(0, oov_ids))
    noise = normal_pool.draw_like(embeddings)
    embeddings.addcmul_(noise, noise_scales.unsqueeze(1), value=_EMBEDDING_NOISE)
    return ids, embeddings.to(dtype)


def _step_embeddings(
    table: Tensor,
    accumulators: Tensor,
    counts: Tensor,
    ids: Tensor,
    gradients: Tensor,
    lr: Tensor,
    l2: float,
    gradient_scale: int,
    batch_fraction: float,
) -> None:
    # Adagrad needs the square of each id's summed gradient, but summing by id needs a sort.
    # The squares times the id's expected uses in a batch bound it, with static shapes.
    gradients, counts = gradients.float(), counts.index_select(0, ids)
    expected_uses = (counts * batch_fraction).add_(1)
    squares = torch.linalg.vector_norm(gradients, dim=1).square_().mul_(expected_uses)
    squares.mul_(gradient_scale**2 / gradients.shape[1])
    accumulators.index_add_(0, ids, squares)
    step_sizes = accumulators.index_select(0, ids).rsqrt_().mul_(lr)
    updates = gradients.mul_((step_sizes * -gradient_scale).unsqueeze(1))
    if l2:  # an implicit (proximal) step, which cannot overshoot zero
        # With decay = step_size * l2 / count, the shrinkage is decay / (1 + expected_uses * decay).
        divisors = expected_uses.addcdiv_(counts, step_sizes, value=1 / l2)
        shrinkage = squares.sign_().div_(divisors)  # none for padding, which has no gradient
        updates.addcmul_(table.index_select(0, ids), shrinkage.unsqueeze(1), value=-1)
    table.index_add_(0, ids.long(), updates)  # which is several times slower with int32 ids


def _ensure_gradient(tensor: Tensor) -> Tensor:
    """A rank with an empty batch has no gradients, but must take the same step as the others."""
    if tensor.grad is None:
        tensor.grad = torch.zeros_like(tensor)
    return tensor.grad
