"""``RowWiseOptimizer``: its steps against reference implementations, and its state dict."""

import copy

import numpy as np
import pytest
import torch

from skctr._training.optimizer import RowWiseOptimizer
from skctr.nn import DCN, FieldEmbedding, FieldModel, Inputs

COUNTS = torch.tensor([3.0, 3, 40, 1, 7, 900])
INPUTS = Inputs(torch.tensor([[2, 4], [2, 5], [3, 5], [2, 5]]), torch.zeros(4, 0))
LR, EMBEDDING_LR, BATCH_SIZE, BATCH_FRACTION = 0.01, 0.2, 4, 0.05


def make_module_and_optimizer(l2=2.0):
    torch.manual_seed(0)
    module = FieldModel(FieldEmbedding(6, 2, 3), [DCN(2, 3, hidden_layer_sizes=(4,))])
    module.embedding.table.data.normal_()
    optimizer = RowWiseOptimizer(
        module,
        COUNTS,
        accumulators=torch.ones(6),
        lr=LR,
        embedding_lr=EMBEDDING_LR,
        l2=l2,
        batch_size=BATCH_SIZE,
        batch_fraction=BATCH_FRACTION,
        seed=0,
    )
    return module, optimizer


def run_backward_pass(module, optimizer):
    """Return the gathered ids, and the gradients of the summed loss for their embeddings."""
    optimizer.zero_grad()
    embeddings = optimizer.gather_embeddings(INPUTS, torch.ones(BATCH_SIZE))
    module(INPUTS, embeddings).square().mean().backward()
    return optimizer.gathered[0].tolist(), BATCH_SIZE * embeddings.grad.numpy()


def run_step(module, optimizer):
    run_backward_pass(module, optimizer)
    optimizer.step()


@pytest.mark.parametrize("l2", [0.0, 2.0, 1e6])
def test_embedding_step_matches_adagrad_with_proximal_l2(l2):
    module, optimizer = make_module_and_optimizer(l2)
    table, accumulators = module.embedding.table.detach().numpy().astype(float), np.ones(6)
    counts = COUNTS.numpy().astype(float)
    expected_uses = 1 + BATCH_FRACTION * counts
    for _ in range(3):
        ids, gradients = run_backward_pass(module, optimizer)
        previous_table = table.copy()
        for i, gradient in zip(ids, gradients, strict=True):
            accumulators[i] += expected_uses[i] * np.mean(gradient**2)
        for i, gradient in zip(ids, gradients, strict=True):
            step_size = EMBEDDING_LR / accumulators[i] ** 0.5
            decay = step_size * l2 / counts[i]
            shrinkage = decay / (1 + decay * expected_uses[i])
            table[i] -= step_size * gradient + shrinkage * previous_table[i]
        optimizer.step()
        np.testing.assert_allclose(optimizer.accumulators, accumulators, rtol=1e-4)
        np.testing.assert_allclose(module.embedding.table.detach(), table, atol=1e-5)


def test_dense_step_matches_adamw_with_linear_warmup():
    module, optimizer = make_module_and_optimizer()
    expected_weights = [weight.detach().clone() for weight in optimizer.dense_weights]
    reference = torch.optim.AdamW(expected_weights, weight_decay=0.01)
    for step in range(1, 14):
        run_backward_pass(module, optimizer)
        for expected_weight, weight in zip(expected_weights, optimizer.dense_weights, strict=True):
            expected_weight.grad = weight.grad.clone()
        reference.param_groups[0]["lr"] = LR * min(1, step / 10)
        reference.step()
        optimizer.step()
    torch.testing.assert_close(optimizer.dense_weights, expected_weights)


def test_oov_replacement_and_noise_decrease_with_id_count():
    module, optimizer = make_module_and_optimizer()
    inputs = Inputs(torch.tensor([[3, 4]]).expand(20_000, 2), torch.zeros(20_000, 0))
    embeddings = optimizer.gather_embeddings(inputs, torch.ones(20_000)).detach()
    ids = optimizer.gathered[0]
    for field, (index, count) in enumerate([(3, 1), (4, 7)]):
        oov_fraction = (ids[field::2] == field).float().mean()
        assert oov_fraction == pytest.approx(0.5 / (0.5 + count), abs=0.01)
        noise = embeddings[ids == index] - module.embedding.table.detach()[index]
        assert noise.std() == pytest.approx(0.5 / (1 + count) ** 0.5, rel=0.03)


def test_optimizer_restored_from_state_dict_takes_an_identical_step(tmp_path):
    module, optimizer = make_module_and_optimizer()
    for _ in range(3):
        run_step(module, optimizer)
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    restored_module, restored_optimizer = make_module_and_optimizer()
    restored_module.load_state_dict(module.state_dict())
    restored_optimizer.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    restored_optimizer.normal_pool = copy.deepcopy(optimizer.normal_pool)
    restored_optimizer.uniform_pool = copy.deepcopy(optimizer.uniform_pool)
    run_step(module, optimizer)
    run_step(restored_module, restored_optimizer)
    torch.testing.assert_close(restored_module.state_dict(), module.state_dict(), rtol=0, atol=0)
