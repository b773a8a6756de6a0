"""What a run prints: progress for long work, and no warning that cannot be acted on."""

import re
import signal
import warnings

import pytest
from lightning import Callback, Trainer
from transformers import AutoModel

import relit
from relit.callbacks.progress_lines import ProgressLines
from relit.datamodules import QADataModule
from relit.datamodules.pipeline import encoding
from relit.lit_modules import QAModule
from relit.runtime import progress
from tests.support import processes, tiny_qa
from tests.support.own_module import Regressor
from tests.support.toy_module import quiet_trainer


@pytest.fixture(scope="module")
def headless(tmp_path_factory):
    folder = tiny_qa.save_model(tmp_path_factory.mktemp("bert"))
    AutoModel.from_pretrained(folder).save_pretrained(folder)
    return folder


def script(pretrained):
    """With a default Trainer, no validation data, and a second, longer fit."""
    for epochs in (1, 2):
        model, data = QAModule(pretrained), QADataModule(tiny_qa.questions(4), **tiny_qa.WINDOWS)
        trainer = Trainer(max_epochs=epochs, accelerator="cpu")
        relit.fit(trainer, model, data)
    assert sum(isinstance(callback, ProgressLines) for callback in trainer.callbacks) == 1


def script_with_faults():
    QADataModule()
    warnings.warn("The `srun` command is available on your system but is not used", stacklevel=1)
    quiet_trainer().validate(Regressor(), [])


def output_of(function, *arguments, folder):
    srun = folder / "srun"  # Lightning only looks for it.
    srun.touch(0o755)
    (outcome,) = processes.Job(function, *arguments, env={"PATH": str(folder)}).wait()
    assert outcome.code == 0, outcome.output
    return outcome.output


@pytest.mark.slow
def test_a_script_prints_no_needless_advice(headless, tmp_path):
    output = output_of(script, headless, folder=tmp_path)
    assert not re.search(r"(?i)warning|\.py:\d+|Tip:|LOAD REPORT", output), output
    assert "has no qa_outputs.bias, qa_outputs.weight; they start untrained" in output


@pytest.mark.slow
def test_the_users_own_warnings_and_faults_still_show(tmp_path):
    output = output_of(script_with_faults, folder=tmp_path)
    assert output.count("UserWarning: The `srun`") == 1
    assert "Total length of `list` across ranks is zero" in output


def load_with_a_layer_more(folder):
    network = AutoModel.from_pretrained(folder)
    network.config.num_hidden_layers += 1
    network.save_pretrained("deeper")
    QAModule("deeper")


@pytest.mark.slow
def test_weights_missing_from_the_body_are_still_a_warning(headless, tmp_path):
    output = output_of(load_with_a_layer_more, headless, folder=tmp_path)
    assert "BertForQuestionAnswering LOAD REPORT" in output and "layer.1" in output


def test_long_preparation_reports_its_progress(headless, tmp_path, caplog, monkeypatch):
    records = tiny_qa.questions(7)
    options = tiny_qa.WINDOWS | {"tokenizer": headless}
    QADataModule(records, cache_dir=tmp_path / "quick", **options).setup()
    assert "per second" not in caplog.text

    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(encoding, "CHUNK_RECORDS", 3)
    options["cache_dir"] = tmp_path / "slow"
    QADataModule(records, **options).setup()
    assert "reading the train data: record 7, " in caplog.text
    done = re.findall(r"tokenising the train data: record (\d) of 7, .*:\d\d left", caplog.text)
    assert list(dict.fromkeys(done)) == ["3", "6", "7"]

    shards = [tiny_qa.write_jsonl(tmp_path / f"{n}.jsonl", records[n::3]) for n in range(3)]
    QADataModule(shards, streaming=True, **options).setup()
    counted = re.findall(r"counting the rows of the train data: shard (\d) of 3", caplog.text)
    assert list(dict.fromkeys(counted)) == ["1", "2", "3"]


class PressCtrlC(Callback):
    def on_train_batch_end(self, trainer, *arguments):
        if trainer.global_step == 16:
            signal.raise_signal(signal.SIGINT)


@pytest.mark.slow
def test_the_command_prints_only_its_own_lines_unless_asked(tmp_path):
    config = (*tiny_qa.write_config(tmp_path), "--trainer.precision=bf16-mixed")
    first = processes.relit("fit", *config)
    resumed = processes.relit("fit", *config, "--trainer.max_epochs=3")
    checkpoint = max(tmp_path.glob("*/checkpoints/resume-*.ckpt"))
    elsewhere = (f"--ckpt_path={checkpoint}", f"--trainer.default_root_dir={tmp_path}/next")
    stop = f"--trainer.callbacks+={__name__}.PressCtrlC"
    stopped = processes.relit("fit", *config, *elsewhere, "--trainer.max_epochs=4", stop, code=130)
    lines = (first + resumed + stopped).splitlines()
    assert [line for line in lines if not line.startswith("relit: ")] == []
    assert f"starting from {checkpoint}" in stopped and "starting from" not in first + resumed
    weights = sum(weight.numel() for weight in QAModule(tmp_path / "bert").parameters())
    assert f"training {weights:,} parameters for 10 steps, on cpu, bf16-mixed" in first

    asked = ("--trainer.enable_model_summary=true", "--trainer.fast_dev_run=true")
    assert "Trainable params" in processes.relit("fit", *config, *asked)
