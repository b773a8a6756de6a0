"""`relit export`, and building a module from what a run left."""

import json
import shutil

import pytest
import torch
import yaml
from lightning import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file, load_model
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

import relit
from relit import RelitError
from relit.cli import RelitCLI
from relit.datamodules import CausalLMDataModule, QADataModule
from relit.lit_modules import CausalLMModule, QAModule, TextClassifierModule
from relit.workflow.exporting import main as export
from tests.run import test_own_files as own
from tests.support import processes, tiny_causal, tiny_qa
from tests.support.own_module import Regressor
from tests.support.toy_module import quiet_trainer


class WithExtras(QAModule):
    def __init__(self, pretrained: str, scale: float = 1.0):
        super().__init__(pretrained, lr=0.01)
        self.extra = torch.nn.Linear(2, 2)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def fit_qa(folder, kind=QAModule):
    seed_everything(0, verbose=False)
    saver = ModelCheckpoint(every_n_train_steps=1, save_top_k=-1, filename="{step}")
    trainer = quiet_trainer(
        saver, default_root_dir=folder / "run", max_steps=2, enable_checkpointing=True
    )
    data = QADataModule(tiny_qa.questions(8), batch_size=4, **tiny_qa.WINDOWS)
    relit.fit(trainer, kind(tiny_qa.save_model(folder / "base")), data)
    shutil.rmtree(folder / "base")
    return folder / "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit_qa(tmp_path_factory.mktemp("qa"))


@pytest.mark.slow
def test_the_command_exports_a_run_as_its_end_did(run, tmp_path):
    assert "exported" in processes.relit("export", run, tmp_path / "out")
    assert files(tmp_path / "out") == files(run / "model")


@pytest.mark.parametrize("kind", [QAModule, WithExtras])
def test_any_checkpoint_exports_for_transformers(kind, tmp_path):
    run = fit_qa(tmp_path, kind)
    for step in (1, 2):  # The second replaces the first.
        checkpoint = run / f"checkpoints/step={step}.ckpt"
        export([str(checkpoint), str(tmp_path / "out")])
        saved = torch.load(checkpoint, weights_only=True)["state_dict"]
        loaded = AutoModelForQuestionAnswering.from_pretrained(tmp_path / "out").state_dict()
        assert all(weight.equal(saved[f"model.{name}"]) for name, weight in loaded.items())
    assert AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab() == tiny_qa.tokenizer().vocab
    assert files(tmp_path / "out") == files(run / "model")


def test_a_stopped_run_of_any_module_exports_its_state_dict(tmp_path):
    own.stop(tmp_path, 3)
    export([str(tmp_path), str(tmp_path / "model")])
    module = Regressor()
    load_model(module, tmp_path / "model/model.safetensors")
    saved = torch.load(tmp_path / "checkpoints/resume-00000003.ckpt", weights_only=True)
    torch.testing.assert_close(module.state_dict(), saved["state_dict"], rtol=0, atol=0)
    own.fit(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    export([str(tmp_path), str(tmp_path / "copy")])
    assert files(tmp_path / "copy") == files(tmp_path / "model")
    with pytest.raises(RelitError, match="name a folder outside it"):
        export([str(tmp_path), str(tmp_path / "model")])


def test_a_run_directory_is_not_taken_for_an_earlier_export(run):
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    with pytest.raises(RelitError, match="is not an export of relit's"):
        export([str(run), str(run)])
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before


def test_only_a_new_or_empty_folder_or_an_export_is_written(run, tmp_path, monkeypatch):
    own.put(tmp_path, "mine/model.safetensors", "file")
    for name in ("mine", "file"):
        with pytest.raises(RelitError, match="is not an export of relit's"):
            export([str(run), str(tmp_path / name)])
    assert own.intact(tmp_path, "mine/model.safetensors", "file")
    with pytest.raises(RelitError, match="has no checkpoint"):
        export([str(tmp_path / "mine"), str(tmp_path / "out")])
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    export([str(run), "."])
    assert load_file("model.safetensors") and files(tmp_path / "here") == files(run / "model")


def test_a_checkpoint_as_pretrained_is_its_export(run, tmp_path):
    """With another head too, which starts from the same seed."""
    for kind in (QAModule, TextClassifierModule):
        modules = []
        for pretrained in (run / "checkpoints/step=2.ckpt", run / "model"):
            torch.manual_seed(1)
            modules.append(kind(str(pretrained)))
        torch.testing.assert_close(*(one.state_dict() for one in modules), rtol=0, atol=0)
        assert modules[0].tokenizer.get_vocab() == tiny_qa.tokenizer().vocab
    own.stop(tmp_path, 1)
    with pytest.raises(RelitError, match="does not describe a transformers network"):
        QAModule(tmp_path / "checkpoints/resume-00000001.ckpt")
    with pytest.raises(RelitError, match=r"there is no checkpoint gone\.ckpt"):
        QAModule("gone.ckpt")


def test_generation_settings_that_transformers_will_not_save_are_exported(tmp_path):
    tiny_causal.module().model.save_pretrained(tmp_path / "base")
    settings = {"temperature": 0.6, "top_p": 0.9, "eos_token_id": 0}
    (tmp_path / "base/generation_config.json").write_text(json.dumps(settings))

    def fit(name, module):
        data = CausalLMDataModule([{"text": text} for text in tiny_causal.texts(4)])
        relit.fit(quiet_trainer(default_root_dir=tmp_path / name, max_steps=1), module, data)
        return json.loads((tmp_path / name / "model/generation_config.json").read_text())

    first = fit("first", tiny_causal.module(str(tmp_path / "base")))
    rebuilt = CausalLMModule.load_from_checkpoint(
        tmp_path / "first/checkpoints/resume-00000001.ckpt"
    )
    assert fit("rebuilt", rebuilt) == first and first.items() >= settings.items()
    assert rebuilt.model.generation_config.temperature == 0.6


class Student(QAModule):
    """Has one teacher from the config and makes another itself. Neither is in its state dict."""

    def __init__(self, pretrained: str, teacher: QAModule, other: str):
        teachers = [teacher, QAModule(other)]
        super().__init__(pretrained)
        self.teachers = teachers


@pytest.mark.slow
def test_a_module_inside_another_is_as_given_on_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["relit"])
    path = tiny_qa.write_config(tmp_path, trainer={"max_steps": 1, "limit_val_batches": 0})[1]
    wider = tiny_qa.save_model(tmp_path / "wider", hidden_size=24)
    teacher = {"class_path": "QAModule", "init_args": {"pretrained": wider}}
    given = {"pretrained": str(tmp_path / "bert"), "teacher": teacher, "other": wider}
    config = yaml.safe_load(path.read_text())
    config["model"] = {"class_path": f"{__name__}.Student", "init_args": given}
    path.write_text(yaml.safe_dump(config))
    RelitCLI(["fit", f"--config={path}"])
    shutil.rmtree(tmp_path / "bert")  # The student itself comes from the checkpoint.
    resumed = RelitCLI(["fit", f"--config={path}", "--trainer.max_steps=2"]).model
    assert resumed.model.config.hidden_size == 16
    for module in resumed.teachers:
        torch.testing.assert_close(
            module.state_dict(), QAModule(wider).state_dict(), rtol=0, atol=0
        )
