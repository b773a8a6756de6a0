"""Which mappings are named sets, which are one source, and which are refused."""

import pytest
from datasets import Dataset, DatasetDict

from relit.datamodules import (
    BaseDataModule,
    Seq2SeqDataModule,
    TaskDataModule,
    TextClassifierDataModule,
)
from relit.runtime.errors import RelitError
from tests.support import tiny_seq2seq


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ({"../up": "a"}, "a name goes into files' names"),
        ({"a.b": "a"}, "a name goes into files' names"),
        ({"": "a"}, "a name goes into files' names"),
        ({"x" * 51: "a"}, "a name goes into files' names"),
        ({False: "a"}, "put quotes around a name such as no"),
        ({"dev": "a", "Dev": "b"}, "take for one folder"),
        ({2014: "a", "2014": "b"}, "take for one folder"),
        ({"news_mae": "a", "news": "b"}, "news_mae_loss could be a metric of either.*news-mae"),
        ({"news": None}, "test.news has no source"),
        ({}, "test names no set"),
        ({"source": "a", "web": "b"}, r"One source is \{source: .*named sets are \{first: \{sou"),
    ],
)
def test_bad_names_and_ambiguous_mappings_are_refused_at_once(sets, message):
    with pytest.raises(RelitError, match=message):
        Seq2SeqDataModule(test=sets)


def test_parallel_files_stay_one_source_and_can_be_a_named_set(tmp_path):
    for name, text in (("en", "red\nblue\n"), ("de", "green\nred\n")):
        (tmp_path / name).write_text(text)
    parallel = {"source": tmp_path / "en", "target": tmp_path / "de"}
    sets = {2014: parallel, "in_memory": tiny_seq2seq.pairs(3)}
    data = Seq2SeqDataModule(val=parallel, test=sets, tokenizer=tiny_seq2seq.tokenizer("t5"))
    assert len(data.val_dataloader().dataset) == 2
    sizes = {name: len(loader.dataset) for name, loader in data.test_dataloader().items()}
    assert sizes == {"2014": 2, "in_memory": 3}
    assert len(data.show_batch(split="test.in_memory")) == 3
    with pytest.raises(RelitError, match=r"one of train, .*test\.in_memory, not 'test\.web'"):
        data.show_batch(split="test.web")


def test_other_mappings_keep_their_meaning():
    assert next(iter(BaseDataModule(val={0: 7, 1: 8}).val_dataloader())).tolist() == [7, 8]
    table = Dataset.from_list([{"text": "a", "label": 1}])
    for given, message in (
        (DatasetDict(train=table, test=table), "cannot read a DatasetDict"),
        ({"text": ["a"], "label": [1]}, "names that are not the task's fields"),
    ):
        with pytest.raises(RelitError, match=message):
            TextClassifierDataModule(val=given, tokenizer="bytes", classes=[0, 1]).setup()


class Counting(TaskDataModule):
    record_fields = ("number",)

    def locate_source(self, source, split):
        assert split in ("train", "val")
        return [{"number": n} for n in range(source["start"], source["stop"])]

    def configure_task(self, records):
        self.validated = list(records("val")["number"])


def test_a_users_task_shows_its_own_mappings_by_train_or_source_keys():
    class Declared(Counting):
        source_keys = ("start", "stop")

    few, more = {"start": 0, "stop": 2}, {"start": 5, "stop": 8}
    for data, expected in (
        (Counting(few, val=more), [5, 6, 7]),
        (Declared(val=more), [5, 6, 7]),
        (Counting(few, val={"more": more, "few": few}), [5, 6, 7, 0, 1]),
    ):
        data.setup()
        assert data.validated == expected


def test_a_bad_record_names_its_set():
    good = [{"text": "a", "label": 1}]
    sets = {"fine": good, "faulty": [*good, {"label": 1}]}
    data = TextClassifierDataModule(val=sets, tokenizer="bytes", classes=[0, 1])
    assert [bad.origin for bad in data.find_bad_records("val")] == ["val.faulty, item 2"]
    assert data.find_bad_records("val.fine") == []
