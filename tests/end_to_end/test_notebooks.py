"""The notebooks, and what people do in one, in real kernels."""

import ast
import json
import time

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

from tests.conftest import ROOT
from tests.support.resuming import metric_rows, run_state

pytestmark = pytest.mark.slow


def execute(name, folder, check, again=""):
    """Run a notebook, then once more its cell with `again` in it; also give `check`'s value."""
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    notebook.cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in notebook.cells)
    more = [cell.source for cell in notebook.cells if again and again in cell.source]
    notebook.cells += map(nbformat.v4.new_code_cell, [*more, check])
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    # While its bar is up, rich turns what is printed into displays.
    printed = "\n".join(one.get("text") or one.data["text/plain"] for one in outputs)
    shown = [output.data for output in outputs if output.output_type == "execute_result"]
    # Progress bars ask for ipywidgets where it is not installed, and that can be acted on.
    advice = [line for line in printed.splitlines() if "arning:" in line or "Tip:" in line]
    assert [line for line in advice if "ipywidgets" not in line] == []
    return ast.literal_eval(shown.pop()["text/plain"]), shown, printed


def test_question_answering(tmp_path):
    check = 'results["eval_exact_match"], model.answer("Where to?", context)'
    (score, city), shown, printed = execute("question-answering", tmp_path, check, "relit.fit(")
    assert score >= 90 and city == "Lisbon" and printed.count("is finished") == 1
    assert "[CLS]" in shown[1]["text/html"] and "LOAD REPORT" not in printed
    expected = {"Who moved?": "Maria", "Where to?": "Lisbon", "When?": "1987"}
    assert ast.literal_eval(shown[2]["text/plain"]) == expected


def test_pixel_pretraining(tmp_path):
    # The best that can be done with no context: each place's mean patch.
    check = """
import numpy as np
inputs = [batch["inputs"] for batch in data.val_dataloader()]
patches = np.concatenate([batch.patches[batch.mask] for batch in inputs]) / 255
patches -= patches.mean(1, keepdims=True)
patches /= patches.std(1, keepdims=True) + 1e-3
places = np.concatenate([np.arange(n) for batch in inputs for n in batch.lengths])
places = places[np.concatenate([batch.mask for batch in inputs])]
errors = [(patches[places == at] - patches[places == at].mean(0)) ** 2 for at in set(places)]
results["eval_mae_loss"], float(np.concatenate(errors).mean())
"""
    (loss, blind), shown, _ = execute("pixel-pretraining", tmp_path, check)
    assert loss < 0.5 * blind
    assert len({output["image/png"] for output in shown}) == len(shown) == 4


def test_own_module(tmp_path):
    check = "(model(rows).argmax(1) == rows.amax(1)).float().mean().item()"
    accuracy, _, printed = execute("own-module", tmp_path, check, "trainer.fit(")
    assert accuracy > 0.95 and "embedding" in printed
    rows = [row for row in metric_rows(tmp_path / "runs/own-notebook") if row["lr"]]
    assert [int(row["step"]) for row in rows] == list(range(4, 150, 5))
    assert float(rows[0]["lr"]) == pytest.approx(4e-3)
    assert float(rows[-1]["lr"]) == pytest.approx(1e-3, rel=0.01)


SETUP = f"""
import os, signal, sys, time
sys.path.insert(0, {str(ROOT)!r})
from lightning import Callback, Trainer, seed_everything
import relit
from relit.datamodules import BaseDataModule
from tests.support.own_module import Noisy, Regressor

class Wait(Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        while trainer.global_step == 5 and not os.path.exists("interrupted"):
            open("waiting", "w").close()
            time.sleep(0.05)

def make(root, *callbacks):
    seed_everything(0)
    options = dict(max_epochs=3, log_every_n_steps=1, enable_checkpointing=False)
    data = BaseDataModule(Noisy(7), Noisy(3), batch_size=2, num_workers=1)
    return Trainer(default_root_dir=root, callbacks=list(callbacks), **options), Regressor(), data

def handlers():
    return [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]

before = handlers()
"""


def test_the_stop_button_saves_and_the_same_cell_goes_on(tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path))

    def error_of(code, interrupt=False):
        client.execute(code)
        if interrupt:
            while not ((tmp_path / "waiting").exists() or client.shell_channel.msg_ready()):
                time.sleep(0.05)
            manager.interrupt_kernel()  # As Jupyter does: to the loader's workers too.
            (tmp_path / "interrupted").touch()
        reply = client.get_shell_msg(timeout=600)["content"]
        while "execution_count" not in reply:  # An answer left over from the kernel's start.
            reply = client.get_shell_msg(timeout=600)["content"]
        return reply.get("ename") and f"{reply['ename']} {reply['evalue']}".strip()

    cell = """
try:
    relit.fit(*run)
finally:
    assert handlers() == before
"""
    try:
        assert error_of(SETUP + "relit.fit(*make('unbroken')); run = make('run', Wait())") is None
        assert error_of(cell, interrupt=True) == "KeyboardInterrupt"
        assert json.loads((tmp_path / "run/progress.json").read_text())["saved_step"] == 6
        assert [error_of(cell), error_of(cell)] == [None, None]  # To the end, and once finished.
        assert json.loads((tmp_path / "run/progress.json").read_text())["restarts"] == 1
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert run_state(tmp_path / "run") == run_state(tmp_path / "unbroken")
