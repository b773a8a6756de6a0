"""MDS shards: MosaicML's own files, and damaged or unsafe ones."""

import json
import shutil

import numpy as np
import pytest

from relit import RelitError
from relit.datamodules import BaseDataModule
from relit.datamodules.sources.reading import read_records, source_signature
from tests.conftest import ROOT
from tests.support.streams import stream, write, write_mds

WRITTEN_BY_MOSAIC = ROOT / "tests/data/mds"


def loaded(source, folder=None):
    return [record for _, record in read_records(source, fields=())]


def streamed(source, folder):
    data = stream(None, folder, BaseDataModule, test=source, collator=list)
    return [record for batch in data.test_dataloader() for record in batch]


both_ways = pytest.mark.parametrize("read", [loaded, streamed])


def numbered(folder, first=0, **options):
    shards = [[{"id": first + n} for n in rows] for rows in ([0, 1], [], [2])]
    return write_mds(folder, shards, {"id": "int"}, **options)


def change_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index["shards"][0])
    (folder / "index.json").write_text(json.dumps(index))


@both_ways
def test_each_encoding_of_mosaics_own_writer(read, tmp_path):
    records = read(WRITTEN_BY_MOSAIC, tmp_path)
    assert len(records) == 3
    for n, record in enumerate(records):
        plain = {"text": f"서울 {n}", "blob": bytes([n, 255]), "count": -n, "small": n - 1}
        plain |= {"half": n / 2, "big": 10**30 + n, "real": n + 0.1, "exact": "0.10"}
        assert {name: record[name] for name in plain} == plain and record["meta"] == {"n": [n]}
        arrays = {
            "tokens": np.array([n, 70_000], np.int32),
            "free": np.full((2, 300), n, np.int8),
            "fixed": np.full((2, 2), n, np.uint16),
        }
        for name, array in arrays.items():
            np.testing.assert_array_equal(record[name], array, strict=True)
        exact = [record["raw_image"], record["png"], *record["pngs"]]
        assert [image.getpixel((2, 1)) for image in exact] == [(n, 100, 200)] * 4
        for image in (record["jpeg"], *record["jpegs"]):
            assert image.getpixel((2, 1)) == pytest.approx((n, 100, 200), abs=3)


@both_ways
def test_a_merged_index_covers_the_nested_ones(read, shared_data, tmp_path):
    folder = shared_data / "mds/naive"
    merged = read(folder, tmp_path)
    assert len(merged) == 5 and merged[0] == {"dept": "Finance", "id": "36636"}
    assert read(folder / "index.json", tmp_path) == merged
    shutil.copytree(
        folder, tmp_path / "nested", ignore=lambda at, _: ["index.json"] * (at == str(folder))
    )
    assert read(tmp_path / "nested", tmp_path) == merged[3:] + merged[:3]
    assert read(f"{folder}/2*", tmp_path) == merged[3:] + merged[:3]


@both_ways
def test_shards_beside_other_files_and_an_index_that_is_none(read, tmp_path, caplog):
    numbered(tmp_path / "data/a", zipped=True)
    write(tmp_path / "data/b/index.json", [{"id": 3}, {"id": 4}])
    (tmp_path / "data/stray.mds").write_bytes(b"")
    assert [record["id"] for record in read(tmp_path / "data", tmp_path)] == [0, 1, 2, 3, 4]
    assert "stray.mds" in caplog.text
    with pytest.raises(RelitError, match=r"stray\.mds: no index\.json"):
        read(tmp_path / "data/stray.mds", tmp_path)


def test_a_shard_that_mosaic_has_decompressed_is_read(tmp_path):
    folder = numbered(tmp_path / "zipped", zipped=True)
    for shard in numbered(tmp_path / "plain").glob("*.mds"):
        shard.rename(folder / shard.name)
        (folder / f"{shard.name}.zstd").unlink()
    assert loaded(folder) == [{"id": 0}, {"id": 1}, {"id": 2}]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"column_encodings": ["pkl"]}, "'id' is pickled"),
        ({"column_encodings": ["ndarray:object"]}, "unknown encoding 'ndarray:object'"),
        ({"column_encodings": ["png"]}, r"00000\.mds, row 1: the column 'id' is not valid png"),
        ({"column_sizes": [4]}, r"00000\.mds, row 1: is corrupt"),
        ({"samples": 3}, r"00000\.mds: .* does not hold the index's 3 rows"),
        ({"format": "json"}, "in the format 'json'"),
        ({"raw_data": None}, "is not a valid MDS index"),
    ],
)
@both_ways
def test_a_bad_index_is_refused(read, change, message, tmp_path):
    folder = numbered(tmp_path / "data")
    change_index(folder, lambda entry: entry.update(change))
    with pytest.raises(RelitError, match=message):
        read(folder, tmp_path)


@pytest.mark.parametrize(
    "name", ["../other/shard.00000.mds", "{}/other/shard.00000.mds", "a\\..\\b"]
)
def test_an_index_cannot_point_outside_its_folder(name, tmp_path):
    folder, _ = numbered(tmp_path / "data"), numbered(tmp_path / "other")
    change_index(folder, lambda entry: entry["raw_data"].update(basename=name.format(tmp_path)))
    with pytest.raises(RelitError, match="outside the index's folder"):
        loaded(folder)


@pytest.mark.parametrize("zipped", [False, True])
@both_ways
def test_a_damaged_or_missing_shard_is_named(read, zipped, tmp_path):
    folder = numbered(tmp_path / "data", zipped=zipped)
    (shard,) = folder.glob("shard.00002*")
    content = shard.read_bytes()
    for damaged, cause in ((content[:-1], "bytes, not"), (content[:-1] + b"?", "sha1 hash")):
        shard.write_bytes(damaged)
        with pytest.raises(RelitError, match=f"{shard}: is corrupt .*{cause}"):
            read(folder, tmp_path)
    shard.unlink()
    with pytest.raises(RelitError, match=f"{shard}: no such file"):
        read(folder, tmp_path)


def test_an_index_given_alone_notices_a_changed_shard(tmp_path):
    index = numbered(tmp_path / "data") / "index.json"
    before = source_signature(index)
    (tmp_path / "data/shard.00000.mds").write_bytes(b"other")
    assert source_signature(index) != before
