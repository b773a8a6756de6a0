"""Every shipped recipe, small and with the GPU overlay, through the command line on a card."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from relit import RelitError
from tests.conftest import ROOT, require
from tests.gpu.watching import FirstStep, UnloggedStep, relative_error
from tests.support import card
from tests.support.resuming import metric_rows, run_state
from tests.support.small_recipes import RECIPES, small_recipe, task_of

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
ONE_PER_TASK = {task_of(name): name for name in reversed(RECIPES)}.values()
CASES = [(name, "bf16-mixed") for name in RECIPES]
CASES += [(name, precision) for name in ONE_PER_TASK for precision in ("16-mixed", "32-true")]
# The relative errors allowed in a loss and in a gradient. The overlay makes float32 TF32.
TOLERANCES = {"bf16-mixed": (1e-2, 5e-2), "16-mixed": (2e-3, 2e-2), "32-true": (2e-3, 2e-2)}
WATCHERS = [f"--trainer.callbacks+=tests.gpu.watching.{c}" for c in ("FirstStep", "UnloggedStep")]
_on_cpu = {}  # Each recipe's first step in float32.


def command(name, recipe, run, *options):
    """Run the command in this process, and return its trainer's callbacks by class."""
    from relit.cli import RelitCLI

    arguments = [name, f"--config={recipe}", *options, f"--trainer.default_root_dir={run}"]
    with mock.patch.object(sys, "argv", ["relit"]):
        return {type(callback): callback for callback in RelitCLI(arguments).trainer.callbacks}


def whole_life(name, precision, folder):
    recipe = small_recipe(name, folder)
    options = [f"--config={ROOT}/configs/overlays/gpu.yaml", f"--trainer.precision={precision}"]
    options += ["--trainer.accelerator=cuda", "--trainer.devices=1", "--trainer.deterministic=true"]
    # Starting workers takes long, so at most the run that is resumed has one.
    in_process = [*options, "--data.num_workers=0"]
    seen = command("fit", recipe, folder / "whole", *in_process, *WATCHERS)

    signal = ["--trainer.callbacks+=tests.support.resuming.SignalAt", "--trainer.callbacks.step=2"]
    with pytest.raises(SystemExit, match="75"):
        command("fit", recipe, folder / "resumed", *in_process, WATCHERS[0], *signal)
    workers = f"--data.num_workers={int(precision == 'bf16-mixed')}"
    command("fit", recipe, folder / "resumed", *options, workers, WATCHERS[0])
    states = [run_state(folder / run) for run in ("whole", "resumed")]
    try:
        command("predict", recipe, folder / "whole", *in_process)
        refusal = None
    except RelitError as error:
        refusal = str(error)

    torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("highest")
    if name not in _on_cpu:
        options = ["--trainer.accelerator=cpu", "--trainer.precision=32-true", WATCHERS[0]]
        options += [
            "--data.num_workers=0",
            "--trainer.max_steps=1",
            "--trainer.limit_test_batches=0",
        ]
        _on_cpu[name] = command("fit", recipe, folder / "cpu", *options)[FirstStep]
    gradients, expected = seen[FirstStep].gradients, _on_cpu[name].gradients
    missing = [weight for weight, gradient in gradients.items() if gradient is None]
    return SimpleNamespace(
        states=states,
        losses=(seen[FirstStep].losses, _on_cpu[name].losses),
        refusal=refusal,
        without_gradient=missing,
        gradient_error=None if missing else relative_error(gradients, expected),
        waits=seen[UnloggedStep].waits,
        attention=seen[UnloggedStep].attention,
    )


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def life(request, on_card, tmp_path_factory):
    name, precision = request.param
    needed = ["jsonargparse"]
    needed += ["uharfbuzz"] * ("Screenshot" in RECIPES[name]["data"]["class_path"])
    needed += ["rouge_score"] * (name == "summarization") + ["miditok"] * (name == "music")
    needed += ["peft"] * name.endswith("lora")
    for package in needed:
        require(find_spec(package), f"{package} is not installed")
    if precision == "bf16-mixed" and not card.IS_RECENT:
        pytest.skip("this card has no bfloat16")
    folder = tmp_path_factory.mktemp(name)
    life = on_card(whole_life, name, precision, folder)
    life.name, life.precision, life.run = name, precision, folder / "whole"
    return life


def test_every_trainable_weight_gets_the_cpus_gradient(life):
    assert life.without_gradient == []
    assert life.gradient_error < TOLERANCES[life.precision][1]


def test_the_losses_of_evaluation_and_training_are_the_cpus(life):
    on_card, on_cpu = life.losses
    assert len(on_cpu) >= 2
    assert on_card == pytest.approx(on_cpu, rel=TOLERANCES[life.precision][0])


def test_an_unlogged_step_never_waits_for_the_card(life):
    # The loss scaler has to know whether to skip the step.
    excused = "grad_scaler" if life.precision == "16-mixed" else "no place"
    assert [place for place in life.waits if excused not in place] == []


def test_attention_takes_the_variable_length_kernel_where_it_can(life):
    has_position_bias = "t5" in str(RECIPES[life.name]["model"]["init_args"]["pretrained"])
    padded = has_position_bias or life.precision == "32-true" or not card.IS_RECENT
    assert life.attention and ("padded" in life.attention) == padded


def test_a_resumed_run_ends_on_the_same_bytes(life):
    whole, resumed = life.states
    assert resumed == whole
    assert [row["step"] for row in metric_rows(life.run)] == ["4"]


def test_it_predicts_unless_it_pretrains(life):
    options = RECIPES[life.name]["model"]["init_args"]
    if task_of(life.name) in ("PixelMAEModule", "PixelLMModule") and "task" not in options:
        assert "predicts nothing" in life.refusal
    else:
        assert life.refusal is None
        (predictions,) = life.run.glob("predict/predictions.json*")
        assert predictions.stat().st_size > 10
