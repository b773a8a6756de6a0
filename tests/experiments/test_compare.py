"""`relit compare` and `relit status` on several runs."""

import copy
import csv
import io
import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from lightning import seed_everything
from PIL import Image

import relit
from relit import RelitError
from relit.commands import compare, status
from relit.datamodules import BaseDataModule
from tests.conftest import ROOT
from tests.support.own_module import Noisy, Regressor
from tests.support.toy_module import quiet_trainer

CONFIG = {
    "trainer": {"devices": "auto", "callbacks": None},
    "model": {"class_path": "relit.lit_modules.TextClassifierModule", "init_args": {}},
    "data": {"init_args": {"train": "a.csv", "val_fraction": 0.1, "split_seed": 0}},
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(root, results, seed=0, model=(), data=(), task=None, batch=8, **trainer):
    """`results` is None for a stopped run, and the cause for a failed one."""
    root, config = Path(root), copy.deepcopy(CONFIG) | {"seed_everything": seed}
    root.mkdir(parents=True)
    config["trainer"] |= trainer | {"default_root_dir": str(root)}
    config["model"]["init_args"].update(model)
    config["model"]["class_path"] = task or config["model"]["class_path"]
    config["data"]["class_path"] = "relit.datamodules.TextClassifierDataModule"
    config["data"]["init_args"].update(data, seed=seed)
    (root / "config.yaml").write_text("# lightning.pytorch==2\n" + yaml.safe_dump(config))
    (root / "progress.json").write_text('{"saved_step": 2, "seconds": 1}')
    (root / "metrics.csv").write_text(f"step,epoch,loss\n1,0.5,{seed + 2}\n2,1,{seed + 1}\n")
    (root / ".relit-files").write_text("config.yaml\nall_results.json")
    if isinstance(results, str):
        (root / ".relit-failure").write_text(results)
    elif results is not None:
        (root / "all_results.json").write_text(json.dumps({"train_steps": 2} | results))
        (root / "run.json").write_text(json.dumps({"batches": {"global batch": batch}}))


@pytest.fixture
def table(capsys):
    def rows(*arguments):
        compare.main([*arguments, "--csv", "-"])
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    return rows


def best(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows if row["best_by"]]


def test_means_deviations_and_the_best_by_validation(table, capsys):
    scores = np.random.default_rng(0).uniform(0, 10, (3, 3))
    for rate, lr in enumerate((1e-4, 3e-5, 1e-5)):
        for seed in range(3):
            score = 20 * rate + scores[rate, seed]  # The best on validation is the worst on test.
            results = {"eval_loss": score, "eval_accuracy": score, "test_accuracy": 100 - score}
            results = {(0, 1): "ValueError: boom", (0, 2): None}.get((rate, seed), results)
            write_run(f"s/{rate}/{seed}", results, seed, {"lr": lr}, {"num_workers": seed})
    rows = table("s", "s/1/0")
    assert [row["model.lr"] for row in rows] == ["1e-05", "3e-05", "0.0001"]
    assert list(rows[0])[:2] == ["model.lr", "eval_loss_mean"]
    assert float(rows[1]["eval_accuracy_mean"]) == pytest.approx(20 + scores[1].mean())
    assert float(rows[1]["test_accuracy_std"]) == pytest.approx(scores[1].std(ddof=1))
    assert (rows[2]["finished_runs"], rows[2]["all_runs"], rows[2]["eval_loss_std"]) == (
        "1",
        "3",
        "",
    )
    assert best(rows, "model.lr", "best_by") == [("1e-05", "eval_accuracy")]
    assert best(table("s", "--by", "eval_loss"), "model.lr") == [("0.0001",)]

    compare.main(["s", "--metrics", "*_accuracy"])
    text = capsys.readouterr().out
    cell = f"{40 + scores[2].mean():.2f} ± {scores[2].std(ddof=1):.2f}"
    assert re.search(rf"\n\* +1e-05 +3 +{cell} ", text) and "1 of 3" in text and "loss" not in text
    assert "as failed: s/0/1: ValueError: boom" in text and "as stopped: s/0/2." in text
    Path("s/1/1/progress.json").write_text("{")
    status.main(["s/0", "s/1"])
    assert capsys.readouterr().out.endswith("3 finished, 1 failed, 1 stopped, 1 unreadable\n")
    for options, message in (
        (["--by", "test_accuracy"], "takes a validation metric"),
        (["--by", "eval_acuracy"], "did you mean eval_accuracy"),
        (["--per", "model.lrr"], "did you mean model.lr"),
        (["--metrics", "f1"], "no run has f1"),
        (["elsewhere"], "there is no run in elsewhere"),
    ):
        with pytest.raises(RelitError, match=message):
            compare.main(["s/2", *options])


def test_rows_compete_only_on_the_same_records_and_metric(table):
    def named(score):
        return {"eval_m_runtime": 1, "eval_m_accuracy": score, "eval_mm_accuracy": -score}

    for lr in (1, 2):
        write_run(f"s/text{lr}", {"eval_accuracy": 50 + lr}, model={"lr": lr})
        write_run(f"s/pixel{lr}", {"eval_accuracy": 9 - lr}, model={"lr": lr}, task="a.Pixel")
        write_run(f"s/sets{lr}", named(lr), model={"lr": lr}, data={"train": "b.csv"})
        write_run(
            f"s/lm{lr}", {"eval_loss": None if lr == 1 else 3.0}, model={"lr": lr}, task="a.LM"
        )
    write_run("s/split", {"eval_accuracy": 99}, model={"lr": 3}, data={"split_seed": 1})
    winners = {("s/text2", "eval_accuracy"), ("s/sets2", "eval_m_accuracy"), ("s/lm2", "eval_loss")}
    assert set(best(table("s"), "folders", "best_by")) == winners
    winners.add(("s/pixel1", "eval_accuracy"))
    assert set(best(table("s", "--per", "model"), "folders", "best_by")) == winners


def test_only_seeds_of_one_setting_are_averaged(table):
    results = {"eval_f1": 1}
    requeue = [{"class_path": "relit.callbacks.Requeue", "init_args": {"keep": 2}}]
    write_run("a", results)
    write_run("same", results, seed=1, devices=1, callbacks=requeue)
    write_run("more-ranks", results, seed=2, devices=2, batch=16)
    write_run("copy", results)
    assert [row["folders"] for row in table("a", "same", "more-ranks")] == ["a;same", "more-ranks"]
    assert [row["run"] for row in table("a", "copy")] == ["a", "copy"]


def test_an_argument_that_only_some_runs_pass_tells_them_apart(table):
    for seed, passed in enumerate(({}, {"dict_kwargs": {"momentum": 0.9}})):
        write_run(f"s/{seed}", {"eval_f1": 1}, seed, {"optimizer": {"class_path": "a.B"} | passed})
    assert [row["model.optimizer.dict_kwargs.momentum"] for row in table("s")] == ["0.9", "unset"]


def test_language_models_compete_by_loss_and_on_as_many_batches(table):
    for lr, limit in enumerate((None, 1.0, 1, 2)):
        results = {"eval_loss": 9 - lr, "eval_perplexity": 1, "eval_accuracy": 9 - lr}
        write_run(f"s/{lr}", results, model={"lr": lr}, limit_val_batches=limit)
    assert best(table("s"), "model.lr", "best_by") == [("1", "eval_loss")]


def test_a_table_tells_of_changed_data_and_hides_credentials(capsys):
    for seed, name in enumerate(("a.csv", "a.csv", "https://me:hunter2@127.0.0.1/b.csv")):
        write_run(f"s/{seed}", {"eval_f1": 1}, seed, data={"train": name})
        Path(f"s/{seed}/run.json").write_text(json.dumps({"file_signatures": {"train": f"{seed}"}}))
    write_run("s/3", f"cannot read {name}", 3, data={"train": name})
    for options in ([], ["--csv=-"], ["--markdown=-"]):
        compare.main(["s", *options])
    text = capsys.readouterr().out
    assert "hunter2" not in text and text.count("files of data.train were changed") == 2
    compare.main(["s/0", "s/2"])
    assert "changed" not in capsys.readouterr().out


def test_old_results_and_the_run_that_a_sweep_lies_in_are_left_out(table, caplog):
    write_run("s", {"eval_f1": 9})
    Path("s/.relit-sweep").mkdir()
    write_run("s/seed=0", {"eval_f1": 1})
    write_run("s/seed=1", {"eval_f1": 5, "train_steps": 1}, seed=1)  # It has since saved step 2.
    [row] = table("s")
    assert (row["eval_f1_mean"], row["all_runs"]) == ("1.0", "2")
    assert "give s/config.yaml for it" in caplog.text
    assert table("s/config.yaml")[0]["eval_f1_mean"] == "9.0"


def test_a_narrow_terminal_gets_the_metrics_in_several_tables(capsys, monkeypatch):
    for lr in (1, 2):
        write_run(f"s/{lr}", {f"eval_score{n}": 10.5 + n for n in range(6)}, model={"lr": lr})
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    compare.main(["s"])
    text = capsys.readouterr().out
    assert text.count("model.lr") == 2 and max(map(len, text.splitlines())) <= 60
    assert all(text.count(f"{10 + n}.50") == 2 for n in range(6))


def test_runs_from_python_and_from_the_first_release(table):
    for lr, seed in ((0.05, 0), (0.05, 1), (0.0, 0)):
        seed_everything(seed, verbose=False)
        data = BaseDataModule(Noisy(8), val_fraction=0.25, batch_size=2, seed=seed, split_seed=0)
        trainer = quiet_trainer(default_root_dir=f"runs/{lr}-{seed}", max_epochs=1)
        relit.fit(trainer, Regressor(lr), data)
    rows = table("runs")
    assert [(row["model.lr"], row["seeds"]) for row in rows] == [("0.0", "0"), ("0.05", "0 1")]
    lowest = min(rows, key=lambda row: float(row["eval_val_loss_mean"]))
    assert best(rows, "model.lr") == [(lowest["model.lr"],)]

    with tarfile.open(ROOT / "tests/data/released_runs.tar.xz") as archive:
        archive.extractall("old", filter="data")
    stored = json.loads(Path("old/qa/finished/all_results.json").read_text())
    [row] = (row for row in table("old/qa") if row["finished_runs"] == "1")
    assert float(row["test_f1_mean"]) == stored["test_f1"]


def test_files_are_written_without_torch_and_keep_text_as_text():
    prompt = "=SUM(A1) | <b>*x*</b> $y$ \x1b[2J"
    write_run("s/a", {"eval_f1": 2}, data={"prompt": prompt})
    write_run("s/b", {"eval_f1": 1}, data={"prompt": -1})
    files = ["--csv", "t.csv", "--markdown", "t.md", "--curves", "t.png"]
    code = "import sys, relit.__main__ as m; m.main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "compare", "s", *files]
    assert "\x1b" not in subprocess.check_output(command, text=True)
    with Path("t.csv").open() as file:
        assert [row["data.prompt"] for row in csv.DictReader(file)] == ["-1", f"'{prompt}"]
    line = Path("t.md").read_text().splitlines()[3]
    assert line.count("|") == 4 and "<b>" not in line and line.endswith("| **2.00** |")
    with Image.open("t.png") as picture:
        colours = {colour[:3] for _, colour in picture.getcolors(1 << 20)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours  # They are Matplotlib's first two.

    assert all(compare.tables.is_replaceable(Path(name)) for name in files[1::2])
    with pytest.raises(RelitError, match=r"did not write s/a/metrics\.csv"):
        compare.main(["s", "--csv", "s/a/metrics.csv"])
