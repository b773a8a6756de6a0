"""`relit export`, and building a module from what a run left."""

import shutil

import pytest
import torch
from lightning import seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file, load_model
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

import relit
from relit import RelitError
from relit.datamodules import QADataModule
from relit.lit_modules import QAModule
from relit.workflow.exporting import main as export
from tests.run import test_own_files as own
from tests.support import processes, tiny_qa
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
