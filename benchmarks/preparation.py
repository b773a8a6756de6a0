"""What preparing text costs: python benchmarks/preparation.py DATA [against|growth|shards]

DATA is a folder with wikitext2/ and multi30k/. Each measurement has a forked process of its own and
empty caches. Times are CPU seconds of all its threads, and memory is the peak of its anonymous
pages beyond those of the imports. Linux only.
"""

import argparse
import gzip
import json
import logging
import multiprocessing
import os
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoTokenizer

from relit.datamodules import BaseDataModule, CausalLMDataModule, Seq2SeqDataModule

MEGABYTE = 10**6
ROUNDS = 1  # With more, the comparison gives their medians.
SHARD_COUNTS = ((1000, 0), (10_000, 0), (1000, 100_000))
ENTRY = 600  # A shard of two short rows takes about this many bytes.
Work = Callable[[Path], object]


def anonymous_megabytes() -> float:
    found = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1000


def measure(work: Work) -> tuple[float, float]:
    """CPU seconds and megabytes. `work` is given an empty folder."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child() -> None:
        peak = before = anonymous_megabytes()

        def watch() -> None:
            nonlocal peak
            while True:
                peak = max(peak, anonymous_megabytes())
                time.sleep(0.05)

        threading.Thread(target=watch, daemon=True).start()
        with tempfile.TemporaryDirectory() as folder:
            start = time.process_time()
            work(Path(folder))
            sender.send((time.process_time() - start, peak - before))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    result = receiver.recv()
    process.join()
    return result


def write_records(path: Path, records: Iterable[dict[str, str]]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return path


def paragraphs(data: Path) -> list[str]:
    texts = (path.read_text(encoding="utf-8") for path in sorted(data.glob("wikitext2/*.raw")))
    return [line for text in texts for line in text.splitlines() if line.strip()]


def documents(lines: list[str], characters: int, count: int) -> list[dict[str, str]]:
    text = "\n".join(lines)
    text *= 1 + characters * count // len(text)
    return [{"text": text[n * characters : (n + 1) * characters]} for n in range(count)]


def relit_prepares(task: Any, tokenizer: Any, path: Path, cache: Path) -> None:
    task(path, tokenizer=tokenizer, cache_dir=cache).setup("fit")


def datasets_maps(encode: Callable[[Any], Any], path: Path, cache: Path) -> None:
    loaded = datasets.Dataset.from_json(str(path), cache_dir=str(cache))
    loaded.map(encode, batched=True, remove_columns=loaded.column_names)


def against(data: Path, folder: Path) -> None:
    gpt2, t5 = map(AutoTokenizer.from_pretrained, ("openai-community/gpt2", "google-t5/t5-small"))
    lines = paragraphs(data)
    sides = (gzip.decompress((data / f"multi30k/train.{x}.gz").read_bytes()) for x in ("en", "de"))
    pairs = zip(*(side.decode().splitlines() for side in sides), strict=True)

    def texts(batch: Any) -> Any:
        return gpt2(batch["text"], verbose=False)

    def translations(batch: Any) -> Any:
        return t5(batch["source"], text_target=batch["target"], truncation=True, max_length=512)

    causal = partial(relit_prepares, CausalLMDataModule, gpt2), partial(datasets_maps, texts)
    seq2seq = partial(relit_prepares, Seq2SeqDataModule, t5), partial(datasets_maps, translations)
    cases = {
        "Paragraphs": (causal, ({"text": line} for line in islice(cycle(lines), 10_000))),
        "Documents of 500 KB": (causal, documents(lines, MEGABYTE // 2, 8)),
        "Sentence pairs": (seq2seq, ({"source": en, "target": de} for en, de in pairs)),
    }
    print("| Records | MB | Seconds: relit, `datasets` | Ratio | Peak MB: relit, `datasets` |")
    for name, (works, records) in cases.items():
        path = write_records(folder / "records.jsonl", records)
        rounds = [[measure(partial(work, path)) for work in works] for _ in range(ROUNDS)]
        ours, theirs = (
            [statistics.median(one[side][kind] for one in rounds) for kind in range(2)]
            for side in range(2)
        )
        print(
            f"| {name} | {path.stat().st_size / MEGABYTE:.1f} | {ours[0]:.1f}, {theirs[0]:.1f} "
            f"| {ours[0] / theirs[0]:.2f}× | {ours[1]:.0f}, {theirs[1]:.0f} |",
            flush=True,
        )


def growth(data: Path, folder: Path) -> None:
    tokenizer, lines = AutoTokenizer.from_pretrained("openai-community/gpt2"), paragraphs(data)
    cases: dict[str, Callable[[int], Iterable[dict[str, str]]]] = {
        "Paragraphs": lambda n: ({"text": line} for line in islice(cycle(lines), 5000 * n)),
        "Documents of 500 KB": lambda n: documents(lines, MEGABYTE // 2, 4 * n),
        "One document": lambda n: documents(lines, MEGABYTE * n, 1),
    }
    print("| Records | MB | Seconds | Peak MB |")
    for name, records in cases.items():
        found = []
        for factor in (1, 10):
            path = write_records(folder / "records.jsonl", records(factor))
            work = partial(relit_prepares, CausalLMDataModule, tokenizer, path)
            found.append((path.stat().st_size / MEGABYTE, *measure(work)))
        sizes, seconds, peaks = (f"{a:.1f}, {b:.1f}" for a, b in zip(*found, strict=True))
        print(f"| {name} | {sizes} | {seconds} | {peaks} |", flush=True)


def shards(data: Path, folder: Path) -> None:
    def loader(corpus: Path, entries: int, scratch: Path) -> Any:
        options: dict[str, Any] = {
            "batch_size": 100,
            "collator": list,
            "cache_dir": folder / "counts",
        }
        options |= {"shard_cache_dir": corpus / ".cache", "shard_cache_gb": entries * ENTRY / 1e9}
        return BaseDataModule(corpus, streaming=True, **options).train_dataloader()

    def epoch(corpus: Path, entries: int, scratch: Path) -> None:
        assert sum(map(len, loader(corpus, entries, scratch))) > 0

    print("| Shards | Other entries in the cache | Seconds to count | Seconds for an epoch |")
    for count, others in SHARD_COUNTS:
        (cache := folder / f"{count}-{others}" / ".cache").mkdir(parents=True)
        for number in range(count):
            write_records(cache.parent / f"{number}.jsonl", [{"text": "river"}] * 2)
        for number in range(others):
            (cache / f"{number}.arrow").write_bytes(bytes(ENTRY))
        # There is room for about half of the shards, so the epoch both fills the cache and evicts.
        given = cache.parent, others + count // 2
        counting, reading = (measure(partial(work, *given))[0] for work in (loader, epoch))
        print(f"| {count:,} | {others:,} | {counting:.1f} | {reading:.1f} |", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (against, growth, shards)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    datasets.disable_progress_bars()
    logging.getLogger("relit").setLevel(logging.ERROR)
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](arguments.data, Path(scratch))
