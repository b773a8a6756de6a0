"""Streams of 1 and 10 million short rows, against `datasets`: python benchmarks/streaming.py

Both shuffle the same files and hand out each row as a dict: relit a whole epoch, `datasets` its
first million rows. Each measurement has a process of its own and an empty shard cache. Times are
CPU seconds of all its threads, and memory is how far it grows beyond the imports. Linux only.
"""

import argparse
import json
import multiprocessing
import random
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets
import pyarrow as pa
from pyarrow import parquet

from relit.datamodules import BaseDataModule

SHARD_ROWS = 31_250
BATCH = 250
RESUME_AT = 0.9
DATASETS_ROWS = 1_000_000
WORDS = ["river", "stone", "cloud", "north", "salt", "iron", "wind", "rain", "green", "three"]


def write_corpus(folder: Path, rows: int, suffix: str) -> None:
    folder.mkdir()
    texts = [" ".join(random.Random(n).choices(WORDS, k=10)) for n in range(SHARD_ROWS)]
    for start in range(0, rows, SHARD_ROWS):
        ids, path = range(start, start + SHARD_ROWS), folder / f"{start:09}.{suffix}"
        if suffix == "parquet":
            parquet.write_table(pa.table({"id": list(ids), "text": texts}), path)
        else:
            pairs = zip(ids, texts, strict=True)
            path.write_text("".join(f'{{"id": {n}, "text": "{text}"}}\n' for n, text in pairs))


def loader(corpus: Path) -> Any:
    data = BaseDataModule(
        corpus,
        streaming=True,
        batch_size=BATCH,
        collator=list,
        cache_dir=corpus.parent / "counts",
        shard_cache_dir=corpus.parent / "shards",
        shard_cache_gb=0.2,
    )
    return data.train_dataloader()


def count(corpus: Path, rows: int) -> None:
    assert len(loader(corpus)) * BATCH == rows


def first_resumed_batch(corpus: Path, rows: int) -> None:
    batches = loader(corpus)
    trainer = SimpleNamespace(  # As a trainer stands after loading a checkpoint.
        training=True,
        current_epoch=0,
        fit_loop=SimpleNamespace(batch_idx=int(RESUME_AT * len(batches))),
        num_training_batches=len(batches),
        accumulate_grad_batches=1,
        strategy=SimpleNamespace(root_device=SimpleNamespace(type="cpu")),
    )
    batches._follow(trainer)
    assert len(next(iter(batches))) == BATCH


def relit_epoch(corpus: Path, rows: int) -> None:
    assert sum(row["id"] for batch in loader(corpus) for row in batch) == rows * (rows - 1) // 2


def datasets_start(corpus: Path, rows: int) -> None:
    files = sorted(corpus.iterdir())
    builder = "parquet" if files[0].suffix == ".parquet" else "json"
    stream = datasets.load_dataset(
        builder,
        data_files=list(map(str, files)),
        split="train",
        streaming=True,
        cache_dir=str(corpus.parent / "datasets"),
    ).shuffle(seed=0, buffer_size=10_000)
    assert sum("id" in row for row in islice(stream, DATASETS_ROWS)) == min(rows, DATASETS_ROWS)


def megabytes(name: str) -> float:
    found = re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def timed(work: Callable[[Path, int], None], corpus: Path, rows: int) -> dict[str, float]:
    before, start = megabytes("VmRSS"), time.process_time()
    work(corpus, rows)
    seconds = time.process_time() - start
    return {"seconds": round(seconds, 2), "MB": round(megabytes("VmHWM") - before)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--formats", nargs="+", default=["jsonl", "parquet"])
    options = parser.parse_args()
    if any(rows <= 0 or rows % SHARD_ROWS for rows in options.rows):
        parser.error(f"--rows must be multiples of {SHARD_ROWS}")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    for suffix in options.formats:
        for rows in options.rows:
            with tempfile.TemporaryDirectory() as folder:
                corpus, results = Path(folder, "corpus"), {}
                write_corpus(corpus, rows, suffix)
                for work in (count, first_resumed_batch, relit_epoch, datasets_start):
                    shutil.rmtree(corpus.parent / "shards", ignore_errors=True)
                    with multiprocessing.get_context("fork").Pool(1) as pool:
                        results[work.__name__] = pool.apply(timed, (work, corpus, rows))
            ours = rows / results["relit_epoch"]["seconds"]
            theirs = min(rows, DATASETS_ROWS) / results["datasets_start"]["seconds"]
            print(f"{suffix}, {rows:,} rows: {json.dumps(results)}")
            print(f"  rows/s: {ours:,.0f} against {theirs:,.0f}, {ours / theirs:.2f}x", flush=True)


if __name__ == "__main__":
    main()
