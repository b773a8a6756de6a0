import pytest
import torch
from torch.nn.functional import cross_entropy

from relit.models.packing.span_loss import span_loss
from relit.models.packing.token_losses import ScoredTokens


def test_span_loss_worked_number_whatever_the_padding():
    logits = torch.tensor([[2.0, 0, 0, 50, torch.nan]])
    assert span_loss(logits, torch.tensor([0]), [3], 0.1).item() == pytest.approx(0.3729, abs=5e-5)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_span_loss_equals_torch_on_each_row_alone(smoothing, dtype):
    torch.manual_seed(0)
    logits = torch.randn(3, 9).to(dtype).requires_grad_()
    lengths, targets = [7, 1, 4], torch.tensor([6, 0, 2])
    expected = torch.stack(
        [
            cross_entropy(row[:length].float(), target, label_smoothing=smoothing)
            for row, length, target in zip(logits, lengths, targets, strict=True)
        ]
    )
    actual = span_loss(logits, targets, lengths, smoothing)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logits) for x in (actual, expected)))


def test_token_loss_worked_number():
    scored = ScoredTokens(torch.tensor([[2.0, 0, 0]]), torch.tensor([0]), [1], head=None)
    assert scored.loss(0.1).item() == pytest.approx(0.3729, abs=5e-5)


def test_ties_and_nan_do_not_count_as_first_choices():
    logits = torch.tensor([[1.0, 1, 1], [1, 1, 1], [0, 5, 5], [torch.nan] * 3])
    scored = ScoredTokens(logits, torch.tensor([0, 2, 2, 0]), [4], head=None)
    assert scored.scores().rank.tolist() == [1, 3, 2, 4]
