"""Teacher forcing with no work on padding, and no [tokens, vocabulary] logits held whole.

    decoder = UnpaddedDecoder(model)                 # once
    scored = decoder(input_ids, lengths)             # each batch
    loss_sum, count = scored.loss(0.1), sum(scored.counts)
    nll, loss, rank = scored.scores()

Both classes are plain picklable objects. Their first call checks, against the model's own logits,
that packing is right and that its head can run apart from it; where not, they take a slower way
and the "relit" logger says so. Between calls the model is unchanged, so `generate` works as ever.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from relit import RelitError
from relit.models.packing.layout import PaddedRows, to_device
from relit.models.packing.mode import packed_inputs, packing_mode
from relit.models.packing.probe import probe_rows
from relit.models.packing.runner import Strategy, Unpadded, describe_failure, named_output
from relit.models.packing.token_losses import ScoredTokens
from relit.models.packing.vocabulary_head import VocabularyHead
from relit.models.routing import Router
from relit.runtime.log import log


class _UnpaddedLanguageModel(Unpadded):
    """Stops a model short of its head, if that is possible."""

    def __init__(self, model: nn.Module, packing: bool = True) -> None:
        super().__init__(model, packing)
        self.head: VocabularyHead | None = None
        self.router: Router | None = None

    @abstractmethod
    def _call_packed(self, sides: Sequence[PaddedRows]) -> Any:
        """The model's result for one packed row."""

    @abstractmethod
    def _call_padded(self, sides: Sequence[PaddedRows]) -> Any:
        """The stock model's result."""

    def _forward_packed(self, sides: Sequence[PaddedRows]) -> tuple[Tensor, ...]:
        return tuple(x.squeeze(0) for x in self._outputs(partial(self._call_packed, sides)))

    def _forward_padded(self, sides: Sequence[PaddedRows]) -> tuple[Tensor, ...]:
        return self._outputs(partial(self._call_padded, sides))

    def _outputs(self, call: Callable[[], Any]) -> tuple[Tensor, ...]:
        """The head's inputs, and a router's logits if there is one: [batch, length, ...]."""
        if self.head is None:
            result = call()
            hidden = named_output(result, "logits")
        else:
            with self.head.bypassed() as captured:
                result = call()
            hidden = captured[0]
        if self.router is None:
            return (hidden,)
        return hidden, self.router.logits(result).unflatten(0, hidden.shape[:2])

    def _final(self, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return outputs[:1] if self.head is None else (self.head(outputs[0]),)

    def _choose_strategy(self, like: Sequence[PaddedRows]) -> Strategy:
        self.head = None
        example = [side.select([0]) for side in probe_rows(self.model, like)]
        head = VocabularyHead(self.model)
        try:
            head.check(lambda: named_output(self._call_padded(example), "logits"))
            self.head = head
        except Exception as error:
            log.warning(
                "%s cannot run apart from its output layer (%s), so a batch's logits are held "
                "whole. Results are right, but take more memory.",
                type(self.model).__name__,
                describe_failure(error),
            )
        return super()._choose_strategy(like)


class UnpaddedDecoder(_UnpaddedLanguageModel):
    """Next-token prediction by a decoder-only model, such as GPT-2 or Llama.

    Args:
        model: Called with `input_ids` and, if it takes them, `attention_mask` and `use_cache`.
            Its result has `logits`.
        packing: False never packs.
    """

    def __init__(self, model: nn.Module, packing: bool = True) -> None:
        super().__init__(model, packing)
        self.router = Router.of(model)

    def __call__(
        self,
        input_ids: Tensor,
        lengths: list[int],
        first_scored: list[int] | None = None,
        is_target: np.ndarray | None = None,
    ) -> ScoredTokens:
        """Predict each row's tokens from index `max(1, first_scored)` on. Do not shift them.

        Args:
            input_ids: [batch, length] on the model's device, right-padded with any valid id.
            lengths: Real tokens in each row, at least 1.
            first_scored: For each row, the length of its prompt or of its overlap with the window
                before. A row may have nothing left to score.
            is_target: [batch, length] on the host. Tokens at which it is false are not scored.
        """
        whole = PaddedRows({"input_ids": input_ids}, lengths)
        # The last token predicts nothing. It is read only where it changes the rotary frequencies,
        # or counts in a router's loss.
        regime = self._rotary.regime
        needed = [n - 1 if n > 1 and regime(n - 1) == regime(n) else n for n in lengths]
        needed = needed if self.router is None else lengths
        hidden, *router_logits = self._run([PaddedRows(whole.tensors, needed)])

        firsts = [0] * len(lengths) if first_scored is None else first_scored
        starts = [min(max(1, first), n) for first, n in zip(firsts, lengths, strict=True)]
        columns = np.arange(input_ids.shape[1])
        scored = (columns >= np.array(starts)[:, None]) & (columns < np.array(lengths)[:, None])
        if is_target is not None:
            scored &= is_target
        row, column = scored.nonzero()
        # Each target's place in the flattened batch, and that of the state that predicts it.
        places = [row * len(columns) + column, (np.cumsum(needed) - needed)[row] + column - 1]
        target_index, state_index = to_device(torch.from_numpy(np.stack(places)), input_ids.device)
        if len(state_index) < len(hidden):
            hidden = hidden.index_select(0, state_index)
        targets, counts = input_ids.flatten()[target_index].long(), scored.sum(axis=1).tolist()
        routed = router_logits[0] if router_logits else None
        return ScoredTokens(hidden, targets, counts, self.head, self.router, routed)

    def _choose_strategy(self, like: Sequence[PaddedRows]) -> Strategy:
        if self.router is not None:
            example = [side.select([0]) for side in probe_rows(self.model, like)]
            self.router.check(self.model, self._call_padded(example))
        return super()._choose_strategy(like)

    def _call_packed(self, sides: Sequence[PaddedRows]) -> Any:
        (rows,) = sides
        with packing_mode(self.model, rows.layout):
            return self.model(**packed_inputs(self.model, rows), use_cache=False)

    def _call_padded(self, sides: Sequence[PaddedRows]) -> Any:
        (rows,) = sides
        options = self._accepted(attention_mask=rows.layout.mask.long(), use_cache=False)
        return self.model(input_ids=rows.ids, **options)


@dataclass
class _KeptSources(PaddedRows):
    """Sources that note the encoder's output, in whatever sub-batches they are run.

    Attributes:
        examples: Each row's place in the whole batch.
        encoded: By that place, the encoder's output for that source alone. Sub-batches share it.
    """

    examples: list[int]
    encoded: dict[int, ModelOutput]

    def select(self, examples: list[int]) -> "_KeptSources":
        rows, places = super().select(examples), [self.examples[at] for at in examples]
        return _KeptSources(rows.tensors, rows.lengths, places, self.encoded)

    def keep(self, output: Any, packed: bool) -> None:
        if not isinstance(output, ModelOutput) or "last_hidden_state" not in output:
            return
        states = output["last_hidden_state"]
        # Some encoders give fewer states than tokens.
        if states.shape[:2] == ((1, self.layout.total) if packed else self.ids.shape):
            rows = states[0].split(self.lengths) if packed else states.unbind()
            for example, length, row in zip(self.examples, self.lengths, rows, strict=True):
                # Its own type, as a mixture of experts asks it for its router's logits.
                self.encoded[example] = type(output)(last_hidden_state=row[None, :length])


class UnpaddedEncoderDecoder(_UnpaddedLanguageModel):
    """Teacher forcing of an encoder-decoder, such as T5 or BART.

    Args:
        model: Called with `input_ids`, `decoder_input_ids` and, if it takes them, their masks and
            `use_cache`. Its result has `logits`.
        packing: False never packs.
    """

    def __init__(self, model: nn.Module, packing: bool = True) -> None:
        super().__init__(model, packing)
        # transformers 5.17 does not mark UMT5's decoder as causal, so a batch with no padding would
        # see the tokens that it is to predict.
        for layer in model.modules():
            if type(layer).__name__ == "UMT5LayerSelfAttention":
                attention: Any = layer.SelfAttention
                attention.is_causal = attention.is_decoder

    def __call__(
        self,
        source_ids: Tensor,
        source_lengths: list[int],
        target_ids: Tensor,
        target_lengths: list[int],
    ) -> ScoredTokens:
        """Predict every real target token.

        Args:
            source_ids: [batch, length] on the model's device, right-padded with any valid id.
            source_lengths: Real tokens in each source, at least 1.
            target_ids: [batch, length], right-padded with anything. These are transformers'
                `labels`: with the end token and unshifted, as the model adds its own start.
            target_lengths: Real tokens in each target, at least 1.
        """
        layout = PaddedRows({"input_ids": target_ids}, target_lengths).layout
        labels = target_ids[:, : layout.longest].long().masked_fill(~layout.mask, -100)
        source = PaddedRows({"input_ids": source_ids}, source_lengths)
        target = PaddedRows({"input_ids": self._decoder_inputs(labels)}, target_lengths)
        examples = list(range(len(source_lengths)))
        kept: dict[int, ModelOutput] = {}
        if not self.model.training and not torch.is_grad_enabled():  # Generation may follow.
            source = _KeptSources(source.tensors, source_lengths, examples, kept)
        (hidden,) = self._run([source, target])
        encoded = [kept[at] for at in examples] if len(kept) == len(examples) else None
        targets, counts = layout.pack(labels), list(target_lengths)
        return ScoredTokens(hidden, targets, counts, self.head, encoded=encoded)

    def _decoder_inputs(self, labels: Tensor) -> Tensor:
        model: Any = self.model
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            return model.prepare_decoder_input_ids_from_labels(labels=labels)
        start = getattr(getattr(model, "config", None), "decoder_start_token_id", None)
        if start is None:
            raise RelitError(
                f"{type(model).__name__} does not say how a target starts: set "
                "config.decoder_start_token_id, or define prepare_decoder_input_ids_from_labels"
            )
        shifted = nn.functional.pad(labels[:, :-1], (1, 0), value=start)
        return shifted.masked_fill(shifted == -100, start)

    def _call_packed(self, sides: Sequence[PaddedRows]) -> Any:
        source, target = sides
        model: Any = self.model
        # Two calls, so that each attention layer knows which row its queries are from.
        with packing_mode(encoder := model.get_encoder(), source.layout):
            encoded = encoder(**source.packed())
        if isinstance(source, _KeptSources):
            source.keep(encoded, packed=True)
        with packing_mode(model, target.layout, source.layout):
            ids = target.packed()["input_ids"]
            return model(encoder_outputs=encoded, decoder_input_ids=ids, use_cache=False)

    def _call_padded(self, sides: Sequence[PaddedRows]) -> Any:
        source, target = sides
        options = self._accepted(
            attention_mask=source.layout.mask.long(),
            decoder_attention_mask=target.layout.mask.long(),
            use_cache=False,
        )
        with ExitStack() as hooks:
            if isinstance(source, _KeptSources) and isinstance(self.model, PreTrainedModel):
                hook = self.model.get_encoder().register_forward_hook(
                    lambda _, __, output: source.keep(output, packed=False)
                )
                hooks.enter_context(hook)
            return self.model(input_ids=source.ids, decoder_input_ids=target.ids, **options)
