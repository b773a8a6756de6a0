"""QADataModule: records, windows, offsets, splits, the cache, and bad input."""

import csv
import gzip
import json

import datasets
import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, DataCollatorWithPadding, PreTrainedTokenizerFast

from relit import RelitError
from relit.datamodules import QADataModule
from relit.datamodules.pipeline import encoding
from relit.spans import Window, best_answer
from tests.support import tiny_qa


def module(**options):
    return QADataModule(**{"tokenizer": tiny_qa.tokenizer(), **tiny_qa.WINDOWS, **options})


def examples(split="test", **options):
    return list(getattr(module(**options), f"{split}_dataloader")().dataset)


def trained_tokenizer(kind, texts):
    """Byte-level BPE or SentencePiece, both of which attach the space to the next word."""
    specials = ["<s>", "</s>", "<pad>", "<unk>"]
    if kind == "bpe":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=3000, special_tokens=specials, initial_alphabet=alphabet
        )
    else:
        backend = Tokenizer(models.Unigram())
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(
            vocab_size=900, special_tokens=specials, unk_token="<unk>"
        )
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = processors.TemplateProcessing(
        pair="<s> $A </s> </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, cls_token="<s>", pad_token="<pad>")


def answers_from_gold_logits(data):
    windows, about = {}, {}
    for batch in data.test_dataloader():
        for row, key in enumerate(batch["id"]):
            start, end = np.zeros((2, batch["lengths"][row]))
            start[batch["start_positions"][row]] = end[batch["end_positions"][row]] = 10
            windows.setdefault(key, []).append(Window(start, end, batch["offsets"][row]))
            about[key] = batch["context"][row], batch["references"][row][0]
    return [(best_answer(about[key][0], windows[key]).text, about[key][1]) for key in windows]


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "sentencepiece"])
def test_gold_spans_as_logits_give_back_the_answers(kind):
    records = tiny_qa.questions(40, longest=60)
    awkward = "\ufeffred  café\u2028stone\tblue   salt iron"
    for text in ("café", "stone", "blue", "salt iron"):
        answers = {"text": [text], "answer_start": [awkward.index(text)]}
        records.append({"id": text, "question": " red? ", "context": awkward, "answers": answers})
    texts = [record[name] for record in records for name in ("context", "question")]
    tokenizer = tiny_qa.tokenizer() if kind == "wordpiece" else trained_tokenizer(kind, texts)
    data = module(test=records, tokenizer=tokenizer, max_length=48, overlap=16)
    found, gold = zip(*answers_from_gold_logits(data), strict=True)
    assert len(data.test_dataloader().dataset) > len(records)
    assert found == gold


@pytest.mark.slow
def test_windows_equal_the_tokenizers_own_overflow_on_squad(shared_data, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
    squad = json.loads((shared_data / "squad/dev-v1.1.rebuilt.json").read_text())
    squad["data"] = squad["data"][:1]
    (tmp_path / "dev.json").write_text(json.dumps(squad))
    asked = [(q, p["context"]) for p in squad["data"][0]["paragraphs"] for q in p["qas"]]
    ours = examples(test=tmp_path / "dev.json", tokenizer=tokenizer, max_length=128, overlap=48)
    theirs = tokenizer(
        [question["question"].strip() for question, _ in asked],
        [context for _, context in asked],
        truncation="only_second",
        max_length=128,
        stride=48,
        return_overflowing_tokens=True,
    )
    assert [window["input_ids"] for window in ours] == theirs["input_ids"]
    assert len(ours) > len(asked)
    repeated = 0
    for number, window in enumerate(ours):
        question, context = asked[theirs["overflow_to_sample_mapping"][number]]
        answer = question["answers"][0]
        first, last = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
        span = [theirs.char_to_token(number, at, sequence_index=1) for at in (first, last)]
        expected = [0, 0] if None in span else span
        assert [window["start_positions"], window["end_positions"]] == expected
        repeated += context.index(answer["text"]) != first
    assert repeated  # So answer_start was needed to find them.


def write_table(path, records, flat):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow(
            ["ID", "Question", "Context", *(["answer", "answer_start"][: 2 * flat] or ["answers"])]
        )
        for *texts, answers in (record.values() for record in records):
            cells = [answers["text"][0], answers["answer_start"][0]] if flat else [answers]
            writer.writerow(texts + cells)
    return path


def test_every_source_gives_the_same_windows(tmp_path):
    records = tiny_qa.questions(6, longest=30)
    paragraphs = [
        {
            "context": r["context"],
            "qas": [
                {
                    "id": r["id"],
                    "question": r["question"],
                    "answers": [{name: values[0] for name, values in r["answers"].items()}],
                }
            ],
        }
        for r in records
    ]
    squad = json.dumps({"data": [{"title": "", "paragraphs": paragraphs}]})
    (tmp_path / "squad.JSON.gz").write_bytes(gzip.compress(squad.encode()))
    pd.DataFrame(records).to_parquet(tmp_path / "a.parquet")
    sources = [
        tmp_path / "squad.JSON.gz",
        tiny_qa.write_jsonl(tmp_path / "a.jsonl", records),
        tmp_path / "a.parquet",
        write_table(tmp_path / "flat.csv", records, flat=True),
        write_table(tmp_path / "nested.csv", records, flat=False),
        pd.read_parquet(tmp_path / "a.parquet"),
        datasets.Dataset.from_list(records),
    ]
    expected = examples(test=records)
    for source in sources:
        assert examples(test=source) == expected, source
    renamed = [{"passage" if k == "context" else k: v for k, v in r.items()} for r in records]
    assert examples(test=renamed, columns={"context": "passage"}) == expected


def test_questions_on_one_context_stay_on_one_side():
    contexts = {record["context"]: record for record in tiny_qa.questions(60)}
    records = [r | {"id": f"{r['id']}-{n}"} for n in range(3) for r in list(contexts.values())[:40]]

    def held_out(seed):
        data = module(train=records, val_fraction=0.1, test_fraction=0.25, seed=seed)
        data.setup("fit")
        assert len(data.train_dataloader().dataset) == 3 * 26
        return [
            list(each.dataset["context"])
            for each in (data.val_dataloader(), data.test_dataloader())
        ]

    val, test = held_out(seed=0)
    assert (len(val), len(set(val)), len(test), len(set(test))) == (12, 4, 30, 10)
    assert not set(val) & set(test)
    assert held_out(seed=0) == [val, test] != held_out(seed=1)


def test_tokenising_happens_once_until_something_changes(tmp_path, monkeypatch):
    calls = []
    encode = encoding._encoded
    monkeypatch.setattr(encoding, "_encoded", lambda *given: calls.append(1) or encode(*given))
    path = tiny_qa.write_jsonl(tmp_path / "a.jsonl", tiny_qa.questions(5))
    options = {"test": path, "cache_dir": tmp_path / "cache"}
    first = examples(**options)
    assert examples(**options) == first and len(calls) == 1
    assert module(**options).test_dataloader().dataset.cache_files  # Memory-mapped.
    examples(**options, overlap=5)
    larger = tiny_qa.tokenizer()
    larger.add_tokens("red stone")
    examples(**options, tokenizer=larger)
    tiny_qa.write_jsonl(tmp_path / "a.jsonl", tiny_qa.questions(5, seed=9))
    assert examples(**options) != first and len(calls) == 4


def test_a_collator_can_be_replaced():
    collator = DataCollatorWithPadding(tiny_qa.tokenizer(), padding="max_length", max_length=32)
    records = tiny_qa.questions(4)
    ours, theirs = (
        next(iter(module(test=records, collator=c).test_dataloader())) for c in (None, collator)
    )
    assert theirs["input_ids"].shape == (4, 32)
    assert theirs["input_ids"][:, : ours["input_ids"].shape[1]].equal(ours["input_ids"])
    assert theirs["start_positions"].equal(ours["start_positions"])


def test_an_answer_that_fits_no_window_is_reported(caplog):
    context = " ".join(["red"] * 40)
    answers = {"text": [context[20:119]], "answer_start": [20]}
    windows = examples(test=[{"id": 7, "question": "red?", "context": context, "answers": answers}])
    assert {(w["id"], w["start_positions"], w["end_positions"]) for w in windows} == {("7", 0, 0)}
    assert "answers that fit whole in no window (raise overlap): 1" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"context": None}, "the field 'context' is missing"),
        ({"answers": None}, "the field 'answers' is missing"),
        ({"question": " "}, "the field 'question' is empty"),
        ({"question": ["a"]}, "must be text"),
        ({"id": "q0-0"}, "duplicate id 'q0-0', first used at .*line 1"),
        (
            {
                "context": "salt red green blue river stone salt",
                "answers": {"text": ["salt"], "answer_start": [20]},
            },
            r"answer_start 20 points at 'rive', not at the answer 'salt' \(it occurs at 32\)",
        ),
        ({"answers": {"text": ["red"], "answer_start": [-2]}}, "whole number from 0"),
        ({"answers": {"text": ["red"], "answer_start": []}}, "1 texts but 0 answer_start"),
        ({"answers": [["red"]]}, "an answer must be text"),
        ({"question": "red " * 15}, "take 18 of max_length 24 .* no more context than the overlap"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(change, message, tmp_path):
    records = tiny_qa.questions(3)
    records[1] |= change
    path = tiny_qa.write_jsonl(tmp_path / "bad.jsonl", records)
    with pytest.raises(RelitError, match=f"bad.jsonl, line 2: .*{message}"):
        module(train=tiny_qa.questions(2), test=path).setup("fit")


def test_a_question_that_leaves_one_token_more_than_the_overlap_is_accepted():
    record = tiny_qa.questions(1)[0] | {"question": "red " * 14}
    words = len(record["context"].split())
    assert len(examples(test=[record])) == words - 6 > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": []}, "the train data has no records"),
        ({"val_fraction": 0.01}, "leaves the val set empty.* only 5 different values of 'context'"),
        ({"val_fraction": 0.1, "val": []}, "either val or val_fraction"),
        ({"val_fraction": 0.5, "test_fraction": 0.5}, "total less than 1"),
        ({"train": None}, "there is no train data"),
        ({"overlap": 24}, "overlap must be"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"tokenizer": None}, "has no tokenizer"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(RelitError, match=message):
        module(**{"train": tiny_qa.questions(5)} | options).setup("fit")
