"""What a stream does when its files repeat, its disk is full, or its counting takes long."""

import errno
import os

import pytest

from relit import RelitError
from relit.datamodules import Seq2SeqDataModule
from relit.runtime import progress
from tests.support import tiny_seq2seq
from tests.support.streams import ids, stream, write_ids


def test_one_file_may_serve_twice_in_parallel_text(tmp_path):
    first, second = tmp_path / "en", tmp_path / "de"
    first.write_text("red\nblue\n")
    second.write_text("river\nstone\n")

    def references(**files):
        options = {"test": files, "tokenizer": tiny_seq2seq.tokenizer("t5")}
        (batch,) = stream(None, tmp_path, Seq2SeqDataModule, **options).test_dataloader()
        return batch["references"]

    assert references(source=first, target=first) == [["red"], ["blue"]]
    both = references(source=first, target=second, true_labels=[second, first])
    assert both == [["river", "red"], ["stone", "blue"]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_full_disk_names_the_shard_cache(workers, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    data = stream(write_ids(tmp_path / "data", [3]), tmp_path, num_workers=workers)
    loader = data.train_dataloader()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(RelitError, match=r"shards: .*No space left.*shard_cache_dir"):
            list(loader)
    assert sorted(ids(loader)) == [0, 1, 2]


def test_a_shard_cache_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "shards").write_text("a file")
    with pytest.raises(RelitError, match=r"shards: .*Not a directory.*shard_cache_dir"):
        stream(write_ids(tmp_path / "data", [3]), tmp_path).train_dataloader()


def test_long_counting_shows_its_progress(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    stream(write_ids(tmp_path / "data", [3, 4]), tmp_path).train_dataloader()
    assert "counting the rows of the train data: shard 2 of 2, " in caplog.text
