"""Per-token outputs of an encoder, with no work on padding."""

from collections.abc import Sequence

from torch import Tensor, nn

from relit.models.packing.layout import Rows
from relit.models.packing.mode import packed_inputs, packing_mode
from relit.models.packing.runner import Unpadded, named_output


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
        rows = Rows({k: v for k, v in inputs.items() if k != "attention_mask"}, lengths)
        return tuple(rows.layout.pad(output, rows.ids.shape[1]) for output in self._run([rows]))

    def _forward_packed(self, sides: Sequence[Rows]) -> tuple[Tensor, ...]:
        (rows,) = sides
        with packing_mode(self.model, rows.layout):
            result = self.model(**packed_inputs(self.model, rows))
        return tuple(named_output(result, name).squeeze(0) for name in self.outputs)

    def _forward_padded(self, sides: Sequence[Rows]) -> tuple[Tensor, ...]:
        (rows,) = sides
        mask = self._accepted(attention_mask=rows.layout.mask.long())
        result = self.model(**rows.tensors, **mask)
        return tuple(named_output(result, name) for name in self.outputs)
