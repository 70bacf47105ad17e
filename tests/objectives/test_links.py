"""The inverse and the derivative of each link."""

import pytest
import torch

from skctr._objectives import links

LINKS = [
    pytest.param(links.BinaryLink(), 1, id="binary"),
    pytest.param(links.SoftmaxLink(), 4, id="softmax"),
    pytest.param(links.SigmoidLink(), 3, id="sigmoid"),
    pytest.param(links.IdentityLink(), 1, id="identity"),
    pytest.param(links.LogLink(gain=0.3), 1, id="log"),
    pytest.param(links.LogitLink(gain=0.3, center=-2.0), 1, id="logit"),
]


def sample_logits(n_outputs):
    generator = torch.Generator().manual_seed(0)
    return 3 * torch.randn(50, n_outputs, dtype=torch.float64, generator=generator)


@pytest.mark.parametrize(("link", "n_outputs"), LINKS)
def test_to_logits_inverts_to_predictions(link, n_outputs):
    logits = sample_logits(n_outputs)
    # Softmax determines its logits only up to a constant in each row.
    expected = logits.log_softmax(1) if isinstance(link, links.SoftmaxLink) else logits
    torch.testing.assert_close(link.to_logits(link.to_predictions(logits)), expected)


@pytest.mark.parametrize(("link", "n_outputs"), LINKS)
def test_derivative_matches_autograd(link, n_outputs):
    logits = sample_logits(n_outputs).requires_grad_()
    predictions = link.to_predictions(logits)
    derivatives = link.compute_derivative(predictions)
    for output in range(-n_outputs, 0):  # a binary link's logit belongs to the last prediction
        (gradients,) = torch.autograd.grad(predictions[:, output].sum(), logits, retain_graph=True)
        torch.testing.assert_close(derivatives[:, output], gradients[:, output])
