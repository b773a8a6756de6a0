"""From records and parallel files to batches."""

import gzip
from types import SimpleNamespace

import pytest

from relit import RelitError
from relit.datamodules import Seq2SeqDataModule
from relit.lit_modules import Seq2SeqModule
from tests.support.tiny_qa import write_jsonl
from tests.support.tiny_seq2seq import TOKENS, network, pairs, text_options, tokenizer


def batch_of(source, split="test", kind="t5", **options):
    data = Seq2SeqDataModule(**{split: source}, batch_size=64, **text_options(kind) | options)
    module = Seq2SeqModule(network(kind), tokenizer=tokenizer(kind), scorers=[])
    data.attached_module = lambda: module
    (batch,) = getattr(data, f"{split}_dataloader")()
    return SimpleNamespace(**batch)


def spelled(row):
    return " ".join("-" if token < 0 else TOKENS[token] for token in row.tolist())


def files(folder, **contents):
    for side, content in contents.items():
        (folder / side).write_bytes(content.encode())
    return {side: str(folder / side) for side in contents}


@pytest.mark.parametrize(
    ("kind", "inputs", "labels"),
    [
        ("t5", "reverse red </s> <pad>", "blue </s> -"),
        ("bart", "<s> reverse red </s> <pad>", "<s> blue </s> -"),
        ("gpt2", "reverse red = blue </s> </s> </s>", "- - - blue </s> - -"),
        ("llama", "<s> reverse red = blue </s> </s> </s>", "- - - - blue </s> - -"),
    ],
)
def test_only_the_target_and_its_real_end_token_are_labelled(kind, inputs, labels):
    records = [{"source": "red", "target": "blue"}, {"source": "red red", "target": "blue blue"}]
    batch = batch_of(records, kind=kind)
    assert (spelled(batch.input_ids[0]), spelled(batch.labels[0])) == (inputs, labels)
    assert batch.target_lengths == (batch.labels != -100).sum(dim=1).tolist()


@pytest.mark.parametrize(
    ("kind", "prompt"), [("t5", "reverse red green </s>"), ("gpt2", "reverse red green =")]
)
def test_long_texts_are_cut_and_counted_but_references_stay_whole(kind, prompt, caplog):
    long = {"source": "red green blue", "target": "river  Stone cloud"}
    records = [long, {"source": "red green", "target": "river stone"}]
    batch = batch_of(records, kind=kind, max_source_length=4, max_target_length=3)
    assert [spelled(ids) for ids in batch.prompts] == [prompt] * 2
    assert spelled(batch.labels[0]).endswith("river <unk> </s>")
    assert batch.source_truncated == batch.target_truncated == [True, False]
    assert batch.references[0] == [long["target"]]
    for note in ("max_source_length 4: 1", "max_target_length 3: 1", "does not know: 1"):
        assert note in caplog.text


def test_every_layout_gives_the_same_pairs(tmp_path):
    sources, targets = ['red\t"blue', "green\u2028stone"], ["blue red", "stone"]
    both = list(zip(sources, targets, strict=True))
    saved = files(tmp_path, source="\ufeff" + "\r\n".join(sources))
    saved["target"] = tmp_path / "a.DE.GZ"
    saved["target"].write_bytes(gzip.compress("\n".join([*targets, "", ""]).encode()))
    renamed = write_jsonl(tmp_path / "a.jsonl", [{"en": s, "de": t} for s, t in both])
    for source, options in [
        (saved, {}),
        (renamed, {"columns": {"source": "en", "target": "de"}}),
        ([{"translation": {"de": t, "en": s}} for s, t in both], {"languages": ("en", "de")}),
    ]:
        batch = batch_of(source, **options)
        assert (batch.source, batch.references) == (sources, [[target] for target in targets])


def test_true_labels_replace_the_references_but_not_the_loss_target(tmp_path):
    given = [["north", "south"], "cloud", "", None]
    batch = batch_of([{"source": "red", "target": "blue", "true_labels": one} for one in given])
    assert batch.references == [["north", "south"], ["cloud"], ["blue"], ["blue"]]
    assert {spelled(row) for row in batch.labels} == {"blue </s>"}
    saved = files(tmp_path, source="red\n", target="blue\n", true_labels="north\n")
    saved["true_labels"] = [saved["target"], saved["true_labels"]]
    assert batch_of(saved).references == [["blue", "north"]]


def test_empty_sides_are_skipped_in_training_only_and_always_counted(tmp_path, caplog):
    saved = files(tmp_path, source="red\n\ngreen\n\nblue\n", target="red\nstone\n\n\nblue\n")
    assert len(batch_of(saved, "train").index) == 2
    assert "which were skipped: 2" in caplog.text and "blank records were skipped: 1" in caplog.text
    assert batch_of(saved).source == ["red", "", "green", "blue"]
    assert "which were kept: 2" in caplog.text
    assert batch_of(saved["source"], "predict").source == ["red", "", "green", "", "blue"]


def test_an_edited_target_file_is_read_again(tmp_path):
    assert batch_of(files(tmp_path, source="red", target="blue")).references == [["blue"]]
    assert batch_of(
        files(tmp_path, target="green") | {"source": tmp_path / "source"}
    ).references == [["green"]]


def test_bad_files_are_named(tmp_path):
    saved = files(tmp_path, source="red\ngreen\nblue\n", target="red\ngreen\n")
    for source, message in [
        (saved, "source has 3 lines, but .*target has 2 lines"),
        ({"source": saved["source"]}, "has the keys .'source'.; parallel files are"),
        (saved | {"target": str(tmp_path / "lost")}, "lost"),
        (saved | {"target": ["red"]}, "must name one file"),
        (saved["source"], "for text, give test: .source: FILE"),
    ]:
        with pytest.raises(RelitError, match=message):
            batch_of(source)


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"source": "red"}, {}, "item 1: the field 'target' is missing"),
        ({"source": "red", "target": ["a"]}, {}, "'target' must be text"),
        ({"source": "a", "target": "b", "true_labels": "['c', 'd']"}, {}, "list saved as text"),
        ({"translation": {"en": "a", "de": "b"}}, {}, "set `languages`"),
        (None, {"separator": "="}, "separator is for decoder-only"),
        (None, {"max_source_length": 2}, "prefix and special tokens alone take 2"),
        (None, {"max_target_length": 0}, "at least 2"),
        (None, {"kind": "gpt2", "separator": None}, "drops the separator"),
        (None, {"kind": "bart", "max_source_length": 1025}, "only 1024 tokens of each"),
        (None, {"kind": "gpt2", "max_source_length": 20, "max_target_length": 13}, "32 tokens in"),
    ],
)
def test_bad_records_and_options_are_explained(record, options, message):
    with pytest.raises(RelitError, match=message):
        batch_of([record] if record else pairs(1), **options)
