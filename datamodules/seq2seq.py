"""Text to text: pairs of a source and a target."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from relit.runtime.errors import RelitError
from relit.tasks.batches import Seq2SeqBatch
from relit.tasks.handshake import PAIR_FORMAT, DataInfo
from relit.tasks.languages import set_languages
from relit.tasks.pairs import IGNORED, PairFormat, Tokens, measured
from relit.tasks.special_tokens import undelimited

from . import preview
from .pipeline.padding import padded
from .sources.naming import ReadOptions
from .sources.own_files import OwnFiles
from .task import TaskDataModule
from .text import pair_records

_TOKENS = {"source_ids": pa.list_(pa.int32()), "target_ids": pa.list_(pa.int32())}
_FOR_SCORING = {
    "source": pa.string(),
    "references": pa.list_(pa.string()),
    "source_truncated": pa.bool_(),
    "target_truncated": pa.bool_(),
}


@dataclass(eq=False, repr=False, kw_only=True)
class Seq2SeqDataModule(TaskDataModule):
    """Records with `source` and `target`, or parallel files: {source: a.en, target: a.de}.

    A record's `true_labels`, a text or a list, replaces its target as the metrics' references.
    Fractions count different sources, so that no source is on both sides.

    It warns of pairs that are cut, have an empty side, or hold text that the tokenizer does not
    know. Training leaves out those with an empty side.

    Args:
        prefix: Put before each source, as in "summarize: ". By default, the one that the model
            was exported with, if any.
        separator: Put after the source, for decoder-only models; likewise, or else a newline.
        max_source_length: Tokens kept of a source, all additions included; up to 512 by default.
        max_target_length: Tokens of a target that the loss covers; up to 256 by default.
        languages: The source's and the target's key in records like {translation: {en:, de:}};
            for NLLB, mBART and M2M100, also their codes, as in [deu_Latn, fra_Latn].
        language_codes: Those two codes, where they differ from the records' keys.

    Raises:
        RelitError: If parallel files differ in length, or the languages do not suit the tokenizer.
    """

    prefix: str | None = None
    separator: str | None = None
    max_source_length: int | None = None
    max_target_length: int | None = None
    languages: tuple[str, str] | None = None
    language_codes: tuple[str, str] | None = None

    record_fields = ("source", "target", "true_labels", "translation")
    label_fields = ("target", "true_labels")
    list_fields = ("true_labels",)
    source_keys = ("source", "target", "true_labels")
    group_field = "source"
    sort_column = "source_ids"

    def configure_task(self, records: Callable[[str], Any]) -> None:
        tokenizer, known = self.active_tokenizer, self.model_info.task.get("pair_format")
        self._codes = set_languages(tokenizer, self.language_codes or self.languages)
        if self.language_codes and self._codes is None:
            raise RelitError(f"language_codes: a {type(tokenizer).__name__} has no language codes")
        # With no module attached, batches take transformers' layout for encoder-decoders.
        known = known or PairFormat.fitting(True, None)
        self._format = PairFormat.fitting(
            known.encoder_decoder,
            self.model_info.max_positions,
            prefix=known.prefix if self.prefix is None else self.prefix,
            separator=known.separator if self.separator is None else self.separator,
            max_source_length=self.max_source_length,
            max_target_length=self.max_target_length,
        )
        self._format.check(tokenizer)

    def locate_source(self, source: Any, split: str) -> Any:
        numbered = ReadOptions(self.record_fields, self.columns or {}).numbered
        files = pair_records.parallel_files(source, split, numbered)
        return OwnFiles([files], pair_records.read_parallel) if files else source

    def parse_settings(self) -> dict[str, Any]:
        return {"languages": self.languages}

    def record_schema(self) -> pa.Schema:
        return pair_records.SCHEMA

    def parse_record(self, record: dict[str, Any], labelled: bool) -> dict[str, Any] | None:
        return pair_records.parse(record, labelled, self.languages)

    def example_settings(self) -> dict[str, Any]:
        return asdict(self._format) | ({"language codes": self._codes} if self._codes else {})

    def example_schema(self, split: str) -> pa.Schema:
        return pa.schema(_TOKENS | ({} if split == "train" else _FOR_SCORING))

    def encode_records(
        self, records: list[dict[str, Any]], split: str, notes: Counter[str]
    ) -> Iterator[dict[str, Any]]:
        tokenizer, labelled = self._tokenizer, split != "predict"
        sources = self._format.sources(tokenizer, [record["source"] for record in records])
        targets = [Tokens([], False)] * len(records)
        if labelled:
            targets = self._format.targets(tokenizer, [record["target"] for record in records])
        # GPT-2 names its end token as the unknown one.
        unknown = {tokenizer.unk_token_id} - {tokenizer.eos_token_id}
        for record, source, target in zip(records, sources, targets, strict=True):
            if not record["source"].strip() or (labelled and not record["target"].strip()):
                # Outside training they stay, or scores would not be those of the whole set.
                fate = "skipped" if split == "train" else "kept"
                notes[f"pairs with an empty source or target, which were {fate}"] += 1
                if split == "train":
                    continue
            for side, tokens in (("source", source), ("target", target)):
                if tokens.truncated:
                    limit = f"max_{side}_length"
                    notes[f"{side}s cut to {limit} {getattr(self._format, limit)}"] += 1
                if not unknown.isdisjoint(tokens.ids):
                    notes[f"{side}s with text that the tokenizer does not know"] += 1
            if split != "train":
                record = record | {"references": undelimited(record["references"], tokenizer)}
            yield record | {
                "source_ids": source.ids,
                "target_ids": target.ids,
                "source_truncated": source.truncated,
                "target_truncated": target.truncated,
            }

    def transform_example(self, example: Any, rng: np.random.Generator, split: str) -> Any:
        return example if split == "train" else example | {"seed": int(rng.integers(2**63))}

    def collate_examples(self, examples: list[dict[str, Any]], split: str) -> dict[str, Any]:
        batch = {} if split == "predict" else self._teacher_forced(examples)
        if split == "train":
            return batch
        about = {name: [example[name] for example in examples] for name in (*_FOR_SCORING, "seed")}
        return batch | about | {"prompts": [np.array(e["source_ids"]) for e in examples]}

    def _teacher_forced(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        rows = []
        for example in examples:
            ids, labels = list(example["source_ids"]), list(example["target_ids"])
            if not self._format.encoder_decoder:
                ids, labels = ids + labels, [IGNORED] * len(ids) + labels
            rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels})
        if self.collator is None:
            pad = self._tokenizer.pad_token_id or 0
            fill = {"input_ids": pad, "attention_mask": 0, "labels": IGNORED}
            batch = {name: padded([row[name] for row in rows], fill[name]) for name in fill}
            lengths = [len(row["input_ids"]) for row in rows]
            counts = [len(example["target_ids"]) for example in examples]
        else:
            batch = dict(self.collator(rows))
            if missing := sorted({"input_ids", "labels"} - set(batch)):
                raise RelitError(f"the collator must return {' and '.join(missing)}")
            lengths, counts = measured(batch, self._format.encoder_decoder)
        return batch | {"lengths": lengths, "target_lengths": counts}

    def count_targets(self, batch: Seq2SeqBatch) -> dict[str, int]:
        return {"loss": sum(batch["target_lengths"])}

    def preview_batch(self, batch: Seq2SeqBatch) -> Any:
        return preview.pairs(batch, self._tokenizer, self._format.encoder_decoder)

    def data_info(self) -> DataInfo:
        return DataInfo(self._tokenizer, {PAIR_FORMAT: asdict(self._format)})
