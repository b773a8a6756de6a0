"""Freed memory is kept during a run on the CPU only, and loaded weights are held once."""

import platform
from pathlib import Path

import pytest
import torch
from lightning import Callback

from relit.datamodules import QADataModule
from relit.lit_modules import QAModule
from relit.models.cpu.memory import align_weights
from tests.support import processes, tiny_qa
from tests.support.tiny_pixels import trainer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's"),
]
SIZE = 2**28


def resident(field="VmRSS:"):
    return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])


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


def test_aligning_lets_a_files_pages_go_and_changes_no_value(tmp_path):
    values = torch.rand(2**22 + 1)
    values.numpy().tofile(tmp_path / "weights")
    mapped = torch.from_file(str(tmp_path / "weights"), size=len(values))
    for source in (mapped, values.clone()):
        assert torch.equal(source, values)  # This makes its pages resident.
        network = torch.nn.ParameterList([source[1:]])
        before = resident("RssFile:") + resident("RssShmem:")
        align_weights(network, just_loaded=True)
        freed = before - resident("RssFile:") - resident("RssShmem:")
        assert (freed > 0.8 * values.nbytes) == (source is mapped)
        assert network[0].data_ptr() % 64 == 0
        assert torch.equal(network[0], values[1:]) and torch.equal(source, values)
    mapped.add_(1)  # The file does not change, so a page that was let go would lose this.
    twins = torch.nn.ParameterList([mapped[1:], mapped[2:]])
    align_weights(twins, just_loaded=True)
    assert torch.equal(twins[1], values[2:] + 1)
