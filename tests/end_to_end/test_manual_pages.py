"""The pages on notebooks and on moving from Trainer name real options, and their examples run."""

import inspect
import json
import re
from dataclasses import fields

import pytest
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import Seq2SeqTrainingArguments

from relit import callbacks
from relit.commands import recipes
from relit.datamodules import BaseDataModule
from relit.lit_modules import Seq2SeqModule
from tests.conftest import ROOT
from tests.support import processes, tiny_qa
from tests.support.resuming import metric_rows

MOVING, NOTEBOOKS = (
    (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")
    for name in ("from-hf-trainer", "notebooks")
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.fixture
def bert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipes.main(["qa-demo"])
    return tiny_qa.save_model(tmp_path / "bert", max_position_embeddings=384)


def test_every_training_argument_is_covered():
    named = set(re.findall(r"`(\w+)`", MOVING))
    assert {field.name for field in fields(Seq2SeqTrainingArguments) if field.init} <= named


def test_every_option_named_exists():
    owners = {"model": Seq2SeqModule, "data": BaseDataModule, "trainer": Trainer}
    owners |= {name: getattr(callbacks, name) for name in callbacks.__all__}
    owners["ModelCheckpoint"] = ModelCheckpoint
    options = re.findall(r"`(\w+)\.(\w+)`", MOVING)
    assert len(options) > 40
    for owner, name in options:
        assert name in inspect.signature(owners[owner].__init__).parameters, (owner, name)


@pytest.mark.slow
def test_the_config_and_the_options_in_the_tables_run(bert, tmp_path):
    (tmp_path / "like.yaml").write_text(blocks(MOVING, "yaml")[0])
    (optimizer,) = re.findall(r"`(\{class_path: torch.*?)`", MOVING)
    options = {"model.pretrained": bert, "model.optimizer": optimizer, "data.val_fraction": 0.1}
    options |= {"trainer.check_val_every_n_epoch": "null", "trainer.val_check_interval": 10}
    options |= {"trainer.accumulate_grad_batches": 2}
    given = [f"--{name}={value}" for name, value in options.items()]
    assert "arning" not in processes.relit("fit", "--config=like.yaml", *given, cwd=tmp_path)
    run = tmp_path / "runs/like-hf"
    steps = json.loads((run / "all_results.json").read_text())["train_steps"]
    validated = [int(row["step"]) for row in metric_rows(run) if row["eval_loss"]]
    assert validated and validated == list(range(5, steps + 1, 5))


@pytest.mark.slow
def test_the_python_examples_run(bert):
    names = {}
    train, answer, show = blocks(NOTEBOOKS, "python")
    exec(train.replace("sentence-transformers/all-MiniLM-L6-v2", bert), names)
    assert names["results"]["train_steps"] >= 8
    load, question = answer.splitlines()
    exec(load, names)
    said = eval(question, names)
    assert said and said in "The two branches of the Nile meet at Khartoum."
    assert len(eval(show, names)) == 4
