"""Prediction with all members in one pass, against each member's own module."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from tables import assert_same, make_click_table, make_small_dcn

from skctr import nn
from skctr._data.table import Table
from skctr._features.quantile_transform import MASKED_TRANSFORM
from skctr._inference.inputs import compute_logits, iterate_inputs
from skctr._inference.member_stack import group_into_stacks
from skctr.nn.stacking import StackedModel

N_ID_FIELDS, N_NUMBERS, N_RATES, DIM, N_OUTPUTS = 4, 3, 2, 4, 2


class CustomNetwork(torch.nn.Module):
    """Indexes its axes from the front, so it fails on a member axis."""

    def __init__(self, n_fields, dim, n_raw, n_outputs, hidden_layer_sizes):
        super().__init__()
        self.mlp = nn.MLP(dim, [*hidden_layer_sizes, n_outputs])

    def forward(self, fields, raw=None):
        return self.mlp(fields.sum(1))


def make_random_member(network_type, options, n_raw):
    embedding = nn.FieldEmbedding(
        20,
        N_ID_FIELDS,
        DIM,
        n_curves=N_NUMBERS - n_raw,
        n_shared=0 if n_raw else 1,
        n_rates=N_RATES,
        n_combinations=1,
        projected={1: 2, 3: 3},
        histories={3: 0, 2: 1},
    )
    shape = embedding.n_fields, DIM, n_raw, N_OUTPUTS
    network = network_type(*shape, hidden_layer_sizes=(8, 4), **options)
    splines = nn.Ramps({1: -1}, N_NUMBERS, 48, embedding.n_fields * DIM + n_raw, N_OUTPUTS)
    member = nn.FieldModel(embedding, [network], N_OUTPUTS, splines).double().eval()
    for weight in member.parameters():
        weight.data.normal_(std=0.2)
    return member


def make_random_inputs(n_rows, n_members, n_raw):
    numbers = torch.rand(n_rows, N_NUMBERS).double() * 47
    numbers[0] = torch.tensor([-1, 47, 0])
    numbers[-1, 2] = 0 if n_raw else torch.inf
    rates = torch.rand(n_rows, N_ID_FIELDS + 1, n_members * N_RATES).double() * 11
    rates[0, 0], rates[0, 1] = 0, 11
    slots = torch.randint(n_rows * N_ID_FIELDS, (3 * n_rows,)).sort().values
    bags = nn.Members(torch.randint(20, slots.shape), slots, torch.rand(slots.shape).double())
    ids, dense = torch.randint(20, (n_rows, N_ID_FIELDS)), torch.randn(n_rows, 5).double()
    return nn.Inputs(ids, numbers, rates, bags, dense)


@pytest.mark.parametrize(("n_members", "n_rows", "n_raw"), [(1, 5, 0), (3, 5, 3), (2, 1, 0)])
@pytest.mark.parametrize(
    ("network_type", "options"),
    [
        (nn.DCN, {"cross_rank": 3, "dropout": 0.5}),
        (nn.DCN, {"cross_type": "gated", "structure": "stacked", "batch_norm": True}),
        (nn.DCN, {"cross_type": "vector"}),
        (nn.DCN, {"n_experts": 2}),
        (nn.DCN, {"n_cross_layers": 0}),
        (nn.XDeepFM, {"cin_layer_sizes": (32, 4)}),
        (CustomNetwork, {}),
    ],
)
@torch.no_grad()
def test_stacked_model_matches_members(network_type, options, n_members, n_rows, n_raw):
    torch.manual_seed(0)
    members = [make_random_member(network_type, options, n_raw) for _ in range(n_members)]
    inputs = make_random_inputs(n_rows, n_members, n_raw)
    expected = [
        member(inputs._replace(rates=rates))
        for member, rates in zip(members, inputs.rates.split(N_RATES, dim=2), strict=True)
    ]
    torch.testing.assert_close(StackedModel(members)(inputs), torch.cat(expected, dim=1))


@pytest.fixture(scope="module")
def fitted():
    X, y = make_click_table(1500)
    return make_small_dcn(n_estimators=3, max_epochs=1).fit(X, y), X[:50]


def test_small_and_large_batches_match_each_members_own_module(fitted):
    model, X = fitted[0], make_click_table(3000, seed=1)[0]
    rows = model._predictor.lookup.index_rows(Table(X))
    logits = [
        compute_logits(
            m.module, iterate_inputs(m.encoder.encode(rows), len(X), m.module.bias.device)
        )
        for m in model._model.members
    ]
    expected = torch.stack(logits).sigmoid().numpy()
    assert_same(model.predict_members(X)[..., 1:], expected)
    assert_same(model.predict_members(X[:5])[..., 1:], expected[:, :5])


def test_few_rows_leave_the_thread_count_unchanged(fitted):
    model, X = fitted
    torch.set_num_threads(2)
    try:
        model.predict_proba(X[:1])
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_members_form_one_stack_unless_their_encoders_differ(fitted):
    members = fitted[0]._model.members
    assert list(map(len, group_into_stacks(members))) == [3]
    encoder = members[2].encoder
    encoder = replace(encoder, transforms=[MASKED_TRANSFORM, *encoder.transforms[1:]])
    groups = group_into_stacks([*members[:2], replace(members[2], encoder=encoder)])
    assert list(map(len, groups)) == [2, 1]


def test_prediction_follows_weights_that_are_changed_through_net(fitted):
    model, X = copy.deepcopy(fitted)
    expected = model.predict_proba(X)
    weight = model.net_.module_.networks[0].mlp_head.weight
    assert_same(model.predict_proba(X), expected)
    weight.data.neg_()
    assert np.abs(model.predict_proba(X) - expected).max() > 1e-4
    weight.data.neg_()
    assert_same(model.predict_proba(X), expected)
