"""Cross-entropy and ranks over a vocabulary, a few tokens at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint
from transformers.utils import ModelOutput

from relit.models.cpu.kernels import add_product, contiguous, linear
from relit.models.packing.attention import compute_dtype
from relit.models.packing.vocabulary_head import VocabularyHead
from relit.models.routing import Router

# Logits held at once: 32 MB on a CPU, and 256 MB where launching kernels costs more.
_CPU_CHUNK_LOGITS = 2**23
_GPU_CHUNK_LOGITS = 2**26
# With fewer, the time goes on reading the weights again for each chunk.
_MIN_CHUNK_TOKENS = 128


class TokenScores(NamedTuple):
    """One value for each scored token: [tokens].

    Attributes:
        nll: Negative log-likelihood of the target, in nats and float32.
        loss: The same with label smoothing.
        rank: 1 where the target is the model's first choice. Ties go to the lower id, as in argmax.
    """

    nll: Tensor
    loss: Tensor
    rank: Tensor


@dataclass
class ScoredTokens:
    """The tokens that a batch is scored on, example after example, and the states predicting them.

    Attributes:
        hidden: [tokens, width], the input of `head`.
        targets: [tokens].
        counts: Tokens of each example, on the host: `values.split(counts)` is per example.
        head: None for a model whose head cannot run apart from it; `hidden` is then its logits.
        router: For a mixture of experts that asks for its auxiliary loss.
        router_logits: The input of `router.loss`: [all real tokens, layers, experts].
        encoded: In evaluation, an encoder's output for each source, for generation to go on from.
    """

    hidden: Tensor
    targets: Tensor
    counts: list[int]
    head: VocabularyHead | None
    router: Router | None = None
    router_logits: Tensor | None = None
    encoded: list[ModelOutput] | None = None

    def loss(self, label_smoothing: float = 0.0) -> Tensor:
        """Cross-entropy summed over the tokens: a float32 scalar. Divide by `sum(counts)`.

        Call it under the same autocast as the model. With no tokens it is a zero that still
        reaches every weight, as DDP requires.
        """

        def chunk_loss(hidden: Tensor, targets: Tensor) -> Tensor:
            log_probs = self._logits(hidden).log_softmax(dim=1)
            return _token_losses(log_probs, targets, label_smoothing).sum()

        if self.head is None or not torch.is_grad_enabled():
            return torch.stack([chunk_loss(*chunk) for chunk in self._chunks()]).sum()
        parameters = self.head.as_linear()
        # float16 gradients would underflow without the loss scale, which only backward knows.
        if parameters is not None and compute_dtype(parameters[0]) != torch.float16:
            return _LinearCrossEntropy.apply(
                self.hidden, *parameters, self.targets, label_smoothing, self._chunk_tokens()
            )
        losses = [checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in self._chunks()]
        return torch.stack(losses).sum()

    @torch.no_grad()
    def scores(self, label_smoothing: float = 0.0) -> TokenScores:
        """What evaluation needs of each token, without gradients."""
        parts = [self._score_chunk(*chunk, label_smoothing) for chunk in self._chunks()]
        return TokenScores(*(torch.cat(values) for values in zip(*parts, strict=True)))

    @torch.no_grad()
    def losses(self, label_smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        """The `nll` and `loss` of `scores`, without the passes over the logits that ranks take."""
        nll, loss = [], []
        for hidden, targets in self._chunks():
            log_probs = self._logits(hidden).log_softmax(dim=1)
            nll.append(_token_losses(log_probs, targets, 0.0))
            loss.append(_token_losses(log_probs, targets, label_smoothing))
        return _joined(nll), _joined(loss)

    @torch.no_grad()
    def choices(self) -> Tensor:
        """The model's first choice for each token: [tokens]."""
        return torch.cat([self._logits(hidden).argmax(dim=1) for hidden, _ in self._chunks()])

    def _score_chunk(self, hidden: Tensor, targets: Tensor, smoothing: float) -> TokenScores:
        logits = self._logits(hidden)
        own = logits.gather(1, targets[:, None])
        lower_id = torch.arange(logits.shape[1], device=logits.device) < targets[:, None]
        # Counting those behind puts a target last, not first, if its logits are NaN.
        behind = torch.where(lower_id, logits < own, logits <= own).sum(dim=1, dtype=torch.int32)
        log_probs = logits.log_softmax(dim=1)
        return TokenScores(
            nll=_token_losses(log_probs, targets, 0.0),
            loss=_token_losses(log_probs, targets, smoothing),
            rank=logits.shape[1] + 1 - behind.long(),
        )

    def _logits(self, hidden: Tensor) -> Tensor:
        return hidden.float() if self.head is None else self.head(hidden)

    def _chunk_tokens(self) -> int:
        vocabulary = self.hidden.shape[1] if self.head is None else self.head.size
        logits = _CPU_CHUNK_LOGITS if self.hidden.is_cpu else _GPU_CHUNK_LOGITS
        return max(_MIN_CHUNK_TOKENS, logits // vocabulary)

    def _chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        size = self._chunk_tokens()
        return zip(self.hidden.split(size), self.targets.split(size), strict=True)


def _token_losses(log_probs: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    nll = -log_probs.gather(1, targets[:, None]).squeeze(1)
    return (1 - smoothing) * nll - smoothing * log_probs.mean(dim=1) if smoothing else nll


# A small batch is one chunk, and then needs neither operator.
def _split(tokens: Tensor, size: int) -> Sequence[Tensor]:
    return [tokens] if len(tokens) <= size else tokens.split(size)


def _joined(chunks: list[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so none are kept or redone.

    torch's `linear_cross_entropy` does the same, but torch 2.11 does not have it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        smoothing: float,
        chunk_tokens: int,
    ) -> Tensor:
        for_hidden, for_weight, for_bias = ctx.needs_input_grad[:3]
        dtype = compute_dtype(weight)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        # Sums over chunks stay in float32; autograd casts each gradient to its input's type.
        losses, hidden_grads, weight_grad, bias_grad = [], [], None, None
        for states, wanted in zip(
            _split(hidden, chunk_tokens), _split(targets, chunk_tokens), strict=True
        ):
            log_probs = linear(states, weight, bias).log_softmax(1, dtype=torch.float32)
            losses.append(_token_losses(log_probs, wanted, smoothing))

            # d loss / d logits = softmax - smoothed one-hot: [chunk, vocabulary].
            grad = log_probs.exp_()
            if smoothing:
                grad -= smoothing / len(weight)
            grad.scatter_add_(1, wanted[:, None], grad.new_full((len(grad), 1), smoothing - 1))
            if for_bias:
                bias_grad = grad.sum(dim=0) if bias_grad is None else bias_grad + grad.sum(dim=0)
            grad = grad.to(dtype)
            if for_hidden:
                hidden_grads.append(linear(grad, weight.T))
            if for_weight:
                weight_grad = add_product(weight_grad, grad, states)
            del log_probs, grad  # before the next chunk's are made
        hidden_grad = _joined(hidden_grads).float() if for_hidden else None
        weight_grad = None if weight_grad is None else contiguous(weight_grad)
        ctx.save_for_backward(hidden_grad, weight_grad, bias_grad)
        return _joined(losses).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = (None if grad is None else grad * loss_grad for grad in ctx.saved_tensors)
        return (*grads, None, None, None)
