"""QA data as it is published: offsets that are off or missing, no ids, and MRQA's layout."""

import gzip
import json

import datasets
import pytest

from relit import RelitError
from relit.datamodules import QADataModule
from tests.support import tiny_qa

CONTEXT = "salt red green. blue river salt, north stone."


def question(*answers, context=CONTEXT, **fields):
    listed = [{"text": text, "answer_start": start} for text, start in answers]
    return {"id": "q", "question": "red?", "context": context, "answers": listed} | fields


@pytest.fixture(params=[False, True], ids=["loaded", "streamed"])
def batch_of(request, tmp_path):
    def first_batch(source, split="test"):
        options = {"streaming": request.param, "shard_cache_dir": tmp_path / "shards"}
        data = QADataModule(**{split: source}, tokenizer=tiny_qa.tokenizer(), **options)
        return next(iter(getattr(data, f"{split}_dataloader")()))

    return first_batch


def targets(batch):
    """Each window's target, as the characters of its context."""
    spans = zip(batch["offsets"], batch["start_positions"], batch["end_positions"], strict=True)
    return [(at[start, 0], at[end, 1]) if start >= 0 else None for at, start, end in spans]


@pytest.mark.parametrize(("given", "start"), [(26, 27), (28, 27), (22, 27), (32, 27), (2, 0)])
def test_an_offset_moves_to_the_nearest_occurrence(batch_of, given, start, caplog):
    assert targets(batch_of([question(("salt", given))])) == [(start, start + 4)]
    assert "answer_start was slightly off" in caplog.text


def test_an_offset_may_count_utf16_units(batch_of):
    context = "😀 " * 9 + "red north red"
    units = len(context[:18].encode("utf-16-le")) // 2

    assert targets(batch_of([question(("red", units), context=context)])) == [(18, 21)]


def test_an_offset_further_off_is_refused_with_the_nearest(batch_of):
    with pytest.raises(RelitError, match=r"answer_start 21 .*it occurs at 27"):
        batch_of([question(("salt", 21))])


@pytest.mark.parametrize("missing", [-1, None, "", float("nan")])
def test_a_reference_without_an_offset_is_scored_but_not_trained_on(batch_of, missing):
    records = [question(("the sea", missing), ("salt", 27)), question(("salt", missing), id="r")]
    batch = batch_of(records)
    assert batch["references"] == [["the sea", "salt"], ["salt"]]
    assert targets(batch) == [(27, 31), None]
    with pytest.raises(RelitError, match=r"item 2: no answer has an answer_start.*'salt' occurs 2"):
        batch_of(records, "train")


def test_a_table_needs_no_ids_or_offsets(batch_of, tmp_path, caplog):
    rows = ["question,context,answer", *(f'red?,"{CONTEXT}",{a}' for a in ("river", "sea"))]
    (tmp_path / "a.csv").write_text("\n".join(rows))
    batch = batch_of(tmp_path / "a.csv")
    assert batch["id"] == ["0", "1"]
    assert batch["references"] == [["river"], ["sea"]] and targets(batch) == [(21, 26), None]
    assert "occur only once" in caplog.text


def test_what_dataset_to_csv_writes_is_read(batch_of, tmp_path):
    answers = {"text": ["salt", "river salt, north"] * 4, "answer_start": [27, 21] * 4}
    datasets.Dataset.from_list([question(answers=answers)]).to_csv(tmp_path / "a.csv")
    assert "array(" in (tmp_path / "a.csv").read_text()
    batch = batch_of(tmp_path / "a.csv")
    assert batch["references"] == [answers["text"]] and targets(batch) == [(27, 31)]


def mrqa_question(qid, text, first, last):
    detected = [{"text": text, "char_spans": [[first, last]], "token_spans": [[0, 0]]}]
    return {"qid": qid, "question": "red?", "answers": [text, "sea"], "detected_answers": detected}


def test_mrqa_is_read_from_its_own_files_and_as_datasets_has_it(batch_of, tmp_path):
    asked = [mrqa_question("a", "Salt", 27, 30), mrqa_question("b", "the river", 21, 25)]
    lines = [{"header": {"dataset": "Toy", "split": "dev"}}, {"context": CONTEXT, "qas": asked}]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, lines)).encode()))
    flat = [
        one
        | {"context": CONTEXT}
        | {"detected_answers": {"char_spans": [{"start": [first], "end": [last]}]}}
        for one, (first, last) in zip(asked, [(27, 30), (21, 25)], strict=True)
    ]
    for source in (tmp_path / "a.jsonl.gz", flat):
        batch = batch_of(source)
        assert batch["id"] == ["a", "b"] and targets(batch) == [(27, 31), (21, 26)]
        assert batch["references"] == [["Salt", "sea"], ["the river", "sea"]]


def test_squad_may_have_an_article_or_a_paragraph_on_each_line(batch_of, tmp_path):
    paragraphs = [{"context": CONTEXT, "qas": [question(("red", 5), id=key)]} for key in "ab"]
    for name, lines in {"a": paragraphs, "b": [{"paragraphs": [p]} for p in paragraphs]}.items():
        batch = batch_of(tiny_qa.write_jsonl(tmp_path / f"{name}.jsonl", lines))
        assert batch["id"] == ["a", "b"] and targets(batch) == [(5, 8)] * 2
