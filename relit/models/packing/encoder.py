"""Per-token outputs of an encoder, with no work on padding."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from relit.models.packing.layout import PaddedRows
from relit.models.packing.mode import packed_inputs, packing_mode
from relit.models.packing.runner import Unpadded, named_output
from relit.models.sharding import lockstep
from relit.runtime.errors import RelitError

# Without gradients, a longer row is hardly faster on a CPU, and its activations take more memory.
_EVALUATION_TOKENS_PER_THREAD = 640


class UnpaddedEncoder(Unpadded):
    """Gives every example of a batch the outputs that it would get alone.

    The first call checks that packing is right for this model. If it is not, the model runs in
    sub-batches sorted by length, and the "relit" logger says so. The model is unchanged between
    calls.

    Args:
        model: Called with the inputs and, if it takes one, `attention_mask`, all by name.
        outputs: The keys or attributes of its result to return, each [batch, length, ...].
        packing: False never packs.
    """

    def __init__(self, model: nn.Module, outputs: tuple[str, ...], packing: bool = True) -> None:
        super().__init__(model, packing)
        self.outputs = outputs

    def __call__(self, inputs: dict[str, Tensor], lengths: list[int]) -> tuple[Tensor, ...]:
        """Right-padded [batch, length] inputs -> [batch, length, ...] outputs, zero at padding."""
        rows = PaddedRows({k: v for k, v in inputs.items() if k != "attention_mask"}, lengths)
        return tuple(rows.layout.pad(output, rows.ids.shape[1]) for output in self._run([rows]))

    def _forward_packed(self, sides: Sequence[PaddedRows]) -> tuple[Tensor, ...]:
        (rows,) = sides
        if torch.is_grad_enabled() or not rows.ids.is_cpu or lockstep.is_required():
            return self._forward_row(rows)
        runs = _runs(rows.lengths, _EVALUATION_TOKENS_PER_THREAD * torch.get_num_threads())
        outputs = (self._forward_row(rows.select(examples)) for examples in runs)
        return tuple(torch.cat(parts) for parts in zip(*outputs, strict=True))

    def _forward_row(self, rows: PaddedRows) -> tuple[Tensor, ...]:
        with packing_mode(self.model, rows.layout):
            result = self.model(**packed_inputs(self.model, rows))
        return tuple(named_output(result, name).squeeze(0) for name in self.outputs)

    def _forward_padded(self, sides: Sequence[PaddedRows]) -> tuple[Tensor, ...]:
        (rows,) = sides
        outputs = self._stock_outputs(rows)
        for name, output in zip(self.outputs, outputs, strict=True):
            if output.shape[:2] != rows.ids.shape:
                raise RelitError(
                    f"{type(self.model).__name__} gives {name} of shape {list(output.shape)}, not "
                    "one for each token; for a sequence classifier, use run_classifier"
                )
        return outputs

    def _stock_outputs(self, rows: PaddedRows) -> tuple[Tensor, ...]:
        mask = self._accepted(attention_mask=rows.layout.mask.long())
        result = self.model(**rows.tensors, **mask)
        return tuple(named_output(result, name) for name in self.outputs)


def _runs(lengths: list[int], most_tokens: int) -> list[list[int]]:
    """The examples in order, in runs of at most so many tokens, or else alone."""
    runs: list[list[int]] = []
    room = 0
    for example, length in enumerate(lengths):
        if length > room:
            runs.append([])
            room = most_tokens
        runs[-1].append(example)
        room -= length
    return runs


def encoder_inputs(batch: Mapping[str, Any]) -> tuple[dict[str, Tensor], list[int]]:
    """What a network reads of a batch, and the real length of each row."""
    inputs = {name: batch[name] for name in ("input_ids", "token_type_ids") if name in batch}
    if "lengths" in batch:
        return inputs, batch["lengths"]
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).long()
    if (mask[:, 1:] > mask[:, :-1]).any():
        raise RelitError("batches must be padded on the right")
    return inputs, mask.sum(dim=1).tolist()
