"""Next-token prediction: text, token ids, syntax trees or music, as overlapping windows."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch

from relit.runtime.errors import RelitError
from relit.tasks.batches import CausalLMBatch
from relit.tasks.midi import MidiCodec, midi_settings
from relit.tasks.targets import lengths_and_targets
from relit.tasks.vocabulary import origin_of

from . import preview
from .pipeline.padding import padded
from .sources.files import find_files
from .sources.own_files import OwnFiles
from .task import TaskDataModule
from .text import sequences
from .text.sequence_files import SUFFIXES, read_files
from .text.syntax_trees import KINDS
from .text.token_batches import token_batch
from .text.token_windows import TokenDtype, check_ids, windows

_DEFAULT_LENGTH = 1024
_TREE_FORMATS = ("py150", "python")
_WINDOW = {
    "input_ids": pa.list_(pa.int32()),
    "extended": pa.int32(),
    "is_target": pa.list_(pa.bool_()),
}
_FOR_SCORING = {"kinds": pa.binary(), "prompt_length": pa.int32(), "name": pa.string()}


@dataclass(eq=False, repr=False, kw_only=True)
class CausalLMDataModule(TaskDataModule):
    """Records with `text` or `tokens`, or files of code or music.

    An example is one window. Fractions count records, so no file or piece is on both sides.

    Args:
        format: records: `text` or `tokens`, in any source. documents: one text per file. py150: one
            JSON tree per line. python: source files, as trees. midi: one piece per file.
        max_length: Tokens per window; by default the model's positions, up to 1024.
        stride: Tokens from one window's start to the next. By default all but one of the window
            in training, and half of it otherwise. Overlaps are context, and are scored only once.
        add_eos: End each text with the tokenizer's end token, so that the model learns to stop.
        token_dtype: The little-endian type of `tokens` that are given as raw bytes.
        prompt_length: Continue each record from its first so many tokens, in evaluation too.
            Without it, only `predict` continues, from whole records.
        vocabulary_size: For trees with no tokenizer: how many of the commonest words get an id.
        midi: miditok's TokenizerConfig options, and `tokenization`: TSD, REMI or MIDILike.

    Raises:
        RelitError: If `max_length` exceeds the model's positions, or a token id its vocabulary.
    """

    format: Literal["records", "documents", "py150", "python", "midi"] = "records"
    max_length: int | None = None
    stride: int | None = None
    add_eos: bool = True
    token_dtype: TokenDtype | None = None
    prompt_length: int | None = None
    vocabulary_size: int = 100_000
    midi: dict[str, Any] | None = None

    record_fields = ("text", "tokens", "extended", "labels", "position_ids")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format not in ("records", *SUFFIXES):
            raise RelitError(f"format is records, {', '.join(SUFFIXES)}, but not {self.format!r}")
        for name, least in (("max_length", 2), ("prompt_length", 1), ("vocabulary_size", 1)):
            if getattr(self, name) is not None and getattr(self, name) < least:
                raise RelitError(f"{name} must be at least {least}, not {getattr(self, name)}")
        for name, fitting in (("columns", "records"), ("midi", "midi")):
            if getattr(self, name) and self.format != fitting:
                raise RelitError(f"{name} needs format {fitting}, but format is {self.format}")
        self._codec: MidiCodec | None = None
        self._built: tuple[Any, Any] = (None, None)

    def configure_task(self, records: Callable[[str], Any]) -> None:
        limit = self.model_info.max_positions
        self._length = length = self.max_length or min(limit or _DEFAULT_LENGTH, _DEFAULT_LENGTH)
        if limit is not None and length > limit:
            raise RelitError(f"max_length is {length}, but the model reads only {limit}")
        for name in ("stride", "prompt_length"):
            if (value := getattr(self, name)) is not None and not 0 < value < length:
                raise RelitError(f"{name} must be from 1 to below max_length {length}, not {value}")
        if self.model_info.task.get("needs_prompts") and self.prompt_length is None:
            raise RelitError("continuation_metrics need prompts; set data.prompt_length")
        self._vocab_size = self.model_info.vocab_size
        # A tokenizer that is larger than the model may serve here, as every id is checked.
        if self.format == "documents" and self._tokenizer is None:
            _ = self.active_tokenizer  # It raises, with the cause.
        if self.format == "midi":
            self._agree_on_midi()
        elif self.format in _TREE_FORMATS and self._tokenizer is None:
            self._build_vocabulary(records)
        elif self.format in _TREE_FORMATS and not self._tokenizer.is_fast:
            raise RelitError("syntax trees need a fast tokenizer, for its character offsets")
        if origin_of(self._tokenizer) is not None:
            self._vocab_size = len(self._tokenizer)  # The module resizes its network to this.
        elif self._vocab_size is None and self._tokenizer is not None:
            self._vocab_size = len(self._tokenizer)

    def _agree_on_midi(self) -> None:
        stored = midi_settings(self._tokenizer)
        self._codec = MidiCodec(self.midi or stored or {})
        own = self._codec.tokenizer()
        if self._tokenizer is None:
            self._tokenizer = own
        elif stored is None:
            raise RelitError("the tokenizer is not for MIDI; start from a config or a MIDI model")
        elif stored != midi_settings(own) or own.get_vocab() != self._tokenizer.get_vocab():
            raise RelitError(
                f"the model's MIDI vocabulary was made with {stored}; leave out data.midi, and "
                "use the release of miditok that it was trained with"
            )

    def _build_vocabulary(self, records: Callable[[str], Any]) -> None:
        if not self._has("train"):
            raise RelitError(
                "the model has no vocabulary, and there is no train data to build one from; "
                "give a trained model, or set data.train"
            )
        train = records("train")
        if self._built[0] != (key := [train._fingerprint, self.vocabulary_size]):
            self._built = key, sequences.commonest_words(train, self.vocabulary_size)
        self._tokenizer = self._built[1]

    def _paths(self, source: Any, split: str) -> Any:
        paths = source if isinstance(source, list | tuple) else [source]
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise RelitError(f"with format {self.format}, {split} must name files or folders")
        return source

    def locate_source(self, source: Any, split: str) -> Any:
        if self.format == "records":
            return source
        files = find_files(self._paths(source, split), SUFFIXES[self.format])
        read = partial(read_files, file_format=self.format, midi=self._codec)
        return OwnFiles([[file] for file in files], read, one_record_each=self.format != "py150")

    def parse_settings(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "token_dtype": self.token_dtype,
            "reading text": self.format == "records" and self._tokenizer is not None,
            # Each release of Python has trees of its own.
            "Python": sys.version_info[:2] if self.format == "python" else None,
            "midi": self._codec and self._codec.settings,
        }

    def record_schema(self) -> pa.Schema:
        return sequences.SCHEMA

    def parse_record(self, record: dict[str, Any], labelled: bool) -> dict[str, Any] | None:
        if self.format == "records":
            row = sequences.parse(record, self.token_dtype, self._tokenizer is not None)
        else:
            row = sequences.parse_file(record)
        blank = not (row["text"] or "").strip() if row["tokens"] is None else not row["tokens"].size
        # A blank prompt is kept, so that predictions stay in line with their inputs.
        return None if blank and labelled else row

    def example_settings(self) -> dict[str, Any]:
        built = self.format in _TREE_FORMATS and origin_of(self._tokenizer) is not None
        return {
            "format": self.format,
            "max_length": self._length,
            "stride": self.stride,
            "add_eos": self.add_eos,
            "prompt_length": self.prompt_length,
            "vocabulary_size": self.vocabulary_size if built else None,
            "the model's vocab_size": self._vocab_size,
        }

    def example_schema(self, split: str) -> pa.Schema:
        return pa.schema(_WINDOW | ({} if split == "train" else _FOR_SCORING))

    def encode_records(
        self, records: list[dict[str, Any]], split: str, notes: Counter[str]
    ) -> Iterator[dict[str, Any]]:
        ending = "open" if split == "predict" else "eos" if self.add_eos else "as is"
        tokenised = sequences.tokenised(records, self._tokenizer, ending)
        for record, (ids, kinds) in zip(records, tokenised, strict=True):
            try:
                check_ids(ids, self._vocab_size)
                if split == "predict" and not len(ids):
                    raise RelitError("the prompt is empty, and there is no start token")
            except RelitError as error:
                raise RelitError(f"{record['origin']}: {error}") from None
            notes["notes were doubled or outside the MIDI vocabulary"] += record["lost"]
            if split == "predict":
                ids = ids[: self.prompt_length]
                about = {"kinds": None, "prompt_length": len(ids), "name": record["name"]}
                yield {"input_ids": ids, "extended": 0, **about}
            elif not _has_target(record, 0, len(ids)):
                notes["sequences with no token to predict were skipped"] += 1
            else:
                yield from self._windows(record, ids, kinds, split)

    def _windows(
        self, record: dict[str, Any], ids: np.ndarray, kinds: bytes | None, split: str
    ) -> Iterator[dict[str, Any]]:
        stride = self.stride or (self._length - 1 if split == "train" else self._length // 2)
        prompt_length = min(self.prompt_length or 0, len(ids) - 1)
        for start, stop, extended in windows(len(ids), self._length, stride):
            if not _has_target(record, start + extended, stop):
                continue
            window = ids[start:stop].astype(np.int32)
            if self.format == "midi":
                window[0] = ids[0]  # The start token, in place of one that is only context here.
            yield {
                "input_ids": window,
                "extended": max(extended, record["extended"] - start),
                "is_target": record.get("is_target") and record["is_target"][start:stop],
                "kinds": kinds and kinds[start:stop],
                "prompt_length": prompt_length,
                "name": record["name"],
            }
            prompt_length = 0

    def collate_examples(self, examples: list[dict[str, Any]], split: str) -> dict[str, Any]:
        rows = [example["input_ids"] for example in examples]
        batch: Any = token_batch(rows, [e.get("is_target") for e in examples], self.collator)
        batch["extended"] = [example["extended"] for example in examples]
        if split == "train":
            return batch
        if self.format in _TREE_FORMATS and split != "predict":
            kinds = padded([list(example["kinds"]) for example in examples], 0).byte()
            is_target = torch.from_numpy(lengths_and_targets(batch)[1])
            batch |= {"kinds": kinds[is_target], "kind_names": KINDS}
        if self.prompt_length or split == "predict":
            batch["prompt_lengths"] = [example["prompt_length"] for example in examples]
            batch["seed"] = self.seed
            batch["names"] = [example["name"] for example in examples]
        return batch

    def count_targets(self, batch: CausalLMBatch) -> dict[str, int]:
        return {"loss": int(lengths_and_targets(batch)[1].sum())}

    def preview_batch(self, batch: CausalLMBatch) -> Any:
        return preview.sequences(batch, self._tokenizer)


def _has_target(record: dict[str, Any], start: int, stop: int) -> bool:
    start = max(start, 1, record["extended"])
    return start < stop and (
        record.get("is_target") is None or any(record["is_target"][start:stop])
    )
