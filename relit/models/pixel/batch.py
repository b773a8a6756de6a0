"""What the pixel networks take and give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from relit import RelitError
from relit.models.packing.layout import to_device
from relit.patches import to_uint8


class Loss(NamedTuple):
    """A float32 sum over the batch, and how many things were summed.

    With nothing to score the sum is a zero that still reaches every parameter, as DDP needs.
    """

    total: Tensor
    size: int


@dataclass
class PatchBatch:
    """The input of every pixel network: examples end to end, with no padding.

    Build it with `collate`, in a loader worker. Only `patches` goes to the device. The rest stays
    on the host as NumPy arrays, so the networks work out every shape and index without waiting for
    the device. Lightning and DataLoader find `to` and `pin_memory` by themselves.

    A batch holds at least one example; a rank with none runs any example at zero weight.

    Attributes:
        patches: uint8 (attended patches of all examples, values). An example's patches are the
            first of its image, so a patch's place in the example is its position.
        lengths: (examples,) attended patches in each example.
        mask: bool (attended patches of all examples,), true where hidden from the encoder.
        tokens: Each example's text ids, with no BOS (the networks add it) and no padding. For
            `PixelMAE` they are the decoder's target, ending in EOS if it should learn to stop; for
            `PixelLM`, the text that follows the image.
        unscored: (examples,) how many leading `tokens` are context only, for `PixelLM`.
    """

    patches: Tensor
    lengths: np.ndarray
    mask: np.ndarray
    tokens: list[np.ndarray]
    unscored: np.ndarray

    @classmethod
    def collate(
        cls,
        patches: Sequence[Tensor],
        masks: Sequence[np.ndarray | Tensor] | None = None,
        tokens: Sequence[Sequence[int] | np.ndarray] | None = None,
        unscored: Sequence[int] | None = None,
    ) -> Self:
        """Join examples. Each argument has one entry per example.

        Args:
            patches: uint8 (attended patches, values): `patchify(photo)`, or for text
                `trim_white_tail(patchify(strip))`, with `black_patch=False` for `PixelLM`. An
                example of `PixelLM` with shape (0, values) is text only.
            masks: Booleans, true where masked. They may run on over the white tail.
            tokens: See the class.
            unscored: See the class.
        """
        if not patches or any(p.dtype != torch.uint8 or p.ndim != 2 for p in patches):
            raise RelitError("a batch needs one or more examples, each uint8 (patches, values)")
        for name, given in (("masks", masks), ("tokens", tokens), ("unscored", unscored)):
            if given is not None and len(given) != len(patches):
                raise RelitError(f"{name} has {len(given)} entries for {len(patches)} examples")
        lengths = np.array([len(example) for example in patches], dtype=np.int64)
        flags = [np.zeros(length, dtype=bool) for length in lengths]
        for flag, mask in zip(flags, [] if masks is None else masks, strict=False):
            if len(mask) < len(flag):
                raise RelitError(
                    f"a patch mask has {len(mask)} entries for {len(flag)} attended patches: "
                    "give one for each patch of the image"
                )
            flag[:] = np.asarray(mask)[: len(flag)]
        texts = [()] * len(patches) if tokens is None else tokens
        return cls(
            patches=torch.cat(list(patches)),
            lengths=lengths,
            mask=np.concatenate(flags),
            tokens=[np.asarray(text, dtype=np.int64) for text in texts],
            unscored=np.array([0] * len(patches) if unscored is None else unscored, np.int64),
        )

    @classmethod
    def from_padded(cls, batch: Mapping[str, Tensor], with_text: bool) -> Self:
        """Convert the form that users' loaders and collators give.

        Args:
            batch: `flattened_patches`, and optionally `attention_mask` and `patch_mask`, each
                (examples, patches), and `labels`.
            with_text: `labels` are token ids, padded with -100.
        """
        if "flattened_patches" not in batch:
            raise RelitError(f"a batch needs flattened_patches, but has only {', '.join(batch)}")
        patches = to_uint8(batch["flattened_patches"][..., 2:])
        attended = batch.get("attention_mask", torch.ones(patches.shape[:2])).bool().cpu()
        if (attended[:, 1:] > attended[:, :-1]).any():
            raise RelitError("attention_mask must be 1 up to an example's last patch, then 0")
        labels = batch["labels"].cpu() if with_text and "labels" in batch else None
        return cls.collate(
            [rows[:length] for rows, length in zip(patches, attended.sum(1), strict=True)],
            list(batch["patch_mask"].bool().cpu()) if "patch_mask" in batch else None,
            None if labels is None else [row[row != -100].tolist() for row in labels],
        )

    def first(self, count: int) -> Self:
        lengths = self.lengths[:count]
        patches, mask = self.patches[: lengths.sum()], self.mask[: lengths.sum()]
        return type(self)(patches, lengths, mask, self.tokens[:count], self.unscored[:count])

    @property
    def num_examples(self) -> int:
        return len(self.lengths)

    @property
    def owners(self) -> np.ndarray:
        """The example that each patch belongs to."""
        return np.repeat(np.arange(self.num_examples), self.lengths)

    @property
    def masked_lengths(self) -> np.ndarray:
        """How many patches of each example are both masked and attended."""
        return np.bincount(self.owners[self.mask], minlength=self.num_examples)

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Divide a tensor with one row for each of `patches` among the examples."""
        return values.split(self.lengths.tolist())

    def to(self, device: torch.device | str, non_blocking: bool = True) -> Self:
        # A copy towards the host must finish before it is read.
        non_blocking = non_blocking and torch.device(device).type == "cuda"
        return replace(self, patches=self.patches.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return replace(self, patches=self.patches.pin_memory())


def positions_within(lengths: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def upload(values: np.ndarray, like: Tensor) -> Tensor:
    return to_device(torch.from_numpy(values), like.device)


def take(rows: Tensor, index: np.ndarray) -> Tensor:
    return rows.index_select(0, upload(index, rows))


def check_tokens(batch: PatchBatch, vocab_size: int, limit: int) -> None:
    """Check on the host, as a bad index on a GPU ends the process without naming a cause."""
    ids = np.concatenate(batch.tokens)
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise RelitError(
            f"token id {outside[0]} is outside the model's vocabulary of {vocab_size}: "
            "use the model's own tokenizer"
        )
    if (longest := max(map(len, batch.tokens))) > limit:
        raise RelitError(f"a text has {longest} tokens but the model has room for {limit}: cut it")
