"""Periodic saves in a thread: what they hold, what waits for them, and when they block instead."""

import errno
import json
import os
import pickle
import resource
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch
from lightning import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader

from relit.callbacks import Requeue
from relit.callbacks.resume import checkpoint_files
from relit.callbacks.resume.preemption import Preemption
from relit.datamodules import ResumableLoader
from relit.run import checkpoints, recognition
from relit.run.store import archive, snapshot
from relit.run.store.background import Background
from relit.runtime import memory
from tests.support.own_module import Noisy, Regressor
from tests.support.resuming import SignalAt, wait_for_writing
from tests.support.toy_module import quiet_trainer

GIB = 2**30


def fit(root, *callbacks, width=4, strategy="auto", **options):
    seed_everything(0, verbose=False)
    requeue = Requeue(every_n_steps=3, hang_minutes=None, grace_seconds=None, **options)
    saves_best = any(isinstance(one, ModelCheckpoint) for one in callbacks)
    settings = {"max_epochs": 2, "enable_checkpointing": saves_best, "strategy": strategy}
    trainer = quiet_trainer(requeue, *callbacks, default_root_dir=root, **settings)
    trainer.fit(Regressor(width=width), ResumableLoader(Noisy(8), 2), ResumableLoader(Noisy(4), 2))


def saved_steps(root):
    return sorted(map(checkpoints.step_of, checkpoints.resume_checkpoints(root / "checkpoints")))


class After(Callback):
    """Calls a function after each of the given steps."""

    def __init__(self, actions):
        self.actions = actions

    def on_train_batch_end(self, trainer, *_):
        self.actions.get(trainer.global_step, list)()


@pytest.fixture
def disk(monkeypatch):
    """A thread's write waits until the disk is `ready`, and fails if it has a `fault`."""
    state, write = SimpleNamespace(ready=threading.Event(), fault=None, threads=0), archive.write

    def slow_write(*arguments):
        if threading.current_thread() is not threading.main_thread():
            state.threads += 1
            assert state.ready.wait(120)
            if state.fault:
                raise OSError(state.fault, os.strerror(state.fault))
        write(*arguments)

    def finish():
        state.ready.set()
        wait_for_writing()
        state.ready.clear()

    state.finish = finish
    monkeypatch.setattr(archive, "write", slow_write)
    yield state
    state.ready.set()


def test_a_save_holds_its_own_step_though_training_goes_on(tmp_path, disk):
    fit(tmp_path / "blocking", keep=9, asynchronous=False)
    assert disk.threads == 0
    fit(tmp_path / "thread", After({5: disk.finish, 8: disk.finish}), keep=9)
    assert disk.threads == 2 and saved_steps(tmp_path / "thread") == [3, 6, 8]
    for name in ("resume-00000003.ckpt", "resume-00000006.ckpt"):
        one, other = (
            torch.load(tmp_path / run / "checkpoints" / name, weights_only=True)
            for run in ("blocking", "thread")
        )
        for key in ("loops", "lr_schedulers"):
            assert one[key] == other[key]
        weights = [
            [saved["state_dict"], saved["optimizer_states"][0]["state"]] for saved in (one, other)
        ]
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_pruning_and_progress_wait_until_the_checkpoint_exists(tmp_path, disk):
    seen = []

    def look():
        progress = json.loads((tmp_path / "progress.json").read_text())
        seen.append((saved_steps(tmp_path), progress["saved_step"]))

    actions = {4: lambda: (look(), disk.finish()), 5: look, 7: look}
    fit(tmp_path, After(actions | {8: lambda: (look(), disk.finish())}), keep=1)
    look()
    assert seen == [([], 0), ([3], 3), ([3], 3), ([3], 3), ([8], 8)]


def test_a_beaten_best_checkpoint_stays_while_a_pending_save_names_it(tmp_path, disk):
    best = ModelCheckpoint(monitor="step", mode="max", every_n_train_steps=1, filename="{step}")
    seen = []

    def look():
        seen.append(sorted(path.stem for path in tmp_path.glob("checkpoints/step*")))

    fit(tmp_path, best, After({5: disk.finish, 6: look, 8: lambda: (look(), disk.finish())}))
    look()
    assert seen == [["step=3", "step=5"], ["step=3", "step=6", "step=7"], ["step=8"]]


def test_a_signal_waits_for_the_pending_save_and_then_makes_its_own(tmp_path, disk, monkeypatch):
    at_requeue = []
    monkeypatch.setattr(
        Preemption, "_requeue_if_due", lambda *_: at_requeue.extend(saved_steps(tmp_path))
    )
    later = threading.Timer(0.3, disk.ready.set)
    with pytest.raises(SystemExit, match="75"):
        fit(tmp_path, SignalAt(step=5), After({5: later.start}))
    assert at_requeue == [3, 5] and disk.threads == 1


def test_a_failed_save_stops_the_run_at_the_next_step(tmp_path, disk):
    def fill():
        disk.fault = errno.ENOSPC
        disk.finish()

    steps = SignalAt()
    with pytest.raises(OSError, match=r"cannot write .*00006.ckpt: No space left"):
        fit(tmp_path, steps, After({4: disk.finish, 7: fill}), keep=1)
    assert len(steps.batches) == 7
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["resume-00000003.ckpt"]


def test_a_crash_lets_the_pending_save_finish(tmp_path, disk):
    def crash():
        threading.Timer(0.1, disk.ready.set).start()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, After({5: crash}))
    assert saved_steps(tmp_path) == [3]


def test_saves_block_where_memory_is_short(tmp_path, disk, monkeypatch, caplog):
    monkeypatch.setattr(memory, "available", lambda: 1000)
    fit(tmp_path, keep=9)
    assert disk.threads == 0 and saved_steps(tmp_path) == [3, 6, 8]
    assert caplog.text.count("training waits for each save") == 1


def test_saves_block_where_the_kernel_refuses_the_memory(tmp_path, disk, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    monkeypatch.setattr(snapshot.Buffer, "_allocate", refuse)
    fit(tmp_path, keep=9, width=2**15)
    assert disk.threads == 0 and saved_steps(tmp_path) == [3, 6, 8]
    assert caplog.text.count("could not be made") == 1


def test_free_memory_heeds_ulimit():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**27, before[1]))
    try:
        left = memory.available()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert left == pytest.approx(2**27, rel=0.25)


def test_a_failure_to_prune_stops_the_run_at_the_next_step(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(checkpoint_files, "prune", refuse)
    steps = SignalAt()
    with pytest.raises(PermissionError):
        fit(tmp_path, steps, After({4: wait_for_writing, 5: wait_for_writing}))
    assert len(steps.batches) <= 5 and saved_steps(tmp_path) == [3]


def test_a_strategy_of_ones_own_finds_the_file_after_its_save(tmp_path, disk):
    class Uploading(SingleDeviceStrategy):
        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            super().save_checkpoint(checkpoint, filepath, storage_options)
            uploaded.append(checkpoints.read(filepath)["global_step"])

    uploaded = []
    fit(tmp_path, strategy=Uploading())
    assert uploaded == [3, 6, 8]


class Pickling(Callback):
    """A spawned worker gets the trainer like this, if `collate_fn` is a DataModule's method."""

    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, *_):
        self.steps.append(pickle.loads(pickle.dumps(trainer)).global_step)


def test_the_trainer_can_be_pickled_while_a_save_is_pending(tmp_path):
    pickling = Pickling()
    trainer = quiet_trainer(
        Requeue(every_n_steps=1), pickling, default_root_dir=tmp_path, max_steps=3
    )
    trainer.fit(Regressor(), DataLoader(Noisy(8), 2), DataLoader(Noisy(4), 2))
    pickling.on_train_batch_end(trainer)
    assert pickling.steps == [1, 2, 3, 3]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_callbacks_own_weights_come_back_trainable(sharded, lazy, tmp_path):
    own = [torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True), torch.ones(2)]
    background, path = Background(), tmp_path / "own.ckpt"
    checkpoints.save({"state_dict": {}, "callbacks": own}, path, background, sharded=sharded)
    background.finish()
    back = checkpoints.read(path, lazy=lazy)["callbacks"]
    assert [(type(x), x.requires_grad) for x in back] == [(type(x), x.requires_grad) for x in own]
    torch.testing.assert_close(back, own)


def test_a_record_that_is_wrongly_marked_as_compressed_counts_as_damage(tmp_path):
    checkpoints.save({"state_dict": {}}, path := tmp_path / "one.ckpt")
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\x01\x02") + 10] ^= 8
    path.write_bytes(content)
    assert recognition.holds(path, "state_dict") is None


def test_memory_is_taken_halfway_to_the_first_save_and_serves_all(tmp_path, monkeypatch):
    steps, taken, allocate = SignalAt(), [], snapshot.Buffer._allocate

    def note(buffer, size):
        taken.append((len(steps.batches), threading.current_thread().name))
        allocate(buffer, size)

    monkeypatch.setattr(snapshot.Buffer, "_allocate", note)
    fit(tmp_path, After({3: wait_for_writing}), steps, width=2**15)
    assert taken == [(2, "checkpoint")] and saved_steps(tmp_path) == [6, 8]


def test_a_snapshot_keeps_ties_types_and_layouts():
    tied = torch.randn(3, 5)
    content = {"a": tied, "b": tied.detach(), "turned": torch.randn(4, 2).T, "list": [1]}
    content |= {"flag": torch.tensor([True]), "half": torch.randn(3).bfloat16()}
    content |= {"empty": torch.zeros(0, 2), "sparse": torch.eye(2).to_sparse(), "row": tied[1]}
    expected = {k: v.clone() if torch.is_tensor(v) else v[:] for k, v in content.items()}
    copy = snapshot.Buffer().copy_of(content)
    tied.zero_(), content["sparse"].zero_(), content["list"].clear()
    torch.testing.assert_close(copy, expected, rtol=0, atol=0, check_stride=True)
    assert copy["a"].data_ptr() == copy["b"].data_ptr()


@pytest.mark.parametrize(
    ("own", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job/task", "", "memory.max", "memory.current", ""),
        (
            "4:memory:/job/task",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
        ),
    ],
)
def test_free_memory_heeds_a_group_above(own, folder, limit, usage, prefix, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(f"3:cpu:/other\n{own}\n")
    for group, most in (("job", 8 * GIB), ("job/task", 2**62 if folder else "max")):
        (place := tmp_path / folder / group).mkdir(parents=True)
        (place / limit).write_text(f"{most}\n")
        (place / usage).write_text(f"{7 * GIB}\n")
        (place / "memory.stat").write_text(f"anon 5\n{prefix}inactive_file {2 * GIB}\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    machine = SimpleNamespace(available=50 * GIB, total=64 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    assert memory.available() == 3 * GIB
    monkeypatch.setattr(psutil, "process_iter", list)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1024")
    assert memory.available() == GIB
