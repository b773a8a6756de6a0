"""Pixel models in real processes: exact gradients, exact resume, and every recipe."""

import json

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from transformers import LlamaConfig, LlamaForCausalLM

from relit.datamodules import ScreenshotDataModule
from relit.lit_modules import PixelMAEModule
from relit.models.loading import load_tokenizer
from tests.conftest import ROOT
from tests.support import processes
from tests.support.resuming import run_state
from tests.support.tiny_pixels import (
    LM,
    MAE,
    NO_DROPOUT,
    PHOTO,
    SIZES,
    attached,
    labelled,
    lm,
    mae,
    texts,
    trainer,
)

pytestmark = pytest.mark.slow
WEIGHTS = {
    "mae": {"mae_loss": 2.0, "text_loss": 0.5, "dice_loss": 0.25},
    "lm": {"pixel_loss": 2.0, "text_loss": 0.5},
}


def module_and_data(kind, **loading):
    options = {name.replace("loss", "weight"): value for name, value in WEIGHTS[kind].items()}
    options |= {"lr": 1.0, "weight_decay": 0.0, "optimizer": torch.optim.SGD}
    module = mae(NO_DROPOUT, **options) if kind == "mae" else lm(**options)
    records, held_out = texts(5), [*texts(6, seed=1), {"text": "漢" * 8}]
    return module, ScreenshotDataModule(records, held_out, drawn_tokens=9, **loading)


def one_step(kind, batch_size, accumulate, folder):
    module, data = module_and_data(kind, batch_size=batch_size)
    options = {"max_epochs": 1, "accumulate_grad_batches": accumulate, "limit_val_batches": 0}
    first, second = (
        trainer(folder, **processes.layout()).validate(module, data, verbose=False)[0]
        for _ in range(2)
    )
    assert first["eval_loss"] == second["eval_loss"]
    trainer(folder, **options, **processes.layout()).fit(module, data)
    return {name: p.detach().numpy() for name, p in module.named_parameters()}, first


@pytest.mark.parametrize("kind", ["mae", "lm"])
def test_gradients_and_scores_equal_one_whole_batchs_on_any_layout(tmp_path, kind):
    module, data = module_and_data(kind, batch_size=100)
    attached(module, data)
    with torch.no_grad():
        held_out = module(next(iter(data.val_dataloader())))
    losses = module(next(iter(data.train_dataloader())))
    sum(w * losses[name].total / losses[name].size for name, w in WEIGHTS[kind].items()).backward()
    expected = {name: (p - p.grad).detach().numpy() for name, p in module.named_parameters()}

    # On two ranks, the last micro-batch of the second has no example.
    outcomes = processes.Job(one_step, kind, 1, 3, tmp_path, ranks=2).wait()
    assert all(one.code == 0 for one in outcomes), outcomes[0].output + outcomes[1].output
    assert "val, all 7 examples drawn: characters that no font has" in outcomes[0].output
    for weights, scores in [one_step(kind, 2, 3, tmp_path), *(one.value for one in outcomes)]:
        for name, value in expected.items():
            np.testing.assert_allclose(weights[name], value, atol=2e-5, err_msg=name)
        for name, (total, size) in held_out.items():
            assert scores[f"eval_{name}"] == pytest.approx(total.item() / size, rel=1e-5)


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_photos(folder):
    folder.mkdir()
    for number in range(6):
        ramp = np.linspace(0, 255, 48)[:, None, None] * np.ones((48, 48, 3)) * (number + 4) / 9
        Image.fromarray(ramp.astype(np.uint8)).save(folder / f"{number}.png")
    return str(folder)


def shrunk(name, folder, model, data, callbacks=(), **trainer_options):
    """The arguments that run a shipped recipe with these changes."""
    config = yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text())
    config["model"]["init_args"] |= model
    config["data"]["init_args"] |= {"batch_size": 4, "num_workers": 0} | data
    config["trainer"]["callbacks"][0]["init_args"]["warmup_steps"] = 1
    config["trainer"]["callbacks"] += callbacks
    config["trainer"] |= {"default_root_dir": str(folder), "precision": "32-true"} | trainer_options
    folder.with_suffix(".yaml").write_text(yaml.safe_dump(config))
    return "--config", folder.with_suffix(".yaml"), "--trainer.enable_progress_bar=false"


def results_of(name, folder, *arguments, **options):
    processes.relit("fit", *shrunk(name, folder, *arguments, **options))
    return json.loads((folder / "all_results.json").read_text())


@pytest.mark.parametrize("recipe", ["pixel-mae", "pixel-photos"])
def test_an_interrupted_run_with_masks_and_workers_ends_on_the_same_bytes(tmp_path, recipe):
    if recipe == "pixel-mae":
        model = {"pretrained": MAE, "tokenizer": "bytes", "lr": 1e-2}
        train = write_records(tmp_path / "train.jsonl", texts(6))
    else:
        model, train = {"pretrained": PHOTO, "lr": 1e-2}, write_photos(tmp_path / "photos")
    freeze = {"class_path": "FreezeEmbeddings", "init_args": {"freeze_epochs": 1.5}}
    signal = {"class_path": "tests.support.resuming.SignalAt", "init_args": {"step": 4}}

    def fit(name, workers, callbacks, code=0):
        data = {"train": train, "val_fraction": 0.2, "batch_size": 2, "num_workers": workers}
        arguments = shrunk(recipe, tmp_path / name, model, data, callbacks, max_epochs=3)
        return processes.relit("fit", *arguments, code=code)

    fit("whole", 0, [freeze])
    fit("broken", 2, [freeze, signal], code=75)
    assert "resuming at step 4" in fit("broken", 1, [freeze, signal])
    state = run_state(tmp_path / "whole")
    assert "images/eval_reconstruction.png" in state and run_state(tmp_path / "broken") == state
    losses = [float(row["loss_aggr"]) for row in state["metrics.csv"] if row["loss_aggr"]]
    assert losses[-1] < losses[0]


def test_the_demo_draws_pictures_and_its_export_fine_tunes(tmp_path):
    # Far fewer steps than the recipe's, but its own model and data.
    results = results_of("pixel-demo", tmp_path / "demo", {}, {}, max_steps=12, limit_val_batches=2)
    assert results["eval_text_loss"] < 4.5  # Guessing among 260 bytes gives 5.56.
    assert (tmp_path / "demo" / "images" / "eval_reconstruction.png").exists()

    model = {"pretrained": str(tmp_path / "demo" / "model"), "lr": 2e-3}
    data = {"train": write_records(tmp_path / "train.jsonl", labelled(40)), "val_fraction": 0.2}
    assert results_of("pixel-classifier", tmp_path / "classes", model, data)["eval_accuracy"] == 100
    arguments = shrunk("pixel-classifier", tmp_path / "classes", model, data)
    processes.relit("predict", *arguments, f"--data.predict={data['train']}")
    lines = (tmp_path / "classes" / "predict" / "predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == ["thin", "wide"] * 20


def test_the_generating_recipe_learns_to_stop(tmp_path):
    module = PixelMAEModule(MAE | NO_DROPOUT, tokenizer="bytes")
    module._write_export(tmp_path)
    data = {"train": write_records(tmp_path / "train.jsonl", labelled(40, "ab"))}
    model = {"pretrained": str(tmp_path), "lr": 3e-2}
    results = results_of("pixel-generate", tmp_path / "run", model, data)
    assert results["eval_unrecognised"] == results["eval_hit_limit_percent"] == 0


@pytest.mark.parametrize("recipe", ["pixel-lm", "pixel-lm-continued"])
def test_the_decoder_recipes_learn(tmp_path, recipe):
    model = {"pretrained": LM, "tokenizer": "bytes", "lr": 2e-2}
    if recipe == "pixel-lm-continued":
        LlamaForCausalLM(LlamaConfig(vocab_size=260, **SIZES)).save_pretrained(tmp_path / "llama")
        load_tokenizer("bytes").save_pretrained(tmp_path / "llama")
        model = {"pretrained": str(tmp_path / "llama"), "lr": 2e-2}
    train = write_records(tmp_path / "train.jsonl", texts(20))
    data = {"train": train, "val_fraction": 0.2, "drawn_tokens": 9}
    results = results_of(recipe, tmp_path / "run", model, data, max_steps=10)
    assert results["eval_perplexity"] < 130 and results["eval_pixel_loss"] < 1
    assert (tmp_path / "run" / "images" / "eval_image_pred.png").exists()
    output = processes.relit("validate", *shrunk(recipe, tmp_path / "run", model, data))
    assert f"eval_text_loss {results['eval_text_loss']:.5g}" in output
