"""What users do around a relit module: subclass it, wrap its network, read its loaders, spawn."""

import json

import pytest
import torch
import yaml
from lightning import Callback, seed_everything
from torch import nn
from transformers import AutoTokenizer, BertConfig

import relit
from relit import RelitError
from relit.cli import RelitCLI
from relit.datamodules import QADataModule, ResumableLoader
from relit.lit_modules import QAModule
from relit.models.cpu import memory
from tests.support import processes, tiny_qa
from tests.support.own_module import Noisy, Regressor
from tests.support.tiny_pixels import trainer

CONFIG = {
    "vocab_size": 80,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.fixture(autouse=True)
def seeded():
    seed_everything(0, verbose=False)


def data(**options):
    sets = tiny_qa.questions(8), tiny_qa.questions(5, seed=1)
    return QADataModule(*sets, batch_size=2, **tiny_qa.WINDOWS, **options)


class Scaled(nn.Module):
    """An adapter: it changes the names of the weights inside it, and adds its own."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.scale = inner, nn.Parameter(torch.ones(()))

    def forward(self, *arguments, **named):
        return self.inner(*arguments, **named) * self.scale


class Adapted(QAModule):
    def __init__(self, pretrained: str, lr: float = 0.01):
        super().__init__(pretrained, lr)
        self.model.qa_outputs = Scaled(self.model.qa_outputs)


def test_a_subclass_is_tested_with_all_of_its_trained_weights(tmp_path, monkeypatch):
    _, path = tiny_qa.write_config(tmp_path, trainer={"max_epochs": 1})
    config = yaml.safe_load(path.read_text())
    config["model"]["class_path"] = f"{__name__}.Adapted"
    path.write_text(yaml.safe_dump(config))
    monkeypatch.setattr("sys.argv", ["relit"])
    losses = []
    for command in ("fit", "test"):
        RelitCLI([command, f"--config={path}"])
        losses.append(json.loads((tmp_path / "run/test_results.json").read_text())["test_loss"])
    assert losses[1] == losses[0]


def test_a_replaced_network_is_the_one_that_trains(tmp_path):
    folder = tiny_qa.save_model(tmp_path / "bert")
    module = QAModule(folder)
    module.answer("red?", "salt iron")
    module.model = QAModule(folder).model
    before = module.model.qa_outputs.weight.clone()
    trainer(tmp_path, max_steps=1).fit(module, data())
    assert not torch.equal(module.model.qa_outputs.weight, before)


def test_a_subclass_may_have_its_own_training_step(tmp_path):
    class Own(QAModule):
        def training_step(self, batch, batch_idx):
            return self(batch)[0].square().mean()

    module = Own(tiny_qa.save_model(tmp_path / "bert"))
    results = relit.fit(trainer(tmp_path, max_steps=2), module, data())
    assert results["train_steps"] == 2 and "train_loss" not in results


def test_a_callback_reads_the_whole_validation_set_during_training(tmp_path):
    class Reader(Callback):
        def on_train_epoch_end(self, trainer, module):
            self.ids = [key for batch in trainer.datamodule.val_dataloader() for key in batch["id"]]

    reader, module = Reader(), QAModule(tiny_qa.save_model(tmp_path / "bert"))
    trainer(tmp_path, max_epochs=1, callbacks=[reader]).fit(module, data())
    assert reader.ids == [question["id"] for question in tiny_qa.questions(5, seed=1)]


def test_a_foreign_loader_is_not_said_to_give_no_samples_per_second(tmp_path):
    targets = dict.fromkeys(("start_positions", "end_positions"), torch.tensor([1]))
    batches = [{"input_ids": torch.tensor([[2, 9, 3]]), **targets}]
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    (results,) = trainer(tmp_path).test(QAModule(tiny_qa.save_model(tmp_path)), loader)
    assert set(results) == {"test_loss", "test_runtime", "test_steps_per_second"}


def test_an_error_leaves_the_network_and_the_allocator_as_they_were(tmp_path, monkeypatch):
    class Fails(Callback):
        def on_train_start(self, trainer, module):
            assert "forward" in vars(module.model.qa_outputs)
            raise ZeroDivisionError

    calls = []
    for name in ("keep_freed", "release"):
        monkeypatch.setattr(memory, name, lambda name=name: calls.append(name))
    module = QAModule(tiny_qa.save_model(tmp_path / "bert"))
    with pytest.raises(ZeroDivisionError):
        trainer(tmp_path, max_steps=1, callbacks=[Fails()]).fit(module, data())
    assert calls == ["keep_freed", "release"]
    assert not any("forward" in vars(layer) for layer in module.modules())


def test_a_key_added_to_a_config_is_a_change_and_a_config_used_twice_is_not(tmp_path):
    def fit(config, steps):
        module = QAModule(config, tokenizer=tiny_qa.tokenizer())
        return relit.fit(trainer(tmp_path, max_steps=steps, limit_val_batches=0), module, data())

    config = BertConfig(**CONFIG)
    assert [fit(config, steps)["train_steps"] for steps in (1, 2)] == [1, 2]
    stored = config.to_diff_dict() | {"added": 1}
    for steps in (2, 3):  # Finished, then resumed.
        with pytest.raises(RelitError, match=r"pretrained.added was 'unset' and is now 1"):
            fit(stored, steps)


def test_a_changed_parameter_group_is_refused(tmp_path):
    def fit(decay, steps):
        module = Regressor()
        group = {"params": module.parameters(), "weight_decay": decay}
        module.configure_optimizers = lambda: torch.optim.AdamW([group])
        module.train_dataloader = lambda: ResumableLoader(Noisy(8), 2)
        relit.fit(trainer(tmp_path, max_steps=steps, limit_val_batches=0), module)

    fit(0.1, 1)
    with pytest.raises(RelitError, match=r"group 0.weight_decay was 0.1 and is now 0.2"):
        fit(0.2, 2)


def fit_in_forks(folder):
    forking = trainer(folder, max_steps=1, limit_val_batches=0, devices=2, strategy="ddp_fork")
    module = QAModule({"model_type": "bert", **CONFIG})
    relit.fit(forking, module, data(tokenizer=tiny_qa.tokenizer()))


@pytest.mark.slow
def test_ranks_that_lightning_spawns_export_the_datas_tokenizer_and_windows(tmp_path):
    processes.run(fit_in_forks, tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    export = tmp_path / "model"
    assert AutoTokenizer.from_pretrained(export).get_vocab() == tiny_qa.tokenizer().get_vocab()
    assert json.loads((export / "config.json").read_text())["relit_window_size"] == tiny_qa.WINDOWS
