"""Accidents from outside, at random times, to runs that must end on an unbroken run's bytes.

    python -m tests.resume.campaign --interruptions 1000

With `--part 1/2` and `--part 2/2`, two commands share the work, each with its own seed.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import tests.conftest  # noqa: F401  It sets one thread before torch loads.

# isort: split
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

import relit
from relit.callbacks import EpochWeights, MinLRCosine, Requeue
from relit.callbacks.resume.metrics_logger import MetricsLogger
from relit.run.directory import RunDirectory
from relit.strategies import ShardedStrategy
from tests.resume.campaign_tasks import TASKS
from tests.support import processes
from tests.support.resuming import run_state
from tests.support.tiny_qa import write_jsonl

SIGNALS = {"SIGUSR1": signal.SIGUSR1, "SIGTERM": signal.SIGTERM, "SIGKILL": signal.SIGKILL}
ACCIDENTS = (*SIGNALS, "full disk", "moved")
# Ranks cost a process each at every start, so fewer of them get more of the interruptions.
SHARE_BY_RANKS = {1: 6, 2: 2, 3: 1}
MOST_STARTS = 200


class Scenario(NamedTuple):
    task: str
    streamed: bool
    ranks: int
    load_best: bool
    averaging: bool
    # These two add processes at every start, so few scenarios have them.
    workers: int = 0
    watchdog: bool = False
    sharded: bool = False


def scenarios(rng):
    """Every task, loaded and streamed, on 1 to 3 ranks. It meets every pair of options.

    Each also runs sharded once.
    """
    for task in TASKS:
        options = [*itertools.product((True, False), repeat=2), (True, True), (True, False)]
        rng.shuffle(options)
        for streamed, ranks in itertools.product((False, True), SHARE_BY_RANKS):
            workers = int(ranks == 1 and rng.random() < 0.25)
            yield Scenario(task, streamed, ranks, *options.pop(), workers, rng.random() < 0.2)
        # A sharded model cannot be averaged.
        streamed, load_best = (rng.random() < 0.5 for _ in range(2))
        yield Scenario(task, streamed, rng.choice((2, 3)), load_best, False, sharded=True)


class Heartbeat(Callback):
    """Grows a file as the run goes on, so that accidents fall inside it at any machine's speed."""

    def __init__(self, path):
        self.path = path

    def tick(self):
        with suppress(OSError), self.path.open("a") as file:
            file.write(".")

    def beat(self, trainer, *arguments, **options):
        if trainer.is_global_zero:
            self.tick()

    setup = on_train_batch_end = on_validation_batch_start = on_test_batch_start = beat
    on_save_checkpoint = on_fit_end = beat


def write_data(scenario, folder):
    """Five micro-batches an epoch, the last with one example; the training data in three shards."""
    make, ranks = TASKS[scenario.task].records, scenario.ranks
    train = make(8 * ranks + 1, seed=0)
    (folder / "train").mkdir(parents=True)
    for shard in range(3):
        write_jsonl(folder / "train" / f"{shard}.jsonl", train[shard::3])
    write_jsonl(folder / "val.jsonl", make(2 * ranks + 1, seed=1))
    write_jsonl(folder / "test.jsonl", make(2 * ranks, seed=2))


def fit(scenario, data_folder, scratch, run):
    relit.hold_signals()
    heartbeat = Heartbeat(scratch / "heartbeat")
    heartbeat.tick()
    seed_everything(0, verbose=False)
    data = {split: str(data_folder / f"{split}.jsonl") for split in ("val", "test")}
    data |= {"train": str(data_folder / "train"), "batch_size": 2, "eval_batch_size": 2}
    data |= {"num_workers": scenario.workers, "cache_dir": scratch / "cache"}
    if scenario.streamed:
        data |= {"streaming": True, "shuffle_window": 2, "shard_cache_dir": scratch / "shards"}
    module, datamodule = TASKS[scenario.task].build(**data)
    unwatched = {} if scenario.watchdog else {"hang_minutes": None, "grace_seconds": None}
    callbacks = [
        Requeue(every_n_steps=2, **unwatched),
        MinLRCosine(warmup_steps=2),
        ModelCheckpoint(monitor="eval_loss", save_top_k=1 if scenario.load_best else 2),
        EpochWeights(),
        heartbeat,
    ]
    if scenario.averaging:
        callbacks.append(EMAWeightAveraging(decay=0.7))
    trainer = Trainer(
        default_root_dir=run,
        callbacks=callbacks,
        max_epochs=4,
        accumulate_grad_batches=2,
        val_check_interval=4,
        gradient_clip_val=1.0,
        log_every_n_steps=2,
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=MetricsLogger(run),
        **processes.layout() | ({"strategy": ShardedStrategy()} if scenario.sharded else {}),
    )
    relit.fit(trainer, module, datamodule, load_best=scenario.load_best)


def strike(job, accident, rng):
    """Returns the exit statuses with which rank zero may answer."""
    if accident == "full disk":
        # The kernel cuts every write at this size of file, as it does on a disk that fills up.
        size = int(2 ** rng.uniform(4, 15))
        for process in job.processes:
            with suppress(ProcessLookupError):
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, size))
        return (1,)
    number = SIGNALS.get(accident) or rng.choice(list(SIGNALS.values()))
    # SLURM signals every rank and worker; a user might signal one rank.
    everyone = number == signal.SIGKILL or rng.random() < 0.5
    for process in job.processes if everyone else [rng.choice(job.processes)]:
        if process.is_alive():
            with suppress(ProcessLookupError):
                (os.killpg if everyone else os.kill)(process.pid, number)
    return (-signal.SIGKILL if number == signal.SIGKILL else 75,)


def start(scenario, data_folder, scratch, run, accident, rng):
    """Start the run, and whether the accident then stopped it before it was finished."""
    heartbeat = scratch / "heartbeat"
    heartbeat.write_text("")
    job = processes.Job(fit, scenario, data_folder, scratch, run, ranks=scenario.ranks)
    expected = ()
    if accident is not None:
        beats = scenario.ranks + rng.randint(0, 9)  # Each rank beats once it holds its signals.
        while heartbeat.stat().st_size < beats and job.processes[0].is_alive():
            time.sleep(0.008)
        time.sleep(rng.uniform(0, 0.02))
        expected = strike(job, accident, rng)
    deadline = time.monotonic() + 300
    job.processes[0].join(deadline - time.monotonic())
    if job.processes[0].exitcode and heartbeat.stat().st_size <= scenario.ranks:
        # Rank zero ended before the ranks met, so only a launcher can tell the others.
        for process in job.processes[1:]:
            process.kill()
    outcomes = job.wait(timeout=deadline - time.monotonic())
    output = "\n".join(one.output for one in outcomes)
    assert all(one.code is not None for one in outcomes), f"a rank hung on {accident}\n{output}"
    assert outcomes[0].code in (0, *expected), f"{outcomes[0].code} on {accident}\n{output}"
    assert outcomes[0].code or RunDirectory(run).finished, output
    return not RunDirectory(run).finished


def survive(scenario, wanted, folder, rng):
    """Break runs of one scenario `wanted` times in all; count the accidents, and the runs."""
    data_folder, survived, runs = folder / "data", Counter(), 0
    write_data(scenario, data_folder)
    start(scenario, data_folder, folder, folder / "unbroken", None, rng)
    expected = run_state(folder / "unbroken")
    # Loader workers share tensors through files, which the limit on size would cut too.
    accidents = [one for one in ACCIDENTS if not (one == "full disk" and scenario.workers)]
    while survived.total() < wanted:
        runs += 1
        scratch = folder / str(runs)
        scratch.mkdir()
        run, history = scratch / "run", []
        for _ in range(MOST_STARTS):
            accident = rng.choice(accidents) if survived.total() < wanted else None
            if not start(scenario, data_folder, scratch, run, accident, rng):
                break
            survived[accident] += 1
            history.append(accident)
            if accident == "moved" and run.exists():
                run = run.rename(scratch / f"moved-{len(history)}")
        state = run_state(run)
        different = sorted(n for n in state | expected if state.get(n) != expected.get(n))
        assert not different, f"{run}: after {history}, these differ: {different}"
        assert not list(run.rglob(".*.partial")), f"{run}: after {history}"
        if scenario.sharded:
            counts = [len(list(run.rglob(pattern))) for pattern in ("*.ckpt", "*.parts")]
            assert counts[0] == counts[1], f"{run}: after {history}, parts are left over"
    return survived, runs


def print_tally(tally, runs):
    groupings = [
        lambda one: one.task,
        lambda one: f"{one.ranks} rank(s)",
        lambda one: "streamed" if one.streamed else "loaded",
        lambda one: "load_best" if one.load_best else None,
        lambda one: "averaging" if one.averaging else None,
        lambda one: "sharded" if one.sharded else None,
        lambda one: "all",
    ]
    print(f"{'':18}" + "".join(f"{name:>11}" for name in (*ACCIDENTS, "total", "runs")))
    for group_of in groupings:
        for group in sorted({group_of(one) for one in tally} - {None}):
            members = [one for one in tally if group_of(one) == group]
            counts = sum((tally[one] for one in members), Counter())
            row = [*(counts[name] for name in ACCIDENTS), counts.total()]
            row.append(sum(runs[one] for one in members))
            print(f"{group:18}" + "".join(f"{count:>11}" for count in row))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interruptions", type=int, default=1000, help="over all parts")
    parser.add_argument("--part", default="1/1", help="which of how many, each with its own seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--sharded", action="store_true", help="only the sharded runs")
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["tests.resume.campaign_preload"])
    part, parts = map(int, options.part.split("/"))
    chosen = [one for one in scenarios(random.Random(options.seed)) if one.task in options.tasks]
    chosen = [one for one in chosen if one.sharded or not options.sharded]
    per_share = options.interruptions / sum(SHARE_BY_RANKS[one.ranks] for one in chosen)
    rng, tally, runs, failures = random.Random(f"{options.seed} {part}"), {}, {}, 0
    for scenario in chosen[part - 1 :: parts]:
        folder, began = Path(tempfile.mkdtemp(prefix="relit-campaign-")), time.monotonic()
        wanted = math.ceil(per_share * SHARE_BY_RANKS[scenario.ranks])
        try:
            tally[scenario], runs[scenario] = survive(scenario, wanted, folder, rng)
        except AssertionError as failure:
            failures += 1
            print(f"FAILED, and kept in {folder}: {scenario}\n{failure}", flush=True)
        else:
            print(f"{scenario}: {wanted} in {time.monotonic() - began:.0f} s", flush=True)
            shutil.rmtree(folder)
    print_tally(tally, runs)
    print(f"{failures} scenario(s) failed" if failures else "Every run ended on the same bytes.")
    return bool(failures)


if __name__ == "__main__":
    # By its real name, which is how the forked ranks find `fit`.
    from tests.resume import campaign

    sys.exit(campaign.main())
