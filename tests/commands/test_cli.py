"""The `relit` command: the run directory, which weights it uses, and its one-line errors."""

import json
import re
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from relit.callbacks.progress_lines import ProgressLines
from relit.datamodules import BaseDataModule
from tests.conftest import ROOT
from tests.support import curves, tiny_qa
from tests.support.own_module import Noisy, Regressor
from tests.support.processes import relit
from tests.support.resuming import metric_rows
from tests.support.toy_module import quiet_trainer

pytestmark = pytest.mark.slow


def read(path):
    return json.loads(path.read_text())


def snapshot(run):
    files = (path for path in run.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.stat().st_mtime_ns for path in files}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    config = tiny_qa.write_config(folder, trainer={"callbacks": [{"class_path": "EpochWeights"}]})
    output = relit("fit", *config, env=curves.DRAWN)
    return config, folder / "run", output


@pytest.fixture
def copy(finished, tmp_path):
    config, run, _ = finished
    moved = shutil.copytree(run, tmp_path / "run")
    return (*config, f"--trainer.default_root_dir={moved}"), moved


def test_fit_fills_the_run_directory(finished):
    _, run, output = finished
    expected = ["config.yaml", "curves.png", "model/model.safetensors", "model/tokenizer.json"]
    expected += [f"{split}/predictions.json" for split in ("eval", "test")]
    assert all((run / name).stat().st_size for name in expected)
    merged = {}
    for prefix in ("train", "eval", "test"):
        results = read(run / f"{prefix}_results.json")
        assert f"{prefix}_loss" in results and all(n.startswith(f"{prefix}_") for n in results)
        merged |= results
    assert read(run / "all_results.json") == merged
    assert max(snapshot(run).values()) == (run / "all_results.json").stat().st_mtime_ns
    assert [row["step"] for row in metric_rows(run)] == [str(step) for step in range(1, 11)]
    assert merged["eval_loss"] == float(metric_rows(run)[-1]["eval_loss"])
    weights = [
        (run / n / "model.safetensors").read_bytes() for n in ("epochs/1", "epochs/2", "model")
    ]
    assert weights[0] != weights[1] == weights[2]
    assert "arning" not in output and not list(run.glob("**/version_*"))


def test_a_finished_run_only_says_so(finished):
    _, run, _ = finished
    before = snapshot(run)
    assert "is finished" in relit("fit", "--config", run / "config.yaml")
    output = relit("fit", "--config", run / "config.yaml", "--model.lr=0.5", code=1)
    assert "model.lr was 0.01 and is now 0.5" in output
    assert snapshot(run) == before


def test_a_finished_run_trains_on_when_made_longer(copy):
    config, run = copy
    relit("fit", *config, "--trainer.max_epochs=3")
    assert read(run / "all_results.json")["train_steps"] == 15 == len(metric_rows(run))
    assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["max_epochs"] == 3
    shutil.rmtree(run / "checkpoints")
    assert "no checkpoint left" in relit("fit", *config, "--trainer.max_epochs=4", code=1)


def test_evaluation_takes_the_given_then_the_trained_then_the_base_weights(copy, tmp_path):
    config, run = copy
    trained = read(run / "test_results.json")["test_loss"]
    checkpoint = shutil.copy(next((run / "checkpoints").iterdir()), tmp_path / "given.ckpt")

    def test(*arguments):
        output = relit("test", *config, *arguments)
        return output, read(run / "test_results.json")["test_loss"]

    (run / "test_results.json").unlink()
    output, loss = test("--model.pretrained=gone")
    assert f"using the weights of {run / 'model'}" in output and loss == trained
    (run / "all_results.json").unlink()
    output, loss = test("--model.pretrained=gone")
    assert "resume-00000010.ckpt" in output and loss == trained
    assert not (run / "all_results.json").exists()
    shutil.rmtree(run)
    output, loss = test()
    assert "bert, as" in output and loss != trained
    output, loss = test(f"--ckpt_path={checkpoint}", "--model.n_best=1")
    assert "given.ckpt" in output and loss == trained
    # The command line beats the checkpoint's own n_best.
    assert {len(found) for found in read(run / "test/nbest_predictions.json").values()} == {1}


def test_validate_and_predict(copy, tmp_path):
    config, run = copy
    history = (run / "metrics.csv").read_bytes()
    questions = [{"id": 1, "question": "red?", "context": "salt iron"}]
    relit(
        "predict", *config, "--data.predict", tiny_qa.write_jsonl(tmp_path / "q.jsonl", questions)
    )
    assert read(run / "predict/predictions.json")["1"] in ("salt", "iron", "salt iron")
    assert "eval_f1" in relit("validate", *config)
    assert (run / "metrics.csv").read_bytes() == history


def test_load_best_exports_the_best_and_overlays_keep_the_run_directory(tmp_path):
    config = tiny_qa.write_config(tmp_path, trainer={"max_epochs": 3})
    overlays = [
        f"--config={ROOT}/configs/overlays/{n}.yaml" for n in ("best", "slurm", "tensorboard")
    ]
    # Gradient ascent, so that the first epoch is the best.
    ascent = ("--model.optimizer=SGD", "--model.optimizer.maximize=true", "--model.lr=0.1")
    relit("fit", *config, *overlays, *ascent)
    run = tmp_path / "run"
    losses = [float(row["eval_loss"]) for row in metric_rows(run) if row["eval_loss"]]
    assert losses == sorted(set(losses))
    assert read(run / "eval_results.json")["eval_loss"] == losses[0]
    best = torch.load(run / "checkpoints/best-step=5.ckpt", weights_only=True)
    for name, weight in load_file(run / "model/model.safetensors").items():
        assert weight.equal(best["state_dict"][f"model.{name}"])
    assert best["relit_format"] == 3 and list(run.glob("tensorboard/events.*"))


def test_a_crashed_test_does_not_look_finished(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import lightning\n"
        "class Crash(lightning.Callback):\n"
        "    def on_test_start(self, trainer, pl_module):\n"
        "        raise RuntimeError('crash')\n"
    )
    config = tiny_qa.write_config(tmp_path, trainer={"max_epochs": 1})
    output = relit("fit", *config, "--trainer.callbacks=mine.Crash", code=1, cwd=tmp_path)
    assert "RuntimeError: crash" in output and not (tmp_path / "run/all_results.json").exists()
    relit("fit", *config)
    assert read(tmp_path / "run/all_results.json")["train_samples"] == 18


@pytest.mark.parametrize(
    ("argument", "code", "message"),
    [
        ("--model=QAModul", 2, "model: there is no class QAModul (did you mean QAModule?)"),
        ("--model.lrr=1", 2, "model: in QAModule: there is no option lrr (did you mean lr?)"),
        ("--model.lr=fast", 2, "model.lr: in QAModule: Expected a float. Got value: fast"),
        ("--trainer.callbacks+=MinLRCosin", 2, "(did you mean MinLRCosine?)"),
        ("--trainer.accelerator=gpuu", 1, "invalid accelerator name"),
        ("--model.language=xx", 1, "xx"),
        ("--model.pretrained=./gone", 1, "cannot load the model ./gone: there is no such folder"),
        ("--data.test=gone.json", 1, "gone.json: no such file"),
        ("--ckpt_path=gone.ckpt", 1, "there is no checkpoint gone.ckpt"),
        ("--load_best=true", 1, "load_best needs a ModelCheckpoint"),
    ],
)
def test_a_mistake_gets_one_line_before_training(argument, code, message, tmp_path):
    output = relit("fit", *tiny_qa.write_config(tmp_path), argument, code=code)
    last = output.splitlines()[-1]
    assert last.startswith("relit: error: ") and message in last and "Traceback" not in output
    assert not (tmp_path / "run/metrics.csv").exists()


@pytest.mark.promise
def test_a_bad_record_gets_one_line_on_two_ranks_too(tmp_path):
    config = tiny_qa.write_config(tmp_path)
    tiny_qa.write_jsonl(tmp_path / "test.jsonl", tiny_qa.questions(1) * 2)
    output = relit("fit", *config, ranks=2, code=1)
    assert "test.jsonl, line 2: duplicate id" in output and "Traceback" not in output


def test_progress_goes_to_a_log_file_as_lines(tmp_path, caplog):
    trainer = quiet_trainer(ProgressLines(0), default_root_dir=tmp_path, max_epochs=1)
    trainer.fit(Regressor(), BaseDataModule(Noisy(7), Noisy(3), batch_size=2))
    assert re.search(r"step 3 of 4, \S+ per second, \d:\d\d:\d\d left, loss \d", caplog.text)
    assert "validation batch 2 of 2" in caplog.text


def test_copied_recipes_learn(tmp_path):
    assert "overlays/slurm" in relit("recipes")
    relit("recipes", "qa-demo", "qa", cwd=tmp_path)
    tiny = tiny_qa.save_model(tmp_path / "bert", max_position_embeddings=384)
    samples = (
        "--data.train=configs/samples/qa-train.json",
        "--data.test=configs/samples/qa-test.json",
    )
    small = (f"--model.pretrained={tiny}", "--model.lr=0.01", "--trainer.max_epochs=2")
    for name, more in (("qa-demo", ()), ("qa", (*samples, "--data.val_fraction=0.1"))):
        relit("fit", f"--config=configs/{name}.yaml", *small, *more, cwd=tmp_path)
        losses = [float(row["loss_aggr"]) for row in metric_rows(tmp_path / "runs" / name)]
        assert losses[1] < losses[0]
        assert len(read(tmp_path / "runs" / name / "test/predictions.json")) == 16
