"""One output for each text of a batch, with no work on padding below the network's head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from relit.models.packing.encoder import UnpaddedEncoder
from relit.models.packing.layout import PaddedRows
from relit.models.packing.mode import packed_inputs, packing_mode


class UnpaddedClassifier(UnpaddedEncoder):
    """Runs the body of a `...ForSequenceClassification` packed, and its head on padded states.

    Heads pool in many ways, such as at the first token, the last or their mean, and all of them
    know a padded batch. The start-up check compares per token, so each gets its text's logits.
    """

    def __init__(self, model: nn.Module, packing: bool = True) -> None:
        super().__init__(model, ("logits",), packing)

    def logits(self, inputs: dict[str, Tensor], lengths: list[int]) -> Tensor:
        """Right-padded [texts, length] inputs -> [texts, classes]."""
        rows = PaddedRows(inputs, lengths)
        (by_token,) = self._run([rows])
        return by_token.index_select(0, rows.layout.boundaries[:-1])

    def _forward_packed(self, sides: Sequence[PaddedRows]) -> tuple[Tensor, ...]:
        (rows,) = sides
        base: Any = getattr(self.model, "base_model", self.model)
        while getattr(base, "base_model", base) is not base:  # Adapters wrap the whole network.
            base = base.base_model
        # BERT's kin pool within their base model, after its encoder.
        body = base if getattr(base, "pooler", None) is None else base.encoder

        def pack(module: nn.Module, args: Any, kwargs: Any) -> tuple[tuple[()], dict[str, Any]]:
            return (), kwargs | packed_inputs(self.model, rows)

        def pad(module: nn.Module, args: Any, output: Any) -> Any:
            states = rows.layout.pad(output[0].squeeze(0))  # [texts, longest, width]
            return replace(output, last_hidden_state=states)

        with (
            packing_mode(self.model, rows.layout),
            base.register_forward_pre_hook(pack, with_kwargs=True),
            body.register_forward_hook(pad),
        ):
            return (rows.layout.pack(self._forward_padded(sides)[0]),)

    def _forward_padded(self, sides: Sequence[PaddedRows]) -> tuple[Tensor, ...]:
        (rows,) = sides
        config, mask = getattr(self.model, "config", None), rows.layout.mask
        tensors = {name: values[:, : mask.shape[1]] for name, values in rows.tensors.items()}
        # A decoder's head finds a text's last token by the padding id, and BART's by the end token.
        ids = tensors["input_ids"].where(mask, getattr(config, "pad_token_id", None) or 0)
        if self.strategy is None and getattr(config, "is_encoder_decoder", False):
            is_last = mask & ~nn.functional.pad(mask[:, 1:], (0, 1))
            ids = torch.where(is_last, config.eos_token_id, ids)  # type: ignore[union-attr]
        (logits,) = self._stock_outputs(PaddedRows(tensors | {"input_ids": ids}, rows.lengths))
        return (logits[:, None].expand(-1, mask.shape[1], -1),)
