"""A task as relit 0.1.0 had users write it, after its question-answering task."""

from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import torch
from transformers import AutoModelForTokenClassification

from relit._errors import RelitError
from relit._handshake import DataOffer, ModelOffer
from relit.datamodules._padding import padded
from relit.datamodules.base import BaseDataModule
from relit.lit_modules._evaluation import Evaluated, Summary
from relit.lit_modules._losses import Term
from relit.lit_modules.base import BaseModule
from relit.models.loading import build_network
from relit.models.unpadded_encoder import UnpaddedEncoder


@dataclass(eq=False, repr=False, kw_only=True)
class Data(BaseDataModule):
    max_length: int = 8
    _fields = ("text",)

    def _negotiate(self, preparation):
        self._require_tokenizer()
        if self.max_length > self._model.max_positions:
            raise RelitError("max_length is too large")

    def _record_schema(self):
        return pa.schema({"text": pa.string()})

    def _parse(self, record, labelled):
        return {"text": record["text"]}

    def _settings(self):
        return {"max_length": self.max_length}

    def _example_schema(self, split):
        return pa.schema({"input_ids": pa.list_(pa.int32())})

    def _encode(self, records, split, notes):
        for record in records:
            yield {"input_ids": self._tokenizer(record["text"])["input_ids"][: self.max_length]}

    def _collate(self, examples, split):
        rows = [example["input_ids"] for example in examples]
        labels = padded([[token % 2 for token in row] for row in rows], -100)
        return {"input_ids": padded(rows, 0), "labels": labels, "lengths": list(map(len, rows))}

    def _count(self, batch):
        return {"parity": sum(batch["lengths"])}

    def _answer(self):
        self.answered = True
        return DataOffer(tokenizer=self._tokenizer)


class Module(BaseModule):
    def __init__(self, pretrained, lr=1e-2):
        super().__init__(lr, 0.0, None)
        self._adopt(pretrained, None, partial(build_network, AutoModelForTokenClassification))
        self._unpadded = UnpaddedEncoder(self.model, ("logits",), True)
        self._loss_weights = {"parity": 2.0}

    def _offer(self):
        return ModelOffer(self.tokenizer, max_positions=8)

    def _accept(self, offer):
        super()._accept(offer)
        self.accepted = True

    def _loss_terms(self, batch):
        (logits,) = self._unpadded({"input_ids": batch["input_ids"]}, batch["lengths"])
        total = torch.nn.functional.cross_entropy(logits.mT, batch["labels"], reduction="sum")
        return {"parity": Term(total, sum(batch["lengths"]))}

    def _evaluate(self, batch, split):
        return Evaluated(self._loss_terms(batch), batch["lengths"])

    def _summarize(self, means, outputs, split):
        return Summary(means | {"tokens": sum(outputs)})
