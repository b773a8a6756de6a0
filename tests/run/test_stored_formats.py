"""Names that read like prose are formats: a reworded key turns a resume's check off in silence,
and a reworded part of a seed gives a stopped run other examples or other dropout."""

import ast

import torch
from lightning import seed_everything

import relit
from relit.callbacks import Requeue
from relit.datamodules import BaseDataModule
from relit.runtime import seeds
from tests.conftest import ROOT
from tests.support.own_module import Noisy, Regressor
from tests.support.toy_module import quiet_trainer


def test_the_keys_that_a_resume_compares(tmp_path):
    seed_everything(0, verbose=False)
    trainer = quiet_trainer(default_root_dir=tmp_path, max_epochs=1)
    relit.fit(trainer, Regressor(), BaseDataModule(Noisy(7), Noisy(2), batch_size=2))
    saved = torch.load(tmp_path / "checkpoints/resume-00000004.ckpt", weights_only=True)
    stored = saved["relit_resume"]
    assert stored["settings"].keys() >= {"seed_everything", "model", "optimizer", "data"}
    data = {"examples": 7, "seed": 0, "shuffle": True, "examples per epoch": 7, "global batch": 2}
    assert stored["settings"]["data"].items() >= data.items()
    assert stored["settings"]["optimizer"]["0"]["group 0"]["lr"] == 0.05
    assert stored["limits"] == {"max_epochs": 1, "max_steps": -1, "max_time": -1}
    assert stored["conditions"].keys() >= {
        *("the number of ranks", "accumulate_grad_batches", "the number of threads", "the device"),
        *("precision", "gradient_clip_val", "torch", "the card", "deterministic"),
    }


def test_the_key_for_a_loader_that_is_not_relits(tmp_path):
    trainer = quiet_trainer(Requeue(), default_root_dir=tmp_path, max_epochs=1)
    trainer.fit(Regressor(plateau=False), torch.utils.data.DataLoader(Noisy(2)))
    saved = torch.load(tmp_path / "checkpoints/resume-00000002.ckpt", weights_only=True)
    assert saved["relit_resume"]["settings"]["data"] == {"batches per epoch": 2}


def test_the_strings_that_seeds_are_derived_from():
    found = set()
    for folder in ("relit", "callbacks", "datamodules", "lit_modules"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
                    ("derive", "_reseed")
                ):
                    found |= {arg.value for arg in node.args if isinstance(arg, ast.Constant)}
    assert found >= {
        *("example", "order", "epoch", "train", "evaluate", "window", "pass", "mixture"),
        *("held-out shards", "held-out rows", "held-out group"),
    }


def test_the_hashes_are_those_of_the_first_release():
    assert seeds.derive(0, "example", 1, 2) == 11502098691696120190
    assert seeds.digest({"b": [1, b"x"], "a": None}) == "7eaa0b78224085f9"
