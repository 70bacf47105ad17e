"""The outputs and gradients of every layer match a naive reference implementation."""

import itertools

import pytest
import torch

from skctr import nn
from skctr.nn import products
from skctr.nn.history import HistoryPooling
from skctr.nn.linear import linear


@pytest.fixture(autouse=True)
def _use_seeded_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def assert_outputs_and_gradients_match(module, compute_expected, *inputs):
    with torch.no_grad():
        for weight in module.parameters():
            weight.normal_(std=0.4)
    leaves = [x.requires_grad_() for x in inputs if isinstance(x, torch.Tensor)]
    leaves += module.parameters()
    actual, expected = module(*inputs), compute_expected(*inputs)
    torch.testing.assert_close(actual, expected)
    grad_output = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, leaves, grad_output) for output in (actual, expected)]
    torch.testing.assert_close(*gradients)


def get_weight_and_bias(projection):
    if isinstance(projection, torch.nn.Sequential):
        return projection[1].weight @ projection[0].weight, projection[1].bias
    return projection.weight, projection.bias


def apply_naive_cross(cross, x0):
    x = x0
    if isinstance(cross, nn.VectorCrossNetwork):
        for w, b in zip(cross.weight, cross.bias, strict=True):
            x = x0 * x.dot(w) + b + x
        return x
    for layer in cross:
        if isinstance(layer, nn.ExpertCrossLayer):
            n_experts = len(layer.mix)
            experts = zip(
                (layer.gate.weight @ x).softmax(0),
                layer.up.weight.chunk(n_experts, 1),
                layer.mix,
                layer.down.weight.chunk(n_experts),
                strict=True,
            )
            x = x + sum(
                gate * x0 * (U @ (C @ (V @ x).tanh()).tanh() + layer.up.bias)
                for gate, U, C, V in experts
            )
        else:
            W, b = get_weight_and_bias(layer.project)
            gate = 1 if layer.gate is None else (get_weight_and_bias(layer.gate)[0] @ x).sigmoid()
            x = x0 * (W @ x + b) * gate + x
    return x


def apply_naive_mlp(mlp, x):
    for layer in [module for module in mlp if isinstance(module, torch.nn.Linear)]:
        x = (layer.weight @ x + layer.bias).relu()
    return x


def apply_naive_cin(cin, fields, relu, split_half):
    hidden, output = fields.unbind(1), 0
    for k, (W, head) in enumerate(zip(cin.weights, cin.heads, strict=True)):
        pairs = list(itertools.product(range(len(hidden)), range(fields.shape[1])))
        maps = [sum(w[i, j] * hidden[i] * fields[:, j] for i, j in pairs) for w in W]
        hidden = pooled = [feature_map.relu() for feature_map in maps] if relu else maps
        if split_half and k < len(cin.weights) - 1:
            hidden, pooled = hidden[: len(W) // 2], hidden[len(W) // 2 :]
        output = output + torch.stack(pooled, 1).sum(2) @ head.T
    return output


@pytest.mark.parametrize("structure", ["parallel", "stacked"])
@pytest.mark.parametrize(
    "options",
    [
        {"cross_type": "vector"},
        {"cross_type": "matrix"},
        {"cross_type": "matrix", "cross_rank": 2},
        {"cross_type": "matrix", "cross_rank": 2, "n_experts": 3},
        {"cross_type": "gated"},
        {"cross_type": "gated", "cross_rank": 2},
    ],
)
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_dcn_matches_reference(options, structure, n_outputs):
    sizes = {"n_cross_layers": 3, "hidden_layer_sizes": (5, 4)}
    model = nn.DCN(3, 2, 1, n_outputs, structure=structure, **sizes, **options)

    def compute_expected(fields, raw):
        rows = []
        for x0 in torch.cat([fields.flatten(1), raw], dim=1):
            cross_output = apply_naive_cross(model.cross, x0)
            if structure == "stacked":
                rows.append(model.mlp_head.weight @ apply_naive_mlp(model.mlp, cross_output))
            else:
                head = torch.cat([model.cross_head.weight, model.mlp_head.weight], dim=1)
                rows.append(head @ torch.cat([cross_output, apply_naive_mlp(model.mlp, x0)]))
        return torch.stack(rows)

    assert_outputs_and_gradients_match(
        model, compute_expected, torch.randn(6, 3, 2), torch.randn(6, 1)
    )


@pytest.mark.parametrize("split_half", [False, True])
@pytest.mark.parametrize("activation", ["identity", "relu"])
@pytest.mark.parametrize("sizes", [(3,), (2, 3), (11, 2), (3, 5, 2), (2, 3, 2, 2)])
@pytest.mark.parametrize(
    ("n_fields", "n_outputs", "batch_size"), [(1, 1, 3), (3, 1, 300), (4, 3, 300), (4, 1, 300)]
)
def test_cin_matches_reference(
    sizes, activation, split_half, n_fields, n_outputs, batch_size, monkeypatch
):
    monkeypatch.setattr(
        products, "_CHUNK_ELEMENTS_PER_THREAD", 1
    )  # several chunks, the last one partial
    cin = nn.CIN(n_fields, sizes, activation, split_half, n_outputs)
    assert_outputs_and_gradients_match(
        cin,
        lambda x: apply_naive_cin(cin, x, activation == "relu", split_half),
        torch.randn(batch_size, n_fields, 2),
    )


def test_cubic_form_supports_multiple_outputs():
    weight, x = torch.randn(2, 4, 4, 4, requires_grad=True), torch.randn(4, 5, requires_grad=True)
    torch.testing.assert_close(
        products.compute_cubic_form(weight, x), torch.einsum("cijk,in,jn,kn->cn", weight, x, x, x)
    )
    assert torch.autograd.gradcheck(products.compute_cubic_form, (weight, x))


def test_cin_inference_cache_is_invalidated_by_weight_updates():
    cin, x = nn.CIN(3, (16, 4), n_outputs=2).double().eval(), torch.randn(5, 3, 2).double()
    updates = [
        lambda: None,
        lambda: cin.weights[0].mul_(2),
        lambda: cin.load_state_dict(nn.CIN(3, (16, 4), n_outputs=2).state_dict()),
        lambda: cin.eval().heads[1].data.add_(1),
    ]
    with torch.no_grad():
        for update in updates:
            update()
            torch.testing.assert_close(cin(x), apply_naive_cin(cin, x, False, False))
            assert cin._cache is not None


def test_xdeepfm_excludes_raw_features_from_cin():
    model = nn.XDeepFM(3, 2, 2, cin_layer_sizes=(4, 3), hidden_layer_sizes=(5,))

    def compute_expected(fields, raw):
        rows = [
            model.first_order.weight @ x + model.mlp_head.weight @ apply_naive_mlp(model.mlp, x)
            for x in torch.cat([fields.flatten(1), raw], dim=1)
        ]
        return torch.stack(rows) + apply_naive_cin(model.cin, fields, False, False)

    assert_outputs_and_gradients_match(
        model, compute_expected, torch.randn(6, 3, 2), torch.randn(6, 2)
    )


def test_field_embedding_sums_feature_encodings():
    embedding = nn.FieldEmbedding(
        9, 2, 3, n_curves=2, n_shared=1, n_knots=4, n_rates=2, n_combinations=1, n_rate_knots=3
    )
    inputs = nn.Inputs(
        ids=torch.tensor([[2, 5], [0, 8]]),
        numbers=torch.tensor([[-1, 2.25], [0, 3]]),
        rates=torch.rand(2, 3, 2) * 2,
        members=nn.Members(torch.tensor([6, 7]), torch.tensor([3, 3]), torch.tensor([0.25, 0.75])),
    )

    def interpolate(increments, knot_index):
        knot_embeddings = [
            -increments.sum(0) / 2
        ]  # the embedding of a missing value, then of every knot
        for increment in increments:
            knot_embeddings.append(knot_embeddings[-1] + increment)
        lower = min(int(knot_index + 1), len(knot_embeddings) - 2)
        return torch.lerp(
            knot_embeddings[lower], knot_embeddings[lower + 1], knot_index + 1 - lower
        )

    def compute_expected(inputs):
        output = torch.zeros(2, 4, 3)
        for row, field in itertools.product(range(2), range(3)):
            if field < 2:
                output[row, field] += interpolate(
                    embedding.curves.increments[field], inputs.numbers[row, field]
                )
                output[row, 1 + field] += embedding.table[inputs.ids[row, field]]
            for increments, encoding in zip(
                embedding.rates.increments[field].chunk(2), inputs.rates[row, field], strict=True
            ):
                output[row, 1 + field] += interpolate(increments, encoding)
        output[1, 2] += 0.25 * embedding.table[6] + 0.75 * embedding.table[7]
        return output

    assert_outputs_and_gradients_match(embedding, compute_expected, inputs)


def test_pooling_has_no_state_and_is_replaceable():
    class IgnoreEntries(torch.nn.Module):
        def forward(self, slot_embeddings, entry_embeddings, slots, weights):
            return slot_embeddings

    embedding = nn.FieldEmbedding(4, 1)
    members = nn.Members(torch.tensor([2, 3]), torch.tensor([1, 1]), torch.ones(2))
    inputs = nn.Inputs(torch.tensor([[0], [1]]), torch.empty(2, 0), members=members)
    assert list(embedding.state_dict()) == ["table"]
    embedding.pooling = IgnoreEntries()
    assert torch.equal(embedding(inputs), embedding.table[inputs.ids])


def test_onednn_linear_matches_matmul():
    x, weight, bias = (torch.randn(shape).float() for shape in [(300, 90), (100, 90), (100,)])
    with torch.no_grad():
        torch.testing.assert_close(linear(x, weight, bias), x @ weight.T + bias, atol=1e-4, rtol=0)


def test_dropout_preserves_mean_and_resamples_mask():
    dropout, x = nn.MLP(1, [1], dropout=0.25)[-1], torch.ones(200, 100)
    first, second = dropout(x), dropout(x)
    assert (first == 0).double().mean() == pytest.approx(0.25, abs=0.02)
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert not torch.equal(first, second)
    assert torch.equal(dropout.eval()(x), x)


def test_history_pooling_matches_a_naive_loop():
    torch.manual_seed(0)
    pooling = HistoryPooling({2: 0, 3: 1}, dim=5)  # field 4 is a bag
    for parameter in pooling.parameters():
        parameter.data.normal_()
    fields, entries = torch.randn(3, 5, 5), torch.randn(20, 5)
    slots, weights = torch.tensor([2, 3, 4, 7, 14]).repeat_interleave(4), torch.rand(20)
    expected = fields.clone()
    expected_products = torch.zeros(3, 2, 5)
    for slot in slots.unique().tolist():
        (row, field), in_slot = divmod(slot, 5), slots == slot
        if field == 4:
            expected[row, field] += weights[in_slot] @ entries[in_slot]
            continue
        candidate = 4 * fields[row, field - 2]
        similarities = 4 * (entries[in_slot] @ (candidate * pooling.scales[field - 2]) / 4).tanh()
        attention = weights[in_slot] ** pooling.exponents[field - 2] * similarities.exp()
        pooled = attention @ entries[in_slot] / (0.5 + attention.sum())
        expected[row, field] += pooled
        expected_products[row, field - 2] = candidate * pooled
    actual = pooling(fields, entries, slots, weights)
    torch.testing.assert_close(actual, (expected, expected_products))
