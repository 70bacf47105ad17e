import pytest
import torch

from skctr.nn import CIN
from skctr.ranking._blocks import Block
from skctr.ranking._field_terms import FieldTerms


@pytest.mark.parametrize("pair_fields", [[], [6], [5, 1, 6, 3]])
@pytest.mark.parametrize(("n_outputs", "split_half"), [(1, False), (3, True)])
def test_the_expanded_polynomial_equals_the_layers_of_a_cin(pair_fields, n_outputs, split_half):
    torch.manual_seed(0)
    cin = CIN(7, (48, 6), split_half=split_half, n_outputs=n_outputs).double().eval()
    users, items = torch.randn(17, 7, 2).double(), torch.randn(20, 7, 2).double()
    users[:, 3:], items[:, :2], items[:, 5:] = 0, 0, 0
    pairs = torch.randn(17, 18, len(pair_fields), 2).double()
    fields = FieldTerms(users, items, pair_fields).make_fields(
        Block(slice(0, 17), slice(2, 20)), pairs
    )
    with torch.no_grad():
        outputs = cin(fields)
        assert "plain" not in vars(fields)
        expected = cin._forward_layerwise(fields.plain.transpose(0, 1).flatten(1))
    torch.testing.assert_close(outputs, expected.unflatten(1, (-1, 2)).sum(2).T)
