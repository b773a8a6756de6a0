"""How long ranks wait for each other: by count for many layouts, and timed on two real ranks.

python benchmarks/ranks.py DATA [--baseline CHECKOUT] [--rounds 3] [--steps 4] [--count_only]

It prints the Markdown tables of docs/benchmarks.md. DATA holds wikitext2/. The timed part needs two
free cores, and about 4 GiB for each side.
"""

import argparse
import json
import logging
import os
import socket
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from speed import FORK, Row, Side, in_new_process, ratio
from speed_sides import Turns, run_relit, run_trainer
from speed_works import Work, from_relit

MODEL = "distilbert/distilgpt2"
BATCH_SIZE, REAL_RANKS, RANDOM_STEPS = 4, 2, 200
# Each is a number of ranks, and of micro-batches in a step.
LAYOUTS = [(2, 1), (8, 1), (64, 1), (8, 4), (1, 8)]


def random_steps(examples, global_batch):
    """[steps, global_batch] indices of examples."""
    rng = np.random.default_rng(0)
    return np.array([rng.permutation(examples)[:global_batch] for _ in range(RANDOM_STEPS)])


def counted_table(texts, rows):
    # The timed sides each import relit from a checkout of their own, so this process is apart.
    from relit.datamodules.pipeline.order import Step, StepLayout

    tokens = np.array([len(row) for row in rows])
    line_bytes = np.array(
        [len(json.dumps({"text": t}, ensure_ascii=False).encode()) for t in texts]
    )

    def loads(step, ranks, accumulate, costs):
        layouts = (StepLayout(BATCH_SIZE, accumulate, rank, ranks) for rank in range(ranks))
        known = None if costs is None else costs[step]
        shares = (Step(0, step, layout).micro_batches(known) for layout in layouts)
        return [[tokens[batch].sum() for batch in share] for share in shares]

    lines = [
        "| Ranks × micro-batches | Busy: in turn, loaded, streamed | Tokens in the largest "
        "micro-batch: in turn, loaded, streamed | Most that ranks could be busy |",
        "|---|---|---|---|",
    ]
    for ranks, accumulate in LAYOUTS:
        steps = random_steps(len(rows), ranks * accumulate * BATCH_SIZE)
        # [ways of dealing, steps, ranks, micro-batches]
        dealt = np.array(
            [
                [loads(step, ranks, accumulate, costs) for step in steps]
                for costs in (None, tokens, line_bytes)
            ]
        )
        means = tokens[steps].sum(axis=1) / ranks
        busy = means.sum() / dealt.sum(axis=3).max(axis=2).sum(axis=1)
        bound = means.sum() / np.maximum(means, tokens[steps].max(axis=1)).sum()
        shares = ", ".join(f"{share:.1%}" for share in busy)
        peaks = ", ".join(f"{peak:,}" for peak in dealt.max(axis=(1, 2, 3)))
        lines.append(f"| {ranks} × {accumulate} | {shares} | {peaks} | {bound:.1%} |")
    return "\n".join(lines)


def typical_steps(rows, rounds, steps):
    """A step to warm up, then a few that are as uneven as those of a whole run would be.

    They are taken at even distances from the random steps, sorted by how long a rank waits when
    examples are dealt in turn, and go to the rounds in turn.
    """
    drawn = random_steps(len(rows), REAL_RANKS * BATCH_SIZE)
    tokens = np.array([len(row) for row in rows])[drawn]
    by_rank = tokens.reshape(len(drawn), BATCH_SIZE, REAL_RANKS).sum(axis=1)
    ranked = drawn[np.argsort(np.ptp(by_rank, axis=1), kind="stable")]
    count = rounds * steps
    chosen = [ranked[int((number + 0.5) / count * len(ranked))] for number in range(count)]
    in_rounds = [step for first in range(rounds) for step in chosen[first::rounds]]
    return [ranked[0], *in_rounds]


def save_model(folder, width, tokenizer):
    """distilgpt2 at another width, as six ranks of the real one would not fit a small machine."""
    config = hf.AutoConfig.from_pretrained(MODEL, n_embd=width, n_head=width // 64)
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def work_of(rows, steps, folder, tokenizer):
    # Trainer gives a rank a run of examples where the baseline gives it every other one. This order
    # gives both the same micro-batches.
    in_runs = [at for step in steps for rank in range(REAL_RANKS) for at in step[rank::REAL_RANKS]]
    tokenizer.pad_token = tokenizer.eos_token
    return Work(
        BATCH_SIZE,
        records=[{"tokens": rows[at]} for step in steps for at in step],
        examples=[{"input_ids": rows[at], "labels": rows[at]} for at in in_runs],
        module=partial(from_relit, "lit_modules.CausalLMModule", folder),
        datamodule=partial(from_relit, "datamodules.CausalLMDataModule"),
        model=lambda: hf.AutoModelForCausalLM.from_pretrained(folder),
        collator=hf.DataCollatorForSeq2Seq(tokenizer),
    )


def as_rank(rank, port, run, *arguments):
    """The sides ask for one device, so each rank is a node of its own."""
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "WORLD_SIZE": REAL_RANKS,
        "PL_TRAINER_NUM_NODES": REAL_RANKS,
        "RANK": rank,
        "NODE_RANK": rank,
        "LOCAL_RANK": 0,
        "OMP_NUM_THREADS": 1,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.set_num_threads(1)
    run(*arguments)


@contextmanager
def started(run, clock):
    """A side's ranks, and a pipe to each. They end before they can save anything."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as processes:
        pipes = []
        for rank in range(REAL_RANKS):
            ours, theirs = FORK.Pipe()
            arguments = rank, port, run, Path(folder), Turns(theirs, clock)
            process = FORK.Process(target=as_rank, args=arguments)
            process.start()
            processes.callback(process.join)
            processes.callback(process.kill)
            theirs.close()  # So that a rank's failure ends the wait for it.
            pipes.append(ours)
        yield pipes


def measure(work, options):
    """The sides take turns step by step. A step lasts as long as its slower rank does."""
    runs = {} if options.no_trainer else {"Trainer": run_trainer}
    if options.baseline:
        runs["baseline"] = partial(run_relit, options.baseline.resolve())
    runs["relit"] = partial(run_relit, Path(__file__).resolve().parents[1])
    sides, steps = {who: Side() for who in runs}, options.rounds * options.steps
    with ExitStack() as stack:
        pipes = {
            who: stack.enter_context(started(partial(run, work, 1, False), options.clock))
            for who, run in runs.items()
        }
        for pipe in (pipe for ranks in pipes.values() for pipe in ranks):
            pipe.recv()  # It has loaded its model.
        for step in range(-1, steps):
            for who, side in sides.items():
                for pipe in pipes[who]:
                    pipe.send("go")
                seconds, peaks, _ = zip(*(pipe.recv() for pipe in pipes[who]), strict=True)
                side.seconds += [max(seconds)] if step >= 0 else []
                side.peak_gib = max(peaks)
    return Row("Two ranks", False, steps * REAL_RANKS * BATCH_SIZE, None, sides)


def timed_table(row, rounds):
    lines = ["| Two ranks | Examples per second | relit against it | Peak GiB of a rank |"]
    lines.append("|---|---|---|---|")
    for who, side in row.sides.items():
        rate = row.examples / sum(side.seconds)
        against = "" if who == "relit" else ratio(row, who, rounds)
        lines.append(f"| {who} | {rate:.2f} | {against} | {side.peak_gib:.2f} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="in each round")
    parser.add_argument("--width", type=int, default=384, help="of the model; distilgpt2 has 768")
    parser.add_argument("--baseline", type=Path, help="another checkout of relit, as a third side")
    parser.add_argument("--no_trainer", action="store_true", help="leave Trainer's side out")
    parser.add_argument("--count_only", action="store_true", help="train nothing")
    parser.add_argument(
        "--cpu_time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="for a busy machine",
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    hf.logging.disable_progress_bar()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    text = (options.data / "wikitext2/wiki.valid.raw").read_text(encoding="utf-8")
    texts = [line.strip() for line in text.split("\n") if line.strip()]
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    rows = tokenizer(texts).input_ids
    print(in_new_process(counted_table, texts, rows), end="\n\n", flush=True)
    if options.count_only:
        return
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(save_model, folder, options.width, tokenizer)
        work = work_of(rows, typical_steps(rows, options.rounds, options.steps), folder, tokenizer)
        print(timed_table(measure(work, options), options.rounds))


if __name__ == "__main__":
    main()
