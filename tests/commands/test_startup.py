"""What the command does before the first step, seen in fresh interpreters."""

import json
import os
import subprocess
import sys

import pytest

from relit import datamodules, lit_modules
from relit.commands import startup
from tests.support import tiny_qa

FIT = """
import gc, json, sys
import lightning
from relit.__main__ import main

class Report(lightning.Callback):
    def on_train_batch_start(self, *arguments):
        print(json.dumps({"modules": list(sys.modules), "collects": gc.isenabled()}))
        sys.exit()

main()
"""
OWN_CLI = """
import pickle, sys
import relit.datamodules, relit.lit_modules
from lightning import LightningDataModule
from jsonargparse import ArgumentParser
from transformers import AutoConfig

assert "relit.datamodules.chat" not in sys.modules
parser = ArgumentParser()
parser.add_argument("--data", type=LightningDataModule)
assert parser.parse_args(["--data=ChatDataModule"]).data.class_path.startswith("relit.datamodules")
assert pickle.loads(b"crelit.lit_modules\\nQAModule\\n.") is relit.lit_modules.qa.QAModule
assert relit.lit_modules.seq2seq.Seq2SeqModule and AutoConfig.for_model("relit_pixel_mae")
"""


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("package", [lit_modules, datamodules])
def test_lazy_exports_behave_like_plain_ones(package):
    names = {}
    exec(f"from {package.__name__} import *", names)
    assert {name for name in names if name != "__builtins__"} == set(package.__all__)
    assert set(package.__all__) <= set(dir(package))
    assert not hasattr(package, "Missing")


@pytest.mark.slow
def test_another_parser_and_pickle_find_classes_that_are_not_yet_imported():
    python("-c", OWN_CLI)


@pytest.mark.slow
def test_a_task_imports_only_what_it_uses(tmp_path):
    options = (*tiny_qa.write_config(tmp_path), "--trainer.callbacks+=__main__.Report")
    report = json.loads(python("-c", FIT, "fit", *options).splitlines()[-1])
    unused = {"wandb", "tensorboard", "sacrebleu", "rouge_score", "nltk", "peft", "miditok"}
    unused |= {"uharfbuzz", "bidi", "fontpkg", "fontTools.unicodedata", "relit.rendering"}
    for package, tasks in {
        "lit_modules": "causal_lm seq2seq text_classifier pixel_mae pixel_lm pixel_classifier",
        "datamodules": "causal_lm chat seq2seq text_classifier image screenshot",
    }.items():
        unused |= {f"relit.{package}.{task}" for task in tasks.split()}
    assert "relit.lit_modules.qa" in report["modules"]
    assert unused & set(report["modules"]) == set()
    assert report["collects"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads GNU OpenMP's report")
def test_torchs_threads_do_not_spin_beside_a_busy_process():
    settings = {k: v for k, v in os.environ.items() if "OMP_" not in k}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            done = subprocess.run(
                [sys.executable, "-m", "relit", "check", "--help"],
                env=settings | {"OMP_DISPLAY_ENV": "verbose"},
                capture_output=True,
                text=True,
            )
        finally:
            busy.kill()
    assert "GOMP_SPINCOUNT = '0'" in done.stderr


@pytest.mark.parametrize(
    ("percents", "given", "policy"),
    [
        ([0, 100, 0], {}, "PASSIVE"),
        ([5, 5, 100], {}, None),  # The busy core is another job's.
        ([100, 100, 0], {"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE"),
    ],
)
def test_only_load_on_its_own_cores_changes_how_threads_wait(percents, given, policy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", settings := dict(given))
        patch.setattr(os, "sched_getaffinity", lambda process: {0, 1}, raising=False)
        patch.setattr(startup.psutil, "cpu_percent", lambda *args, **kwargs: percents)
        startup.share_busy_cores()
    assert settings.get("OMP_WAIT_POLICY") == policy
