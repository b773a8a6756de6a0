"""A language model's last step, from hidden states to logits, taken apart from the rest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from relit.models.packing.probe import Mismatch, check_close


class VocabularyHead:
    """The output layer of a transformers model, and what the model does to logits after it.

    Tensors are looked up at each use, as moving or resizing a model replaces them.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model

    @property
    def projection(self) -> nn.Module:
        return self.model.get_output_embeddings()

    @property
    def size(self) -> int:
        projection: Any = self.projection
        return getattr(projection, "out_features", None) or self._setting("vocab_size")

    def __call__(self, hidden: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, vocabulary], in float32."""
        return self._finish(self.projection(hidden))

    def as_linear(self) -> tuple[Tensor, Tensor | None] | None:
        """The weight and bias, if the whole head is one plain linear map."""
        layer = self.projection
        if type(layer) is not nn.Linear or layer._forward_hooks or layer._forward_pre_hooks:
            return None
        if self._scale != 1 or self._setting("final_logit_softcapping"):
            return None
        bias, extra = layer.bias, self._extra_bias
        if extra is not None:
            return layer.weight, extra if bias is None else bias + extra
        return layer.weight, bias

    @contextmanager
    def bypassed(self) -> Iterator[list[Tensor]]:
        """Within this block the model projects no tokens; the list gets what it would have."""
        captured: list[Tensor] = []

        def capture(_: nn.Module, args: tuple) -> Tensor:
            captured.append(args[0])
            return args[0][:, :0]

        with self.projection.register_forward_pre_hook(capture):
            yield captured

    def check(self, stock_logits: Callable[[], Tensor]) -> None:
        """Raise unless this head gives the [batch, length, vocabulary] logits of a stock call."""
        with self.bypassed() as captured:
            stock_logits()
        expected = stock_logits()
        if len(captured) != 1 or captured[0].shape[:-1] != expected.shape[:-1]:
            raise Mismatch("its output layer does not run once on every token")
        check_close(self.model, self(captured[0].flatten(0, 1)), expected.flatten(0, 1))

        # A fresh model hides two things: its logits are too small for a cap to bend them, and a
        # trainable bias after the output layer is still zero.
        amplified: list[Tensor] = []

        def amplify(_: nn.Module, __: tuple, output: Tensor) -> Tensor:
            amplified.append(output / output.abs().max() * 100)
            torch.set_grad_enabled(True)  # for the rest of the model; no_grad() below ends it
            return amplified[0].clone()

        with torch.no_grad(), self.projection.register_forward_hook(amplify):
            expected = stock_logits()
        if expected.requires_grad:
            raise Mismatch("it has weights after its output layer")
        check_close(self.model, self._finish(amplified[0].flatten(0, 1)), expected.flatten(0, 1))

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        if self._extra_bias is not None:
            logits = logits + self._extra_bias
        if self._scale != 1:
            logits = logits * self._scale
        if cap := self._setting("final_logit_softcapping"):
            logits = torch.tanh(logits / cap) * cap
        return logits

    @property
    def _extra_bias(self) -> Tensor | None:
        bias = getattr(self.model, "final_logits_bias", None)  # BART's kin: [1, vocabulary]
        return None if bias is None else bias.flatten()

    @property
    def _scale(self) -> float:
        # Cohere multiplies, and Granite divides.
        return (self._setting("logit_scale") or 1) / (self._setting("logits_scaling") or 1)

    @cached_property
    def _decoder_config(self) -> Any:
        """Kept, as for an encoder-decoder transformers makes a deep copy at each call."""
        return self.model.config.get_text_config(decoder=True)

    def _setting(self, name: str) -> Any:
        return getattr(self._decoder_config, name, None)
