"""Requeue through the real command: signals, scontrol, damaged and refused runs, W&B."""

import json
import os
import signal
import time

import pytest
import torch

from relit.cluster import slurm
from relit.datamodules.pipeline import encoding, parts
from tests.conftest import ROOT
from tests.support import processes, tiny_qa
from tests.support.processes import Job, relit
from tests.support.resuming import metric_rows, run_state
from tests.support.scontrol import calls, fake_scontrol

pytestmark = pytest.mark.slow


def callback(name, **arguments):
    return "--trainer.callbacks+=" + json.dumps({"class_path": name, "init_args": arguments})


def signal_at(**arguments):
    return callback("tests.support.resuming.SignalAt", **arguments)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    relit("fit", *tiny_qa.write_config(folder))
    return run_state(folder / "run")


@pytest.fixture
def config(tmp_path):
    return tiny_qa.write_config(tmp_path)


@pytest.mark.promise
def test_sigusr1_saves_then_requeues_and_sigterm_only_saves(config, tmp_path, unbroken):
    env = fake_scontrol(tmp_path) | {"SLURM_ARRAY_JOB_ID": "40", "SLURM_ARRAY_TASK_ID": "1"}
    relit("fit", *config, signal_at(step=2), code=75, env=env)
    (tmp_path / "run/hpc_ckpt_1.ckpt").write_text("another job's")
    relit("fit", *config, signal_at(step=5, signal="SIGTERM"), code=75, env=env)
    assert calls(tmp_path) == ["requeue 40_1 resume-00000002.ckpt"]
    own = callback("Requeue", signal="usr2", exit_code=0)
    relit("fit", *config, signal_at(step=7, signal="SIGUSR2"), own, env=env)
    assert len(calls(tmp_path)) == 2 and not (tmp_path / "run/all_results.json").exists()
    (tmp_path / "bert").rename(tmp_path / "gone")  # A resume needs no base weights.
    assert "resuming at step 7, restart 3" in relit("fit", *config)
    (tmp_path / "run/hpc_ckpt_1.ckpt").unlink()
    assert run_state(tmp_path / "run") == unbroken
    kept = sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir())
    assert kept == ["resume-00000007.ckpt", "resume-00000010.ckpt"]


def test_a_signal_to_one_rank_requeues_once(config, tmp_path):
    relit("fit", *config, signal_at(step=1, rank=1), ranks=2, code=75, env=fake_scontrol(tmp_path))
    assert calls(tmp_path) == ["requeue 41 resume-00000001.ckpt"]


def without_pauses(arguments):
    slurm._PAUSES_IN_SECONDS = (0, 0, 0)
    processes._command(arguments)


@pytest.mark.parametrize(("failures", "code"), [(2, 75), (9, 1)])
def test_a_failed_scontrol_is_retried_then_reported(failures, code, config, tmp_path):
    arguments = ("fit", *config, signal_at(step=1))
    [outcome] = Job(without_pauses, arguments, env=fake_scontrol(tmp_path, failures)).wait()
    assert (outcome.code, len(calls(tmp_path))) == (code, min(failures + 1, 4))
    assert ("requeue 41 kept failing (busy)" in outcome.output) == (code == 1)
    saved = torch.load(tmp_path / "run/checkpoints/resume-00000001.ckpt", weights_only=True)
    assert (saved["global_step"], saved["relit_format"]) == (1, 3)


def signalled_while_tokenising(arguments, log):
    parts.BLOCK_RECORDS = 5
    encode = encoding._encoded

    def encode_and_signal(task, records, split, *rest):
        with log.open("a") as file:
            print(split, records[0]["origin"], file=file)
        if len(log.read_text().splitlines()) == 2:
            os.kill(os.getpid(), signal.SIGUSR1)
        return encode(task, records, split, *rest)

    encoding._encoded = encode_and_signal
    processes._command(arguments)


def test_a_signal_while_tokenising_keeps_the_parts_done(config, tmp_path):
    env, log = fake_scontrol(tmp_path) | {"RELIT_CACHE": str(tmp_path / "cache")}, tmp_path / "log"
    arguments = ("fit", *config, "--trainer.devices=2", "--trainer.max_epochs=1")
    for code, count in ((75, 2), (0, 6)):
        outcomes = Job(signalled_while_tokenising, arguments, log, ranks=2, env=env).wait()
        assert [one.code for one in outcomes] == [code, 0], outcomes[0].output
        # Once, and by one of the two ranks.
        assert len(log.read_text().splitlines()) == len(set(log.read_text().splitlines())) == count
    assert len(calls(tmp_path)) == 1


def signalled_while_exporting(arguments):
    from relit.lit_modules import QAModule

    write = QAModule._write_export
    QAModule._write_export = lambda *given: os.kill(os.getpid(), signal.SIGTERM) or write(*given)
    processes._command(arguments)


def test_a_signal_while_exporting_loses_nothing(config, tmp_path, unbroken):
    assert Job(signalled_while_exporting, ("fit", *config)).wait()[0].code == 75
    relit("fit", *config)
    assert run_state(tmp_path / "run") == unbroken


def test_after_sigkill_periodic_saves_and_a_damaged_newest_one(config, tmp_path, unbroken):
    killed = (callback("Requeue", every_n_steps=3), signal_at(step=9, signal="SIGKILL"))
    relit("fit", *config, *killed, code=-signal.SIGKILL)
    assert len(metric_rows(tmp_path / "run")) == 8
    newest = tmp_path / "run/checkpoints/resume-00000006.ckpt"
    newest.write_bytes(newest.read_bytes()[:-999])
    output = relit("fit", *config)
    assert "resume-00000006.ckpt is damaged" in output and "resuming at step 3," in output
    assert run_state(tmp_path / "run") == unbroken


def test_saves_by_time(config, tmp_path):
    killed = (
        callback("Requeue", every_n_minutes=1e-9, keep=1, asynchronous=False),
        signal_at(step=4, signal="SIGKILL"),
    )
    relit("fit", *config, *killed, code=-signal.SIGKILL)
    assert [p.name for p in (tmp_path / "run/checkpoints").iterdir()] == ["resume-00000003.ckpt"]


def with_small_files(arguments):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
    processes._command(arguments)


def test_a_write_that_does_not_fit_fails_loudly_and_keeps_the_last(config, tmp_path, unbroken):
    relit("fit", *config, signal_at(step=2), code=75)
    [outcome] = Job(with_small_files, ("fit", *config, signal_at(step=4))).wait()
    assert outcome.code == 1 and "resume-00000004.ckpt: File too large" in outcome.output
    assert [p.name for p in (tmp_path / "run/checkpoints").iterdir()] == ["resume-00000002.ckpt"]
    relit("fit", *config)
    assert run_state(tmp_path / "run") == unbroken


def test_changes_are_refused_with_the_difference_or_applied(config, tmp_path):
    relit("fit", *config, signal_at(step=2), code=75)
    untouched = [(tmp_path / "run" / name).read_bytes() for name in ("config.yaml", "metrics.csv")]
    other = tiny_qa.write_jsonl(tmp_path / "other.jsonl", tiny_qa.questions(18, seed=5))
    for change, shown in {
        "--model.lr=0.5": "model.lr was 0.01 and is now 0.5",
        "--model.pretrained=other": "and is now 'other'",
        "--seed_everything=3": "seed_everything was 0 and is now 3",
        "--data.batch_size=2": "data.global batch was 4 and is now 2",
        "--data.overlap=5": "data.overlap was 6 and is now 5",
        f"--data.train={other}": "data.content was",
        f"--data.val={other}": "data.val.content was",
    }.items():
        assert shown in relit("fit", *config, change, code=1), change
    assert untouched == [
        (tmp_path / "run" / n).read_bytes() for n in ("config.yaml", "metrics.csv")
    ]
    moved = (tmp_path / "train.jsonl").rename(tmp_path / "moved.jsonl")
    output = relit("fit", *config, f"--data.train={moved}", "--trainer.gradient_clip_val=2")
    assert "gradient_clip_val was None and is now 2" in output


def test_other_ranks_with_the_same_global_batch_end_alike_to_rounding(tmp_path):
    config = tiny_qa.write_config(tmp_path, model={"optimizer": "SGD"})
    tiny_qa.save_model(tmp_path / "bert", **tiny_qa.NO_DROPOUT)
    relit("fit", *config, f"--trainer.default_root_dir={tmp_path / 'one'}")
    relit("fit", *config, "--data.batch_size=2", signal_at(step=2), ranks=2, code=75)
    accumulated = ("--data.batch_size=1", "--trainer.accumulate_grad_batches=4")
    relit("fit", *config, *accumulated, signal_at(step=5), code=75)
    relit("fit", *config)
    for name in ("loss", "eval_loss"):
        one, mixed = (
            [float(r[name] or 0) for r in metric_rows(tmp_path / f)] for f in ("one", "run")
        )
        assert mixed == pytest.approx(one, rel=1e-5)


def test_a_second_live_job_is_refused(config, tmp_path):
    first = Job(processes._command, ("fit", *config, "--trainer.max_epochs=-1"))
    deadline = time.monotonic() + 300
    while not (tmp_path / "run/metrics.csv").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    pid = first.processes[0].pid
    os.kill(pid, signal.SIGSTOP)
    try:
        assert f"in use by a live job (process {pid} on" in relit("fit", *config, code=1)
    finally:
        os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGCONT)
    assert first.wait()[0].code == 75


def test_wandb_keeps_one_run_id(config, tmp_path):
    arguments = ("fit", *config, f"--config={ROOT}/configs/overlays/wandb.yaml")
    relit(*arguments, signal_at(step=2), code=75)
    relit(*arguments)
    pieces = sorted((tmp_path / "run/wandb").glob("offline-run-*"))
    run_id = (tmp_path / "run/wandb_id.txt").read_text()
    assert [piece.name.rsplit("-", 1)[1] for piece in pieces] == [run_id, run_id]
    assert all(b"loss_aggr" in (piece / f"run-{run_id}.wandb").read_bytes() for piece in pieces)
    assert len(metric_rows(tmp_path / "run")) == 10
