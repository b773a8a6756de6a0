"""Gradients do not depend on micro-batches, ranks or packing, and every example is used."""

import random

import numpy as np
import pytest
import torch
from lightning import Callback
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForQuestionAnswering

from relit.callbacks import MinLRCosine
from relit.datamodules import QADataModule
from relit.datamodules.pipeline.order import StepLayout, epoch_order, steps
from relit.lit_modules import QAModule
from tests.support import processes, tiny_qa
from tests.support.toy_module import BeforeStep, quiet_trainer

ARCHITECTURES = ["bert", "distilbert", "roberta", "xlm-roberta"]


def network(kind="bert"):
    settings = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
    if kind == "distilbert":
        settings |= {"hidden_dim": 32, "dropout": 0.0, "attention_dropout": 0.0, "qa_dropout": 0.0}
    else:
        settings |= {"intermediate_size": 32, **tiny_qa.NO_DROPOUT}
    config = AutoConfig.for_model(
        kind, vocab_size=80, pad_token_id=0, initializer_range=0.2, **settings
    )
    torch.manual_seed(0)
    return AutoModelForQuestionAnswering.from_config(config)


def data(kind="bert", count=29, **options):
    tokenizer = tiny_qa.tokenizer()
    if kind == "distilbert":
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
    return QADataModule(tiny_qa.questions(count), tokenizer=tokenizer, **tiny_qa.WINDOWS | options)


def flat_gradient(module):
    return torch.cat([weight.grad.flatten() for weight in module.parameters()])


def gradients(kind, count, batch_size, accumulate):
    """At a rate of zero, so that every step's gradient is of the same weights."""
    recorder = BeforeStep(lambda trainer, module: flat_gradient(module))
    module = QAModule(network(kind), lr=0.0)
    trainer = quiet_trainer(
        recorder, max_epochs=1, accumulate_grad_batches=accumulate, **processes.layout()
    )
    trainer.fit(module, data(kind, count, batch_size=batch_size))
    assert [runner.strategy for runner in module._runners.values()] == ["packed"]
    return recorder.seen


def one_window_at_a_time(kind, count, global_batch=12):
    """transformers' own loss at batch 1, averaged by hand."""
    model, source = network(kind), data(kind, count)
    windows, expected = source.train_dataloader().dataset, []
    order = epoch_order(count, seed=0, epoch=0).tolist()
    for start in range(0, count, global_batch):
        model.zero_grad()
        chosen = order[start : start + global_batch]
        for index in chosen:
            window = {name: torch.tensor([value]) for name, value in windows[index].items()}
            if kind == "distilbert":
                del window["token_type_ids"]
            (model(**window).loss / len(chosen)).backward()
        expected.append(flat_gradient(model))
    return expected


def assert_close(actual, expected):
    assert len(actual) == len(expected) and min(one.abs().max() for one in expected) > 1e-2
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize(("batch_size", "accumulate"), [(12, 1), (4, 3)])
def test_gradients_equal_one_window_at_a_time(kind, batch_size, accumulate):
    assert_close(gradients(kind, 29, batch_size, accumulate), one_window_at_a_time(kind, 29))


def on_two_ranks(cases):
    return [gradients(kind, count, 3, 2) for kind, count in cases]


@pytest.mark.slow
@pytest.mark.promise
def test_gradients_on_two_ranks_equal_one_window_at_a_time():
    # The last step has 5 examples; 1, which leaves a rank idle; or 7, idle in its second half.
    cases = [(kind, 29) for kind in ARCHITECTURES] + [("bert", 25), ("bert", 31)]
    for rank in processes.run(on_two_ranks, cases, ranks=2):
        for case, actual in zip(cases, rank, strict=True):
            assert_close(actual, one_window_at_a_time(*case))


def test_a_window_cut_short_by_limit_train_batches_is_averaged_over_what_it_has():
    recorder = BeforeStep(lambda trainer, module: flat_gradient(module))
    trainer = quiet_trainer(
        recorder, max_epochs=1, accumulate_grad_batches=3, limit_train_batches=2
    )
    trainer.fit(QAModule(network(), lr=0.0), data(batch_size=4))
    assert_close(recorder.seen, one_window_at_a_time("bert", 29, global_batch=8)[:1])


class Watch(Callback):
    def __init__(self):
        self.indices, self.modes, self.updates = [], [], []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.indices += batch["index"]
        self.modes.append(all(layer.training for layer in pl_module.modules()))

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.updates.append(trainer.fit_loop.batch_idx)


def test_short_windows_train_dropout_is_on_and_the_rate_ends_at_its_minimum(tmp_path):
    watch = Watch()
    trainer = quiet_trainer(
        watch,
        MinLRCosine(min_lr=1e-4),
        max_epochs=3,
        accumulate_grad_batches=2,
        default_root_dir=tmp_path,
    )
    source = data(count=9, batch_size=2, val=tiny_qa.questions(2, seed=1))
    trainer.fit(QAModule(tiny_qa.save_model(tmp_path / "bert"), lr=1e-3), source)
    epochs = [watch.indices[start : start + 9] for start in (0, 9, 18)]
    assert len(watch.indices) == 27 and all(sorted(epoch) == list(range(9)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert all(watch.modes)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-4)


def test_accumulating_8_over_20_batches_updates_after_7_15_and_19():
    watch = Watch()
    trainer = quiet_trainer(watch, max_epochs=1, accumulate_grad_batches=8)
    trainer.fit(QAModule(network()), data(count=20, batch_size=1))
    assert watch.updates == [7, 15, 19]


def test_every_layout_of_a_global_batch_sees_the_same_examples_in_each_step():
    rng = random.Random(0)
    for _ in range(200):
        count, factors = rng.randint(1, 90), [rng.randint(1, 4) for _ in range(3)]
        batch_size, accumulate, ranks = factors
        order, size = epoch_order(count, rng.randrange(99), rng.randrange(9)), np.prod(factors)
        layouts = [StepLayout(batch_size, accumulate, rank, ranks) for rank in range(ranks)]
        by_rank = [steps(0, order, layout, 0, layout.batch_count(count)) for layout in layouts]
        seen = [
            sorted(index for own in step for batch in own.micro_batches() for index in batch)
            for step in zip(*by_rank, strict=True)
        ]
        assert seen == [sorted(order[start : start + size]) for start in range(0, count, size)]


def test_the_order_is_fixed_for_good():
    # A run that resumes under a later release must go on with the same order.
    assert epoch_order(8, seed=0, epoch=1).tolist() == [3, 5, 7, 1, 2, 4, 0, 6]


def test_a_foreign_loader_with_no_counts_still_trains():
    source = data(count=12)
    batch = next(iter(source.train_dataloader()))
    plain = {name: value for name, value in batch.items() if torch.is_tensor(value)}
    recorder = BeforeStep(lambda trainer, module: flat_gradient(module))
    quiet_trainer(recorder, max_epochs=1).fit(
        QAModule(network(), lr=0.0), DataLoader([plain], batch_size=None)
    )
    assert_close(recorder.seen, one_window_at_a_time("bert", 12))


def test_the_optimiser_spares_biases_and_norms_and_takes_the_modules_settings():
    default = QAModule(network(), lr=0.1, weight_decay=0.5)
    optimizer = default.configure_optimizers()
    assert type(optimizer) is torch.optim.AdamW and optimizer.defaults["fused"]
    decay = {id(w): g["weight_decay"] for g in optimizer.param_groups for w in g["params"]}
    for name, weight in default.named_parameters():
        assert decay[id(weight)] == (0 if "bias" in name or "LayerNorm" in name else 0.5), name

    def sgd(groups):
        return torch.optim.SGD(groups, lr=9, weight_decay=9, momentum=0.9)

    groups = QAModule(network(), 0.1, 0.5, sgd).configure_optimizers().param_groups
    settings = [(group["lr"], group["weight_decay"], group["momentum"]) for group in groups]
    assert settings == [(0.1, 0.5, 0.9), (0.1, 0, 0.9)]


def test_label_smoothing_covers_each_windows_real_tokens():
    source, model = data(count=5), network()
    batch = next(iter(source.train_dataloader()))
    expected = 0
    for row, length in enumerate(batch["lengths"]):
        inputs = {
            name: batch[name][row : row + 1, :length] for name in ("input_ids", "token_type_ids")
        }
        output = model(**inputs)
        for end in ("start", "end"):
            logits, target = output[f"{end}_logits"], batch[f"{end}_positions"][row : row + 1]
            expected += torch.nn.functional.cross_entropy(logits, target, label_smoothing=0.1) / 2
    total, count = QAModule(model, label_smoothing=0.1).loss_terms(batch)["loss"]
    assert count == 5 and total.item() == pytest.approx(expected.item(), rel=1e-5)
