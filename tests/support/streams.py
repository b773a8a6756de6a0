"""Shards in each format, and a task whose examples are its records' ids."""

import gzip
import hashlib
import json
import struct
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import zstandard
from pyarrow import parquet

from relit.datamodules import TaskDataModule
from relit.datamodules.pipeline.checking import required
from relit.runtime import ranks

SUFFIXES = (".jsonl", ".jsonl.gz", ".jsonl.zst", ".parquet", ".csv")


@dataclass(eq=False, repr=False, kw_only=True)
class Ids(TaskDataModule):
    """A record gives `copies` examples, 1 by default; with a negative id it is blank."""

    record_fields = ("id", "copies")

    def record_schema(self):
        return pa.schema({"id": pa.int64(), "copies": pa.int64()})

    def parse_record(self, record, labelled):
        row = {"id": int(required(record, "id")), "copies": int(record.get("copies", 1))}
        return None if row["id"] < 0 else row

    def example_schema(self, split):
        return pa.schema({"id": pa.int64()})

    def encode_records(self, records, split, notes):
        notes["barren records"] += sum(not record["copies"] for record in records)
        return [record for record in records for _ in range(record["copies"])]

    def transform_example(self, example, rng, split):
        return example | {"noise": int(rng.integers(2**62))}

    def collate_examples(self, examples, split):
        return {name: [example[name] for example in examples] for name in ("id", "noise")}

    def count_targets(self, batch):
        return {"loss": len(batch["id"])}


def stream(train, folder, task=Ids, **options):
    folders = {"cache_dir": folder / "counts", "shard_cache_dir": folder / "shards"}
    return task(train, **{"streaming": True, "batch_size": 4} | folders | options)


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), path, row_group_size=7)
    elif path.suffix == ".csv":
        path.write_text("".join(f"{cell}\n" for cell in ["id", *(r["id"] for r in records)]))
    else:
        text = "".join(json.dumps(record) + "\n" for record in records).encode()
        compress = {".gz": gzip.compress, ".zst": zstandard.compress}.get(path.suffix, bytes)
        path.write_bytes(compress(text))
    return path


def write_ids(folder, sizes, suffixes=(".jsonl",), first=0, **more):
    starts = list(accumulate(sizes, initial=first))
    for number, size in enumerate(sizes):
        records = [{"id": n, **more} for n in range(starts[number], starts[number] + size)]
        write(folder / f"part-{number:03}{suffixes[number % len(suffixes)]}", records)
    return folder


def write_mds(folder, shards, columns, zipped=False):
    """`shards` are lists of rows; `columns` maps names to str, bytes, int or ndarray:DTYPE."""
    folder.mkdir(parents=True)
    sizes = [8 if encoding == "int" else None for encoding in columns.values()]

    def cell(value, encoding):
        if encoding.startswith("ndarray:"):  # One axis, whose length is a uint32.
            return struct.pack("<BI", 4 | 2, len(value)) + np.array(value, encoding[8:]).tobytes()
        return {"int": struct.Struct("<q").pack, "str": str.encode}.get(encoding, bytes)(value)

    def saved(name, data):
        hashes = {"sha1": hashlib.sha1(data).hexdigest()}
        if zipped == name.endswith(".zstd"):
            (folder / name).write_bytes(data)
        return {"basename": name, "bytes": len(data), "hashes": hashes}

    entries = []
    for number, records in enumerate(shards):
        rows = []
        for record in records:
            cells = [cell(record[name], encoding) for name, encoding in columns.items()]
            lengths = [len(one) for one, size in zip(cells, sizes, strict=True) if size is None]
            rows.append(struct.pack(f"<{len(lengths)}I", *lengths) + b"".join(cells))
        offsets = accumulate(map(len, rows), initial=4 * (len(rows) + 2))
        data = struct.pack(f"<{len(rows) + 2}I", len(rows), *offsets) + b"".join(rows)
        name = f"shard.{number:05}.mds"
        entries.append(
            {
                "format": "mds",
                "samples": len(rows),
                "column_names": list(columns),
                "column_encodings": list(columns.values()),
                "column_sizes": sizes,
                "compression": "zstd" if zipped else None,
                "raw_data": saved(name, data),
                "zip_data": saved(f"{name}.zstd", zstandard.compress(data)) if zipped else None,
            }
        )
    Path(folder, "index.json").write_text(json.dumps({"version": 2, "shards": entries}))
    return folder


def following(loader, epoch=0, step=0, accumulate=1, limit=None, module=None):
    """Tell the loader what a trainer that has taken `step` steps of `epoch` would."""
    loader._follow(
        SimpleNamespace(
            lightning_module=module,
            training=True,
            current_epoch=epoch,
            fit_loop=SimpleNamespace(batch_idx=step * accumulate - 1),
            num_training_batches=limit or float("inf"),
            accumulate_grad_batches=accumulate,
            strategy=SimpleNamespace(root_device=SimpleNamespace(type="cpu")),
        )
    )
    return loader


def on_ranks(count, work):
    """What `work` returns as each rank in turn."""
    results = []
    for rank in range(count):
        with mock.patch.multiple(ranks, rank=lambda rank=rank: rank, world_size=lambda: count):
            results.append(work())
    return results


def ids(loader, field="id"):
    return [n for batch in loader if not batch["filler"] for n in batch[field]]
