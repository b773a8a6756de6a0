"""Small sharded runs, and accidents in the middle of their saves."""

import os
import signal
from pathlib import Path
from unittest import mock

from lightning import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

import relit
from relit.callbacks import EpochWeights, Requeue
from relit.callbacks.resume.metrics_logger import MetricsLogger
from relit.datamodules import CausalLMDataModule
from relit.lit_modules import CausalLMModule
from relit.run.store import parts, sharded
from relit.runtime import atomic
from relit.strategies import ShardedStrategy
from tests.support import tiny_causal

LLAMA = tiny_causal.LLAMA | {"num_hidden_layers": 2, "tie_word_embeddings": True}
TEXTS = [{"text": text} for text in tiny_causal.texts(19)]
GLOBAL_BATCH = 6


def trainer_for(run, *callbacks, is_sharded=True, within_nodes=False, **options):
    strategy = {"strategy": ShardedStrategy(within_nodes=within_nodes)} if is_sharded else {}
    options = {"max_epochs": 2, "num_sanity_val_steps": 0, "log_every_n_steps": 1} | options
    return tiny_causal.trainer(run, callbacks=list(callbacks), **strategy | options)


def data_for(trainer):
    return CausalLMDataModule(TEXTS, TEXTS[:4], batch_size=GLOBAL_BATCH // trainer.world_size)


def fit(run, callbacks=(), options=(), accident=None):
    """Eight steps, with a save at every second. The best weights are the first epoch's."""
    seed_everything(0, verbose=False)
    requeue = Requeue(every_n_steps=2, keep=3, hang_minutes=None, grace_seconds=None)
    best = ModelCheckpoint(monitor="step", mode="min", filename="best")
    options = {"enable_checkpointing": True, "logger": MetricsLogger(run)} | dict(options)
    trainer = trainer_for(run, requeue, best, EpochWeights(), *callbacks, **options)
    if accident is not None:
        accident(trainer.global_rank)
    with trainer.strategy.tensor_init_context():
        module = CausalLMModule(LLAMA, tokenizer=tiny_causal.tokenizer(), lr=1e-2)
    return relit.fit(trainer, module, data_for(trainer), load_best=True)


def _die_in(owner, name, is_due):
    original = getattr(owner, name)

    def die_first(*arguments):
        if is_due(*arguments):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    mock.patch.object(owner, name, die_first).start()


def killed_in_a_part(rank):
    """Rank one dies with its part of step 4 half written."""

    def arm(content, path, cancelled):
        if "resume-00000004" in str(path):
            left = iter(range(len(content) // 2, -1, -1))
            _die_in(parts, "_bytes_of", lambda _: not next(left))

    if rank == 1:
        _die_in(sharded, "write_part", arm)


def killed_before_the_commit(rank):
    """Rank zero dies with all parts of step 6 in their place, and no file that names them."""
    if rank == 0:
        _die_in(atomic, "sync", lambda path: any(path.glob("resume-00000006.*.parts")))


def disk_full_on_rank_one(rank):
    def write(content, path, cancelled):
        is_full = "resume-00000006" in str(path)
        return parts.write_part(content, Path("/dev/full") if is_full else path, cancelled)

    if rank == 1:
        mock.patch.object(sharded, "write_part", write).start()
