"""relit against Hugging Face's Trainer: the same examples, batch size, precision and optimiser.

python benchmarks/speed.py DATA [WORK ...] [--rounds 3] [--batches 1] [--baseline CHECKOUT]

It prints the Markdown table of docs/benchmarks.md. DATA holds squad/, wmt14/, wikitext2/ and
photos/, as speed_works.py reads them. Any work runs in bf16 with "-bf16" after its name. The work
chat-lora needs `pip install trl`. For a card, see gpu.py.
"""

import argparse
import importlib.util
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
import transformers as hf
import transformers.trainer
from speed_sides import Turns, parts, run_relit, run_trainer
from speed_works import WORKS, Size
from torch.utils.flop_counter import FlopCounterMode

BF16_WORKS = ["qa-train-bf16", "seq2seq-train-bf16", "causal-lm-bf16"]
# A process that forks must not have computed, as torch's threads would be lost in the child.
FORK = multiprocessing.get_context("fork")


@dataclass
class Side:
    seconds: list = field(default_factory=list)  # Of each timed turn.
    texts: list = field(default_factory=list)
    peak_gib: float = 0.0


@dataclass
class Row:
    title: str
    bf16: bool
    examples: int
    flops: float | None
    sides: dict[str, Side]


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, FORK) as pool:
        return pool.submit(function, *arguments).result()


def measure(options, name):
    """The sides take turns step by step, so that a slow spell of the machine falls on all."""
    title, prepare = WORKS[name.removesuffix("-bf16")]
    work, bf16 = prepare(options.data, Size(options.rounds, options.batches)), "-bf16" in name
    runs = {"relit": partial(run_relit, Path(__file__).resolve().parents[1])}
    if not options.no_trainer:
        runs["Trainer"] = run_trainer
    if options.baseline and (not work.lora or (options.baseline / "datamodules/chat.py").exists()):
        runs["baseline"] = partial(run_relit, options.baseline.resolve())
    timed = range(0 if work.decode else work.batch_size, len(work.examples))
    sides = {who: Side() for who in runs}
    with ExitStack() as processes:
        pipes = {
            who: processes.enter_context(started(partial(run, work, options.rounds, bf16), options))
            for who, run in runs.items()
        }
        flops = None if work.generation or work.lora else useful_flops(work, timed)
        for pipe in pipes.values():
            pipe.recv()  # It has loaded its model.
        turns = options.rounds if work.decode else options.rounds * options.batches
        for turn in range(0 if work.decode else -1, turns):  # Training has a step to warm up.
            for who, side in sides.items():
                pipes[who].send("go")
                seconds, side.peak_gib, texts = pipes[who].recv()
                side.seconds += [seconds] if turn >= 0 else []
                side.texts += texts
    return Row(f"{title}, bf16" if bf16 else title, bf16, len(timed), flops, sides)


@contextmanager
def started(run, options):
    """A side in a process of its own, and the pipe to it. It ends before it can save anything."""
    ours, theirs = FORK.Pipe()

    def side(folder):
        ours.close()  # So that it ends, and frees its memory, if this process is killed.
        run(Path(folder), Turns(theirs, options.clock))

    with tempfile.TemporaryDirectory() as folder:
        process = FORK.Process(target=side, args=(folder,))
        process.start()
        theirs.close()  # So that a side's failure ends the wait for it.
        try:
            yield ours
        finally:
            process.kill()
            process.join()


def useful_flops(work, timed):
    """torch's count for the timed examples, each alone and so with no padding.

    It is quadratic in an example's lengths, so a few examples cut short determine it exactly.
    """
    model = work.model()
    model.set_attn_implementation("eager")  # The counter does not see into the fused kernel.
    examples = [work.examples[at] for at in timed]

    def terms(example):
        lengths = [1, *(len(value) for value in example.values() if isinstance(value, list))]
        return tuple(a * b for a in lengths for b in lengths)

    counts = {}
    for number, example in zip(range(16), cycle(examples)):
        short = {  # Equal lengths stay equal, as a causal model's labels must.
            key: value[: 2 + hash((number, len(value))) % 16] if isinstance(value, list) else value
            for key, value in example.items()
        }
        if terms(short) not in counts:
            with torch.no_grad(), FlopCounterMode(display=False) as counter:
                model(**{key: torch.as_tensor(value)[None] for key, value in short.items()})
            counts[terms(short)] = counter.get_total_flops()
    factors = np.linalg.lstsq(list(counts), list(counts.values()))[0]
    forward = sum(factors @ terms(example) for example in examples)
    return forward if work.decode else 3 * forward  # Backward costs twice as much as forward.


def matmul_rate(bf16, clock):
    """The best FLOPs per second that either of torch's libraries reaches on large matrices."""
    matrix = torch.randn(2048, 2048, dtype=torch.bfloat16 if bf16 else None)
    products = [partial(torch.nn.functional.linear, matrix, matrix)]
    if torch.backends.mkldnn.is_available() and not bf16:  # In bf16, torch turns to it by itself.
        products += [
            partial(torch.ops.mkldnn._linear_pointwise, matrix, matrix, None, "none", [], "")
        ]
    seconds = []
    for product in products * 4:
        start = clock()
        product()
        seconds.append(clock() - start)
    return 2 * len(matrix) ** 3 / min(seconds)


def ratio(row, other, rounds):
    """How many times as fast relit is over all rounds, and the range of the single rounds."""
    ours, theirs = (parts(row.sides[who].seconds, rounds) for who in ("relit", other))
    single = [sum(b) / sum(a) for a, b in zip(ours, theirs, strict=True)]
    overall = sum(map(sum, theirs)) / sum(map(sum, ours))
    return f"{overall:.2f}× ({min(single):.2f}–{max(single):.2f})"


def table(rows, limits, rounds):
    names = [who for who in ("Trainer", "baseline", "relit") if any(who in r.sides for r in rows)]
    others = names[:-1]
    header = ["Work", *names, *(f"Against {who}" for who in others)]
    header += [f"Peak GiB: {', '.join(names)}", "relit's share of the limit"]
    lines, notes = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"], []
    for row in rows:
        sides, ours = [row.sides.get(who) for who in names], row.sides["relit"]
        cells = [row.title]
        cells += [f"{row.examples / sum(side.seconds):.2f}" if side else "" for side in sides]
        cells += [ratio(row, who, rounds) if who in row.sides else "" for who in others]
        cells.append(", ".join(f"{side.peak_gib:.2f}" if side else "–" for side in sides))
        cells.append(f"{row.flops / sum(ours.seconds) / limits[row.bf16]:.0%}" if row.flops else "")
        lines.append(f"| {' | '.join(cells)} |")
        for who in others if ours.texts else ():
            same = sum(a == b for a, b in zip(ours.texts, row.sides[who].texts, strict=True))
            notes.append(f"{row.title}: {same} of {len(ours.texts)} texts equal {who}'s.")
    for bf16, limit in limits.items():
        notes.append(f"The limit in {'bf16' if bf16 else 'float32'} is {limit / 1e9:.0f} GFLOP/s.")
    return "\n".join([*lines, "", *notes])


def main():
    has_bf16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
    works = [*WORKS, *(BF16_WORKS if has_bf16 else [])]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("works", nargs="*", default=works, help=", ".join(works))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", type=int, default=1, help="in each round")
    parser.add_argument("--baseline", type=Path, help="another checkout of relit, as a third side")
    parser.add_argument("--no_trainer", action="store_true", help="leave Trainer's side out")
    parser.add_argument(
        "--cpu_time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="for a busy machine, with OMP_NUM_THREADS=1",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.works if name.removesuffix("-bf16") not in WORKS]:
        parser.error(f"there is no work named {unknown[0]}; choose from {', '.join(works)}")
    needs_trl = not options.no_trainer and any("chat-lora" in name for name in options.works)
    if needs_trl and not importlib.util.find_spec("trl"):
        parser.error("chat-lora needs `pip install trl`; or name the other works")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    hf.logging.disable_progress_bar()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    rows, limits, failed = [], {}, []
    for name in options.works:
        start = time.perf_counter()
        try:
            rows.append(row := in_new_process(measure, options, name))
        except (EOFError, ConnectionError):  # The other works' rows are still worth having.
            failed.append(name)
            print(f"{name}: a side failed, or ran out of memory", file=sys.stderr, flush=True)
            continue
        # Again for each work, as a shared machine has slow spells.
        rate = in_new_process(matmul_rate, row.bf16, options.clock)
        limits[row.bf16] = max(rate, limits.get(row.bf16, 0.0))
        line = table([row], limits, options.rounds).splitlines()[2]
        print(f"{line} took {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    if rows:
        print(f"\nExamples per second on {torch.get_num_threads()} threads.\n")
        print(table(rows, limits, options.rounds))
    if failed:
        raise SystemExit(f"These works failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
