"""The exponential moving average (EMA) of the weights."""

import numpy as np
import pytest
import torch

from skctr._training.weight_average import WeightAverage
from skctr.nn import DCN, FieldEmbedding, FieldModel


@pytest.fixture
def module():
    return FieldModel(FieldEmbedding(6, 2, 3), [DCN(2, 3, hidden_layer_sizes=(4,))])


def test_strided_updates_equal_a_per_step_ema_of_the_snapshots(module):
    average = WeightAverage(module, n_steps=20, batch_size=100)
    biases, steps = np.random.default_rng(0).normal(size=31), range(1, 31)
    for step in steps:
        module.bias.data.fill_(biases[step])
        average.update(step, force=step == 30)
    snapshot_steps = [*range(4, 30, 4), 30]
    next_snapshots = [biases[min(s for s in snapshot_steps if s >= step)] for step in steps]
    expected = np.average(next_snapshots, weights=np.exp(np.array(steps) / 20))
    average.swap_in()
    assert module.bias.item() == pytest.approx(expected, rel=1e-5)
    average.restore()
    assert module.bias.item() == pytest.approx(biases[30])


def test_restore_keeps_weights_that_a_callback_changed_or_froze(module):
    average = WeightAverage(module, n_steps=20, batch_size=100)
    for weight in module.parameters():
        weight.data.fill_(2)
    average.update(4)
    for weight in module.parameters():
        weight.data.fill_(3)
    average.swap_in()
    average.clone_for_callbacks()
    changed, frozen = module.bias, module.embedding.table
    untouched = module.networks[0].mlp_head.weight
    torch.nn.init.constant_(changed, 7)
    frozen.requires_grad_(False)
    average.restore()
    assert [weight.flatten()[0].item() for weight in (changed, frozen, untouched)] == [7, 2, 3]
