"""Each task's recipe with the overlay, from the command line, beside the same in one process."""

import json
import runpy
import sys
from unittest import mock

import pytest
import torch
import yaml
from lightning import Callback
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

from relit.cli import RelitCLI
from relit.models.sharding.deferred import Deferred
from tests.conftest import ROOT
from tests.support import processes
from tests.support.small_recipes import RECIPES, small_recipe, task_of

pytestmark = pytest.mark.slow
_ONE_PER_TASK = {task_of(name): name for name in reversed(RECIPES)}
_GENERATING = [n for n in RECIPES if RECIPES[n]["model"]["init_args"].get("task") == "generate"]
NAMES = [*dict.fromkeys([*_ONE_PER_TASK.values(), *_GENERATING, "chat-with-lora"])]
_SCORED_AGAIN = _ONE_PER_TASK["Seq2SeqModule"]
SHARDED = f"--config={ROOT}/configs/overlays/sharded.yaml"


class Comparable(Callback):
    """Turns dropout off, as it depends on the layout, and checks what the comparison assumes."""

    def on_train_batch_start(self, trainer, pl_module, *_):
        pl_module.eval()

    def on_train_start(self, trainer, pl_module):
        if trainer.world_size == 1:
            self.start = parameters_to_vector(pl_module.parameters()).detach()

    def on_train_end(self, trainer, pl_module):
        if trainer.world_size == 1:  # Otherwise agreeing to 1e-5 would show nothing.
            assert (parameters_to_vector(pl_module.parameters()) - self.start).abs().max() > 1e-3

    def setup(self, trainer, pl_module, stage):
        if trainer.world_size > 1 and trainer.global_step == 0:
            matrices = [weight for weight in pl_module.parameters() if weight.dim() > 1]
            assert sum(isinstance(weight, Deferred) for weight in matrices) > len(matrices) / 2


def options(recipe, ranks):
    given = {
        "model.optimizer": "{class_path: torch.optim.SGD, init_args: {momentum: 0.5}}",
        "model.lr": 0.05,
        "data.batch_size": 4 // ranks,
        "data.num_workers": 0,
        "trainer.accelerator": "cpu",
        "trainer.precision": "32-true",
        "trainer.num_sanity_val_steps": 0,
        "trainer.callbacks+": f"{__name__}.Comparable",
        "trainer.default_root_dir": recipe.parent / str(ranks),
    }
    return [f"--config={recipe}", *(f"--{name}={value}" for name, value in given.items())]


def command(*arguments):
    with mock.patch.object(sys, "argv", ["relit"]):
        RelitCLI(list(arguments))


def fit_all(recipes, ranks):
    layout = [f"--trainer.devices={ranks}", *[SHARDED] * (ranks > 1)]
    for recipe in recipes.values():
        command("fit", *options(recipe, ranks), *layout)
    recipe = recipes[_SCORED_AGAIN]
    data = yaml.safe_load(recipe.read_text())["data"]["init_args"]["test"]
    sets = f"--data.test={json.dumps({'a': data, 'b': data})}"
    command("test", *options(recipe, ranks), *layout, sets)
    command("predict", *options(recipe, ranks), *layout, "--trainer.limit_predict_batches=2")


def assert_same_run(sharded, alone):
    weights = [load_file(run / "model/model.safetensors") for run in (sharded, alone)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
    found, expected = (json.loads((r / "all_results.json").read_text()) for r in (sharded, alone))
    losses = [name for name in expected if name.endswith("_loss")]
    assert {"train_loss", "eval_loss", "test_loss"} <= {*losses} and found.keys() == expected.keys()
    assert [found[n] for n in losses] == pytest.approx([expected[n] for n in losses], rel=1e-4)
    for outputs in ("images", "eval", "test"):
        names = [sorted(path.name for path in run.glob(f"{outputs}/*")) for run in (sharded, alone)]
        assert names[0] == names[1]


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    made = {name: small_recipe(name, tmp_path_factory.mktemp(name)) for name in NAMES}
    for ranks in (1, 2):
        processes.run(fit_all, made, ranks, ranks=ranks)
    return made


@pytest.mark.parametrize("name", NAMES)
def test_a_sharded_run_exports_and_scores_as_one_process_does(name, recipes):
    assert_same_run(recipes[name].parent / "2", recipes[name].parent / "1")


def test_the_export_is_tested_on_named_sets_and_predicts_as_in_one_process(recipes):
    runs = [recipes[_SCORED_AGAIN].parent / ranks for ranks in "21"]
    found, expected = (json.loads(next(r.glob("*/test_results.json")).read_text()) for r in runs)
    for name in ("test_a_loss", "test_b_loss"):
        assert found[name] == pytest.approx(expected[name], rel=1e-4)
    found, expected = ((run / "predict/predictions.jsonl").read_text() for run in runs)
    assert found == expected and found.count("\n") == 8


def launcher(arguments):
    """As `python -m relit`, so that Lightning can start this node's other rank itself."""
    sys.argv = ["relit", *arguments]
    runpy.run_module("relit", run_name="__main__", alter_sys=True)


def test_two_launchers_with_two_ranks_each_keep_the_best_weights(tmp_path):
    recipe = small_recipe(_ONE_PER_TASK["CausalLMModule"], tmp_path)
    best = [f"--config={ROOT}/configs/overlays/best.yaml", "--trainer.val_check_interval=2"]
    best += ["--trainer.accumulate_grad_batches=2"]
    best += ["--trainer.callbacks.monitor=step"]  # The best weights are then the first step's.
    layout = [SHARDED, "--trainer.strategy.within_nodes=true"]
    layout += ["--trainer.devices=2", "--trainer.num_nodes=2"]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(processes.free_port())}
    group |= {"GLOO_SOCKET_IFNAME": "lo"}
    arguments = ["fit", *options(recipe, 4), *layout, *best]
    nodes = [
        processes.Job(launcher, arguments, env=group | {"NODE_RANK": node}, cwd=ROOT)
        for node in "01"
    ]
    outcomes = [outcome for node in nodes for outcome in node.wait()]
    assert all(one.code == 0 for one in outcomes), "\n".join(one.output for one in outcomes)
    processes.run(command, "fit", *options(recipe, 1), "--trainer.devices=1", *best)
    assert_same_run(tmp_path / "4", tmp_path / "1")
    # Each node holds all the weights, so there are two parts and not four.
    assert len([*tmp_path.glob("4/checkpoints/best-step=1.*.parts/*")]) == 2
    assert json.loads((tmp_path / "4/all_results.json").read_text())["train_steps"] > 1
