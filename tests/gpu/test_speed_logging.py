"""Tokens per second, memory and the share of peak FLOPs, on a clock that the tests move."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from lightning import Callback

import relit
from relit.datamodules import CausalLMDataModule
from relit.lit_modules.core import throughput
from relit.models.flops import WorkCounter
from relit.runtime import devices
from tests.support import pretend_gpu, processes, tiny_causal
from tests.support.resuming import SignalAt

TEXTS = [{"text": text} for text in tiny_causal.texts(13)]
LENGTHS = [len(record["text"].split()) + 1 for record in TEXTS]  # With the end token.
H100 = "NVIDIA H100 80GB HBM3"


class Clock(Callback):
    """A micro-batch takes a second, and a validation a hundred. Keeps the rows' speeds."""

    def __init__(self):
        self.now, self.rows = 0.0, []

    def on_before_backward(self, *_):
        self.now += 1

    def on_validation_batch_end(self, *_):
        self.now += 100

    def on_train_end(self, trainer, module):
        self.rows.append({name: float(value) for name, value in trainer.callback_metrics.items()})


def one_epoch(folder, **options):
    """The values that were logged for the whole epoch, which a validation interrupts."""
    clock, module = Clock(), tiny_causal.module()
    options |= {"max_epochs": 1, "accumulate_grad_batches": 2, "val_check_interval": 2}
    trainer = tiny_causal.trainer(folder, callbacks=[clock], **options)
    with mock.patch.object(throughput, "time", SimpleNamespace(perf_counter=lambda: clock.now)):
        trainer.fit(module, CausalLMDataModule(TEXTS, TEXTS[:2], batch_size=2))
    work = WorkCounter(module.model)
    work.add({"lengths": LENGTHS})
    return clock.rows[0], work.flops()


def test_tokens_are_real_ones_and_time_leaves_out_validation(tmp_path):
    row, _ = one_epoch(tmp_path)
    assert row["tokens_per_second"] == pytest.approx(sum(LENGTHS) / 7)
    assert not {"peak_memory_gib", "peak_flops_percent"} & row.keys()


@pytest.mark.slow
def test_ranks_add_up_and_a_filler_adds_nothing(tmp_path):
    for row, _ in processes.run(one_epoch, tmp_path, ranks=2):
        assert row["tokens_per_second"] == pytest.approx(sum(LENGTHS) / 4)


def on_a_card(name, folder, precision, matmul_precision="highest"):
    torch.set_float32_matmul_precision(matmul_precision)
    card = {"get_device_name": lambda *_: name, "max_memory_allocated": lambda *_: 3 * 2**29}
    with pretend_gpu.active(), mock.patch.multiple(torch.cuda, **card):
        return one_epoch(folder, accelerator="cuda", precision=precision)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision", "peak"),
    [(H100, "bf16-mixed", 989.4e12), (H100, "32-true", 66.9e12), ("unheard of", "16-mixed", None)],
)
def test_a_card_logs_its_memory_and_share_of_peak_and_float32_gets_one_hint(
    tmp_path, name, precision, peak
):
    (outcome,) = processes.Job(on_a_card, name, tmp_path, precision).wait()
    assert outcome.code == 0, outcome.output
    row, flops = outcome.value
    assert row["peak_memory_gib"] == 1.5
    share = None if peak is None else pytest.approx(100 * flops / 7 / peak, rel=1e-5, abs=0)
    assert row.get("peak_flops_percent") == share
    assert outcome.output.count("overlays/gpu.yaml") == (precision == "32-true")
    assert "Tensor Cores" not in outcome.output


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H200", 989.4),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("Tesla V100-SXM2-32GB", 125),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_card_is_not_taken_for_one_with_a_similar_name(monkeypatch, name, teraflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    found = devices.peak_flops(torch.device("cuda"), "bf16-mixed")
    assert found == (teraflops and pytest.approx(teraflops * 1e12))


def test_a_card_may_have_a_known_peak_in_16_bits_only(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA B200")
    assert devices.peak_flops(torch.device("cuda"), "bf16-mixed") == 2.25e15
    assert devices.peak_flops(torch.device("cuda"), "32-true") is None


def resumed_in_tf32(folder):
    def fit(*callbacks):
        trainer = tiny_causal.trainer(
            folder, max_epochs=1, accelerator="cuda", callbacks=[*callbacks]
        )
        relit.fit(trainer, tiny_causal.module(), CausalLMDataModule(TEXTS, batch_size=7))

    with pretend_gpu.active(), mock.patch.object(torch.cuda, "get_device_name", lambda *_: H100):
        with pytest.raises(SystemExit):
            fit(SignalAt(step=1))
        torch.set_float32_matmul_precision("high")
        fit()
        return devices.peak_flops(torch.device("cuda"), "32-true")


@pytest.mark.slow
def test_tf32_changes_the_peak_and_a_resume_says_that_it_changes_the_bytes(tmp_path):
    (outcome,) = processes.Job(resumed_in_tf32, tmp_path).wait()
    assert outcome.value == pytest.approx(494.7e12), outcome.output
    assert "matmul_precision was 'float32' and is now 'tf32'" in outcome.output
    assert outcome.output.count("overlays/gpu.yaml") == 1
