"""The tutorial's commands run in order, on a tiny model, and print the lines that it shows."""

import re
import shlex
import subprocess

import pytest
import yaml

from tests.conftest import ROOT
from tests.end_to_end.test_manual_pages import blocks
from tests.support import processes, tiny_qa

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
RECIPE = "configs/classifier-demo.yaml"
READER = """
import os, pathlib, signal, lightning

class PressesCtrlCOnce(lightning.Callback):
    def on_validation_end(self, trainer, _):
        if trainer.global_step == 18 and not os.path.exists("pressed"):
            pathlib.Path("pressed").touch()
            os.kill(os.getpid(), signal.SIGINT)
"""


def wording(line):
    """A line without what depends on the model: its figures, their alignment and the star."""
    return re.sub(r"\d[\d,.]*", "0", line).strip("* ").split()


def use_a_tiny_model(folder):
    config = yaml.safe_load((folder / RECIPE).read_text())
    config["model"]["init_args"]["pretrained"] = tiny_qa.save_model(folder / "bert")
    config["trainer"]["callbacks"].append({"class_path": "reader.PressesCtrlCOnce"})
    (folder / RECIPE).write_text(yaml.safe_dump(config))
    (folder / "reader.py").write_text(READER)


def test_the_excerpts_are_those_of_the_shipped_files():
    assert blocks(PAGE, "yaml")[0] in (ROOT / RECIPE).read_text()
    assert blocks(PAGE, "csv")[0] in (ROOT / "configs/samples/tickets.csv").read_text()


@pytest.mark.slow
def test_the_commands_print_what_the_page_shows(tmp_path, monkeypatch):
    steps = re.split(r"^\$ ", "".join(blocks(PAGE, "console")), flags=re.MULTILINE)[1:]
    assert len(steps) > 10
    for command, *shown in map(str.splitlines, steps):
        program, *arguments = shlex.split(command)
        if program == "relit":
            said = "".join(shown)
            code = 130 if "interrupted" in said else 1 if "error:" in said else 0
            output = processes.relit(*arguments, code=code, cwd=tmp_path)
        else:
            output = subprocess.check_output(command, shell=True, cwd=tmp_path, text=True)
        printed = [wording(line) for line in output.splitlines()]
        for line in filter(None, shown):
            assert wording(line) in printed, output
        if arguments[0] == "recipes":
            use_a_tiny_model(tmp_path)

    monkeypatch.chdir(tmp_path)
    *load, classify = blocks(PAGE, "python")[0].splitlines()
    exec("\n".join(load), names := {})
    lines = (tmp_path / "runs/first/predict/predictions.jsonl").read_text().splitlines()
    assert eval(classify, names) == [yaml.safe_load(line)["prediction"] for line in lines]
