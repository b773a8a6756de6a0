"""The caches: work is cut by bytes, answers signals, survives damage and stays linear."""

import hashlib
import json
import os
from itertools import count
from pathlib import Path

import pytest

from relit.datamodules import CausalLMDataModule, QADataModule
from relit.datamodules.pipeline import encoding, parts
from relit.datamodules.pipeline.cache import Cache
from relit.datamodules.pipeline.preparation import Preparation
from relit.datamodules.streaming import shard_space
from relit.datamodules.streaming.manifest import shard_changes
from relit.runtime.interruption import Interrupted
from relit.tasks import long_texts
from tests.support import tiny_causal, tiny_qa
from tests.support.streams import ids, stream, write, write_ids


def causal(source, folder, **options):
    options |= {"tokenizer": tiny_causal.tokenizer(), "max_length": 8, "streaming": False}
    return stream(source, folder, CausalLMDataModule, **options)


def windows(data):
    return [list(row) for row in data.train_dataloader().dataset["input_ids"]]


def test_the_fingerprint_is_that_of_whole_blocks_however_the_parts_are_cut(tmp_path, monkeypatch):
    def digest(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]

    numbers = [-1 if n % 9 == 0 else n for n in range(20_005)]
    rows = [{"id": n, "copies": 1, "origin": None, "group": 0} for n in numbers]
    blocks = [[r for r in rows[at : at + 10_000] if r["id"] >= 0] for at in (0, 10_000, 20_000)]
    monkeypatch.setattr(parts, "PART_BYTES", 50_000)
    data = stream([{"id": n} for n in numbers], tmp_path, streaming=False)
    assert data.train_dataloader().state_dict()["content"] == digest(list(map(digest, blocks)))
    assert len(list(tmp_path.glob("counts/*/*.arrow"))) > 2 * 3


def test_cutting_by_bytes_changes_no_example(tmp_path, monkeypatch):
    texts = [{"text": text} for text in tiny_causal.texts(30, longest=200)]
    whole = windows(causal(texts, tmp_path / "whole", val_fraction=0.3))
    sizes, encode = [], encoding._encoded

    def measuring(task, records, *rest):
        sizes.append(sum(len(record["text"]) for record in records[:-1]))
        return encode(task, records, *rest)

    monkeypatch.setattr(encoding, "_encoded", measuring)
    monkeypatch.setattr(encoding, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(parts, "PART_BYTES", 4000)
    assert windows(causal(texts, tmp_path / "cut", val_fraction=0.3)) == whole
    assert len(sizes) > 8 and max(sizes) < 1000


def test_a_signal_is_answered_inside_one_long_record(tmp_path, monkeypatch):
    monkeypatch.setattr(long_texts, "PIECE", 300)
    monkeypatch.setattr(long_texts, "OVERLAP", 100)
    data = causal([{"text": "red stone " * 3000}], tmp_path / "first")
    data.setup("fit")
    asked = count()
    cache = Cache(tmp_path / "second", signalled=lambda: next(asked) == 50)
    with pytest.raises(Interrupted):
        Preparation(data._options, data._task(), cache).examples("train")
    again = Preparation(data._options, data._task(), cache).examples("train")
    assert [list(row) for row in again.dataset["input_ids"]] == windows(data)


def test_a_long_context_is_stored_once(tmp_path):
    context = "red stone " * 2000
    record = {"id": "a", "question": "red", "context": context, "answer": "red", "answer_start": 0}
    options = tiny_qa.WINDOWS | {"tokenizer": tiny_qa.tokenizer(), "streaming": False}
    data = stream(None, tmp_path, QADataModule, test=[record], **options)
    first, *rest = data.test_dataloader().dataset["context"]
    assert first == context and len(rest) > 100 and not any(rest)


@pytest.mark.parametrize("pattern", ["000001.arrow", "*.arrow", "*.json", "0*", "index.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 20)])
def test_an_entry_that_was_cut_or_purged_is_rebuilt(pattern, damage, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(parts, "BLOCK_RECORDS", 4)
    path = write(tmp_path / "a.jsonl", [{"text": text} for text in tiny_causal.texts(10)])
    whole = windows(causal(path, tmp_path))
    for file in list(tmp_path.glob(f"counts/*/{pattern}")):
        damage(file)
    has_index = any(tmp_path.glob("counts/*/index.json"))
    assert windows(causal(path, tmp_path)) == whole
    assert ("is being rebuilt" in caplog.text) == has_index


@pytest.mark.parametrize("gigabytes", [1, 3e-5])
def test_the_shard_cache_is_listed_a_few_times_an_epoch(gigabytes, tmp_path, monkeypatch):
    listings, listing = [], shard_space.Space._list
    monkeypatch.setattr(shard_space.Space, "_list", lambda s: listings.append(1) or listing(s))
    folder = write_ids(tmp_path / "data", [1] * 200)
    loader = stream(folder, tmp_path, shuffle_window=2, shard_cache_gb=gigabytes).train_dataloader()
    assert sorted(ids(loader)) == list(range(200))
    sizes = [entry.stat().st_size for entry in tmp_path.glob("shards/*.arrow")]
    assert len(listings) <= 1 + 200 // (len(sizes) - 5) and len(sizes) > 30
    assert sum(sizes) <= gigabytes * 10**9


def test_changes_among_very_many_shards_are_named():
    before = {f"old/{n}": f"a{n}" for n in range(100_000)}
    changes = list(shard_changes(before, {f"new/{n}": f"b{n}" for n in range(1, 100_000)}))
    assert changes[:2] == ["old/0 is missing", "new/1 has changed"] and len(changes) == 100_000
