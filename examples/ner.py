"""Named entities as a task of your own. `python ner.py [FILE]` fine-tunes, scores and exports."""

import sys
from dataclasses import dataclass

import torch
from lightning import Trainer, seed_everything
from transformers import AutoModelForTokenClassification

import relit
from relit.datamodules import TaskDataModule
from relit.lit_modules import BaseModule, Evaluated, Summary, Term

PLACES = ["Oslo", "Lima", "Cairo", "Perth", "Quito"]
SAMPLE = [{"words": ["Rain", "in", place], "tags": ["O", "O", "B-LOC"]} for place in PLACES]


@dataclass(kw_only=True, eq=False)
class TaggedWords(TaskDataModule):
    max_length: int = 512
    record_fields = ("words", "tags")
    label_fields = ("tags",)

    def encode_records(self, records, split, notes):
        number_of = {tag: number for number, tag in enumerate(self.model_info.classes)}
        options = {"is_split_into_words": True, "truncation": True, "max_length": self.max_length}
        for record in records:
            words = record["words"]
            tags = record.get("tags", [self.model_info.classes[0]] * len(words))
            if len(tags) != len(words) or not set(tags) <= set(number_of):
                raise relit.RelitError(f"{record['origin']}: each word needs one of {[*number_of]}")
            tokens = self.active_tokenizer(words, **options)
            labels, word_of = [], tokens.word_ids()
            for before, word in zip([None, *word_of], word_of, strict=False):
                # A word's first token carries its tag.
                labels.append(-100 if word in (None, before) else number_of[tags[word]])
            notes["words were cut or have no token"] += len(words) - len(set(word_of) - {None})
            yield {"input_ids": tokens["input_ids"], "labels": labels}

    def count_targets(self, batch):
        return {"loss": int((batch["labels"] != -100).sum())}


class Tagger(BaseModule):
    def __init__(self, pretrained: str, tags: list[str] | None = None, lr: float = 3e-5):
        super().__init__(lr)
        self.load_network(pretrained, AutoModelForTokenClassification, classes=tags)

    def forward(self, batch):
        (logits,) = self.run_encoder(batch, "logits")  # [sentences, tokens, tags]
        labels = batch["labels"].flatten()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels, reduction="sum")
        return logits, Term(loss, (labels != -100).sum())

    def loss_terms(self, batch):
        return {"loss": self(batch)[1]}

    def evaluate_batch(self, batch, split):
        logits, loss = self(batch)
        best, labels, tags = logits.argmax(-1), batch["labels"], self.model.config.id2label
        terms = {"loss": loss, "accuracy": Term(100 * (best == labels).sum(), loss.size)}
        rows = zip(best.cpu(), labels.cpu() != -100, strict=True)
        return Evaluated(terms, [[tags[n] for n in row[first].tolist()] for row, first in rows])

    def summarize_split(self, means, outputs, split):
        return Summary(means, {"predictions.jsonl": [{"prediction": tags} for tags in outputs]})


if __name__ == "__main__":
    seed_everything(0)
    data = TaggedWords(sys.argv[1:] or SAMPLE, val_fraction=0.2)
    trainer = Trainer(default_root_dir="runs/ner", max_epochs=1, devices=1)
    relit.fit(trainer, Tagger("dslim/bert-base-NER"), data)
