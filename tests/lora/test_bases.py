"""Where a base comes from, and how checkpoints and adapters find it again."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from relit.cli import RelitCLI
from relit.datamodules import CausalLMDataModule
from relit.lit_modules import CausalLMModule
from tests.lora.test_storing import assert_alike, fit
from tests.support import tiny_causal, tiny_qa
from tests.support.tiny_lora import LORA, TEXTS, save_base

FIRST, SECOND, THIRD = (digit * 40 for digit in "123")


def publish(name, commit, branch="main"):
    """Point a branch at a commit in the made-up hub cache, and return the commit's folder."""
    repository = Path(f"hub/models--own--{name}")
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / branch).write_text(commit)
    return repository / "snapshots" / commit


@pytest.fixture(autouse=True)
def offline_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["relit"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.mark.parametrize("suffix", ["", "@v1"])
def test_the_base_keeps_its_commit_when_the_hub_moves_on(tmp_path, suffix):
    save_base(publish("net", FIRST, suffix[1:] or "main"))
    module = CausalLMModule(f"own/net{suffix}", lr=0.05, lora=LORA)
    checkpoint = fit(module, tmp_path / "run")
    save_base(publish("net", SECOND), seed=8)
    publish("net", SECOND, "v1")
    shutil.copytree("run/adapter", publish("adapter", THIRD))
    from_hub = CausalLMModule("own/adapter", lr=0.05, lora=LORA)
    assert_alike(
        module.model,
        CausalLMModule.load_from_checkpoint(checkpoint).model,
        CausalLMModule("run/adapter").model,
        AutoPeftModelForCausalLM.from_pretrained("run/adapter"),
        from_hub.model,
    )
    checkpoint = fit(from_hub, tmp_path / "more")
    reloaded = CausalLMModule.load_from_checkpoint(checkpoint)
    assert_alike(from_hub.model, reloaded.model, CausalLMModule("more/adapter").model)


def test_pefts_own_adapter_gets_the_revision_that_it_names():
    save_base(publish("net", FIRST, "v1"))
    save_base(publish("net", SECOND), seed=8)
    base = AutoModelForCausalLM.from_pretrained("own/net", revision="v1")
    made = get_peft_model(base, LoraConfig(**LORA, init_lora_weights=False), revision="v1")
    made.save_pretrained("adapter", save_embedding_layers=False)
    assert_alike(made, CausalLMModule("adapter").model)


def test_a_checkpoint_as_the_base_is_found_from_another_folder(tmp_path, monkeypatch):
    base = fit(CausalLMModule(save_base("base"), lr=0.05), Path("first"))
    module = CausalLMModule(base, lr=0.05, lora=LORA)
    fit(module, tmp_path / "run")
    monkeypatch.chdir("run")
    assert_alike(module.model, CausalLMModule("adapter").model)


@pytest.mark.parametrize("rows", [12, 20])
def test_embeddings_train_for_a_vocabulary_that_the_data_builds(tmp_path, rows):
    tiny_causal.module(tiny_causal.LLAMA | {"vocab_size": rows}).model.save_pretrained("base")
    Path("a.py").write_text("import os\nx = f(1)\ny.z += 2")
    module = CausalLMModule("base", lr=0.05, lora=LORA)
    data = CausalLMDataModule("a.py", format="python", vocabulary_size=10)
    checkpoint = fit(module, tmp_path / "run", data, precision="bf16-mixed")
    assert len(module.tokenizer) == 12
    trained = {"model.model.embed_tokens.weight", "model.lm_head.weight"}
    assert trained < module.state_dict().keys()
    merged = AutoModelForCausalLM.from_pretrained("run/model")
    assert_alike(merged, CausalLMModule.load_from_checkpoint(checkpoint).model)


def test_a_random_base_is_warned_of(caplog):
    tiny_causal.module(tiny_causal.LLAMA, lora=LORA)
    assert "stays random" in caplog.text


@pytest.mark.slow
def test_validate_repeats_the_scores_of_a_bf16_run(tmp_path):
    train = tiny_qa.write_jsonl(tmp_path / "train.jsonl", [{"text": text} for text in TEXTS])
    model = {"pretrained": save_base("base"), "lr": 0.01, "lora": LORA}
    trainer = {"max_epochs": 1, "accelerator": "cpu", "precision": "bf16-mixed", "logger": False}
    config = {
        "model": {"class_path": "CausalLMModule", "init_args": model},
        "data": {"class_path": "CausalLMDataModule", "init_args": {"train": train, "val": train}},
        "trainer": trainer | {"default_root_dir": "run"},
    }
    Path("a.yaml").write_text(yaml.safe_dump(config))
    losses = []
    for command in ("fit", "validate"):
        RelitCLI([command, "--config=a.yaml"])
        losses.append(json.loads(Path("run/eval_results.json").read_text())["eval_loss"])
        Path("run/eval_results.json").unlink()
    assert losses[0] == losses[1]
    shutil.rmtree("base")
    RelitCLI(["validate", "--config=a.yaml", "--ckpt_path=run/model"])
    merged = json.loads(Path("run/eval_results.json").read_text())["eval_loss"]
    assert merged == pytest.approx(losses[0], rel=0.01)
