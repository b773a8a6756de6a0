"""Freed memory is kept during a run on the CPU, and returned after it."""

import platform
from pathlib import Path

import pytest
from lightning import Callback

from relit.datamodules import QADataModule
from relit.lit_modules import QAModule
from tests.support import processes, tiny_qa
from tests.support.tiny_pixels import trainer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's"),
]
SIZE = 2**28


def resident():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0])


def kept_after_freeing():
    before = resident()
    block = b"x" * SIZE
    del block
    return resident() - before > SIZE / 2


class Probe(Callback):
    def on_train_start(self, trainer, module):
        self.before, self.kept = resident(), kept_after_freeing()


def fit(folder):
    probe, data = Probe(), QADataModule(tiny_qa.questions(2), **tiny_qa.WINDOWS)
    trainer(folder, max_steps=1, callbacks=[probe]).fit(QAModule(tiny_qa.save_model(folder)), data)
    return probe.kept, resident() - probe.before > SIZE / 2, kept_after_freeing()


def test_memory_is_kept_for_the_run_only(tmp_path):
    assert processes.run(fit, tmp_path) == [(True, False, False)]


def test_a_users_own_malloc_settings_stand(tmp_path):
    env = {"MALLOC_TRIM_THRESHOLD_": "131072"}
    assert processes.run(fit, tmp_path, env=env) == [(False, False, False)]
