"""Mixed precision, compiling, the CPU stand-ins and sorted evaluation leave the results right."""

import csv

import pytest
import torch
from lightning import Callback, Trainer, seed_everything

import relit
from relit.datamodules import (
    CausalLMDataModule,
    QADataModule,
    ScreenshotDataModule,
    Seq2SeqDataModule,
)
from relit.lit_modules import CausalLMModule, QAModule, Seq2SeqModule
from relit.models.cpu import kernels
from tests.support import processes, tiny_pixels, tiny_qa, tiny_seq2seq
from tests.support.resuming import SignalAt, run_state
from tests.support.tiny_pixels import trainer

TASKS = ("qa", "t5", "gpt2", "pixel-mae", "pixel-lm")


def build(task, folder, dropout=0.0, **options):
    seed_everything(0, verbose=False)
    options = {"lr": 3e-3} | options
    dropouts = dict.fromkeys(tiny_qa.NO_DROPOUT, dropout)
    if task == "qa":
        module = QAModule(tiny_qa.save_model(folder / "bert", **dropouts), **options)
        return module, QADataModule(tiny_qa.questions(8), batch_size=4, **tiny_qa.WINDOWS)
    if task.startswith("pixel"):
        mae = task == "pixel-mae"
        module = tiny_pixels.mae(dropouts, **options) if mae else tiny_pixels.lm(**options)
        return module, ScreenshotDataModule(tiny_pixels.texts(8), batch_size=4, drawn_tokens=9)
    scale = {"initializer_factor": 1.0} if task == "t5" else {"initializer_range": 0.02}
    network = tiny_seq2seq.network(task, dropout, **scale)
    options["tokenizer"], pairs = tiny_seq2seq.tokenizer(task), tiny_seq2seq.pairs(8)
    if task == "t5":
        return Seq2SeqModule(network, **options), Seq2SeqDataModule(pairs, batch_size=4)
    texts = [{"text": pair["source"]} for pair in pairs]
    return CausalLMModule(network, **options), CausalLMDataModule(texts, batch_size=4)


class Gradients(Callback):
    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        grads = [p.grad.flatten() for p in module.parameters() if p.grad is not None]
        self.steps.append(torch.cat(grads))


def gradients(task, folder, precision="32-true", **options):
    """Of two steps with batches of different lengths, at fixed weights."""
    seen = Gradients()
    fitting = trainer(folder, max_steps=2, precision=precision, callbacks=[seen])
    fitting.fit(*build(task, folder, lr=0.0, **options))
    return torch.cat(seen.steps)


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def use_stand_ins_at_any_size(assign=setattr):
    assign(kernels, "_mkl_is_slow", torch.backends.mkldnn.is_available)
    assign(kernels, "_MIN_MULTIPLICATIONS", 1)
    assign(kernels, "_MIN_DROPOUT_ELEMENTS", 1)


@pytest.mark.parametrize("task", TASKS)
def test_gradients_stay_those_of_plain_float32(task, tmp_path, monkeypatch):
    expected = gradients(task, tmp_path)
    assert 0 < relative_error(gradients(task, tmp_path, "bf16-mixed"), expected) < 0.05
    use_stand_ins_at_any_size(monkeypatch.setattr)
    assert relative_error(gradients(task, tmp_path), expected) < 1e-5


def compiled_error(task, folder):
    expected, found = gradients(task, folder), gradients(task, folder, compile=True)
    return relative_error(found, expected), torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["qa", "t5", "pixel-mae"])
def test_compiled_gradients_equal_the_eager_ones(task, tmp_path):
    ((error, graphs),) = processes.run(compiled_error, task, tmp_path)
    assert error < 1e-5 and graphs > 0


def fit(task, folder, precision, compile, signal_at):
    use_stand_ins_at_any_size()
    module, data = build(task, folder.parent, dropout=0.1, compile=compile)
    options = {"max_epochs": 10, "precision": precision, "callbacks": [SignalAt(step=signal_at)]}
    relit.fit(Trainer(default_root_dir=folder, **options, **processes.layout()), module, data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "precision", "compile"),
    [
        *((task, "bf16-mixed", False) for task in TASKS),
        ("t5", "32-true", False),
        ("qa", "32-true", True),
    ],
)
def test_it_learns_and_resumes_exactly(task, precision, compile, tmp_path):
    for name, signal_at, code in [("whole", None, 0), ("broken", 3, 75), ("broken", 3, 0)]:
        (outcome,) = processes.Job(fit, task, tmp_path / name, precision, compile, signal_at).wait()
        assert outcome.code == code, outcome.output
    assert run_state(tmp_path / "broken") == run_state(tmp_path / "whole")
    with (tmp_path / "whole/metrics.csv").open(newline="") as file:
        losses = [float(row["loss_aggr"]) for row in csv.DictReader(file)]
    assert losses[-1] < losses[0]


class SourceLengths(Callback):
    def __init__(self):
        self.lengths = []

    def on_test_batch_start(self, trainer, module, batch, *arguments):
        self.lengths += batch["lengths"]


@pytest.mark.parametrize("limit", [1.0, 2])
def test_pairs_are_evaluated_longest_first_unless_only_some_are(limit, tmp_path):
    module, _ = build("t5", tmp_path, generation={"max_new_tokens": 2}, scorers=[])
    pairs, seen = tiny_seq2seq.pairs(12), SourceLengths()
    testing = trainer(tmp_path, callbacks=[seen], limit_test_batches=limit)
    testing.test(module, Seq2SeqDataModule(test=pairs, batch_size=4), verbose=False)
    lengths = [len(pair["source"].split()) + 1 for pair in pairs]
    assert seen.lengths == (lengths[:8] if limit == 2 else sorted(lengths, reverse=True))
