"""Freed memory is kept during a run on the CPU only, and loaded weights are held once."""

import platform
import random
from pathlib import Path

import pytest
import torch
from lightning import Callback
from transformers import GPT2Config, GPT2LMHeadModel

from relit.datamodules import CausalLMDataModule, QADataModule
from relit.lit_modules import CausalLMModule, QAModule
from relit.models.cpu.memory import align_weights
from tests.support import processes, tiny_causal, tiny_qa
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


@pytest.mark.parametrize(
    ("env", "kept"),
    [
        ({"MALLOC_TRIM_THRESHOLD_": "131072"}, False),
        ({"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=131072"}, False),
        ({"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}, True),
    ],
)
def test_a_users_own_malloc_thresholds_stand(tmp_path, env, kept):
    assert processes.run(fit, tmp_path, env=env) == [(kept, False, False)]


def growth_in_matrices(folder):
    peaks, config = [], GPT2Config(n_embd=128, n_layer=1, n_head=2, vocab_size=2**16)

    class Watch(Callback):
        def on_train_batch_end(self, *_):
            peaks.append(resident("VmHWM:"))

    module = CausalLMModule(GPT2LMHeadModel(config), tokenizer=tiny_causal.tokenizer())
    lengths = random.Random(0).choices(range(4, 24), k=320)  # Equal ones leave no holes.
    data = CausalLMDataModule([{"tokens": [5] * length} for length in lengths], batch_size=4)
    trainer(folder, max_epochs=1, callbacks=[Watch()]).fit(module, data)
    return (peaks[-1] - peaks[9]) / module.model.lm_head.weight.nbytes


def test_kept_memory_does_not_grow_with_the_steps(tmp_path):
    (growth,) = processes.run(growth_in_matrices, tmp_path)
    assert growth < 8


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
