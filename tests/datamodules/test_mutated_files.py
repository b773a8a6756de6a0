"""However an MDS shard or a py150 line is damaged, it gives records or one clear error."""

import json
import random
import shutil
from collections import Counter

import pytest
from fsspec.compression import compr

from relit import RelitError
from relit.datamodules import BaseDataModule
from relit.datamodules.sources.faults import BadRecord
from relit.datamodules.sources.mds import find_data
from relit.datamodules.sources.reading import read_records
from relit.datamodules.text.sequence_files import read_files
from tests.conftest import ROOT
from tests.support.streams import stream

ODD_VALUES = [None, True, -1, 0, 2, 10**30, 1.5, float("inf"), "", "x", "\ud83d", [], [[0]], {}]
TREE = [
    {"type": "Module", "children": [1, 4]},
    {"type": "Assign", "children": [2, 3]},
    {"type": "NameStore", "value": "é"},
    {"type": "Num", "value": "7"},
    {"type": "Str", "value": "a b"},
]


def with_changed_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        # Lengths and offsets lie near the start.
        at = rng.randrange(min(len(content), rng.choice([30, 3000, len(content)])))
        size = 1 if rng.random() < 0.9 else rng.randrange(4)
        content[at : at + 1] = bytes(
            rng.choice([0, 1, 255, rng.randrange(256)]) for _ in range(size)
        )
    return bytes(content)


def with_a_changed_value(value, rng):
    value = json.loads(json.dumps(value))
    parent = value
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (parent[key] and isinstance(parent[key], dict | list) and rng.random() < 0.85):
            break
        parent = parent[key]
    if rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = rng.choice(ODD_VALUES)
    return value


def outcome(read, folder):
    try:
        return len(read())
    except RelitError as error:
        assert str(error).startswith(str(folder)) and "\n" not in str(error)
        return "refused"


@pytest.fixture
def mds(tmp_path):
    """MosaicML's own shard with every encoding, unpacked and with no hash to give damage away."""
    folder = shutil.copytree(ROOT / "tests/data/mds", tmp_path / "mds")
    index = json.loads((folder / "index.json").read_text())
    (entry,) = index["shards"] = index["shards"][:1]
    with (folder / entry["zip_data"]["basename"]).open("rb") as file:
        content = compr["zstd"](file, mode="rb").read()
    entry |= {"zip_data": None, "compression": None}
    entry["raw_data"]["hashes"] = {}
    (folder / "index.json").write_text(json.dumps(index))
    shard = folder / entry["raw_data"]["basename"]
    shard.write_bytes(content)
    return folder, index, shard, content, entry["samples"]


@pytest.mark.filterwarnings("ignore")
def test_a_mutated_mds_shard(mds, tmp_path):
    folder, _, shard, content, rows = mds
    rng, seen = random.Random(0), Counter()

    def streamed():
        data = stream(None, tmp_path / str(number), BaseDataModule, test=folder, collator=list)
        return [record for batch in data.test_dataloader() for record in batch]

    for number in range(600):
        shard.write_bytes(with_changed_bytes(content, rng))
        found = outcome(lambda: list(read_records(folder, fields=())), folder)
        seen[found] += 1
        if number % 30 == 0:
            assert outcome(streamed, folder) == found
    assert set(seen) == {rows, "refused"}


def test_a_mutated_mds_index(mds):
    folder, index, _, _, rows = mds
    rng, seen = random.Random(0), Counter()

    def read():
        shards = find_data(folder, [".parquet"])
        return [record for shard in shards for record in shard.records()]

    for _ in range(600):
        changed = index | {"shards": with_a_changed_value(index["shards"], rng)}
        (folder / "index.json").write_text(json.dumps(changed))
        seen[outcome(read, folder)] += 1
    assert seen[rows] and seen["refused"] and set(seen) <= {0, rows, "refused"}


def test_a_mutated_py150_line_spoils_only_itself(tmp_path):
    rng, line = random.Random(0), json.dumps(TREE, ensure_ascii=False).encode()
    mutated = [with_changed_bytes(line, rng).replace(b"\n", b"?") for _ in range(1000)]
    mutated += [json.dumps(with_a_changed_value(TREE, rng)).encode() for _ in range(1000)]
    path = tmp_path / "trees.json"
    path.write_bytes(b"".join(line + b"\n" + other + b"\n" for other in mutated))
    records = list(read_files(path, "py150", None))
    assert [origin for origin, _ in records] == [f"{path}, line {n + 1}" for n in range(4000)]
    whole = "Module Assign NameStore %C3%A9 Num 7 Str a%20b"
    assert {record["text"] for _, record in records[::2]} == {whole}
    bad = [record for _, record in records if isinstance(record, BadRecord)]
    assert 1000 < len(bad) < 2000 and not any("\n" in str(record) for record in bad)
    for _, record in records:
        if not isinstance(record, BadRecord):
            assert len(record["text"].split(" ")) == len(record["kinds"])
