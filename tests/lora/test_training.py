"""Training with `lora`, against peft's own model on one example at a time."""

import json

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM

import relit
from relit import RelitError
from relit.datamodules import CausalLMDataModule, QADataModule, ScreenshotDataModule
from relit.lit_modules import CausalLMModule, PixelLMModule, PixelMAEModule, QAModule
from tests.support import processes, tiny_causal, tiny_pixels, tiny_qa
from tests.support.resuming import run_state
from tests.support.tiny_lora import LORA, TEXTS, save_base
from tests.support.toy_module import BeforeStep, quiet_trainer


def gradients(module):
    return {name: w.grad.clone() for name, w in module.named_parameters() if w.grad is not None}


@pytest.mark.parametrize("recomputing", [False, True])
@pytest.mark.parametrize("config", [tiny_causal.LLAMA, tiny_causal.GPT2 | tiny_causal.NO_DROPOUT])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_gradient_is_that_of_pefts_model(tmp_path, config, recomputing):
    base, lora = save_base(tmp_path, config), LORA | {"init_lora_weights": False}
    module = CausalLMModule(base, lr=0, lora=lora, activation_checkpointing=recomputing)
    recorder, calls = BeforeStep(lambda _, module: gradients(module.model)), []
    first = next(layer for name, layer in module.named_modules() if name.endswith("lora_A.default"))
    first.register_forward_pre_hook(lambda layer, _: calls.append(layer.training))
    trainer = quiet_trainer(recorder, max_epochs=1, accumulate_grad_batches=3)
    trainer.fit(module, CausalLMDataModule(TEXTS, batch_size=4))
    assert [runner.strategy for runner in module._runners.values()] == ["packed"]
    assert sum(calls) == (6 if recomputing else 3)

    plain = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**lora))
    set_peft_model_state_dict(plain.base_model.model, get_peft_model_state_dict(module.model))
    rows = [torch.tensor([[*tiny_causal.ids_of(text), tiny_causal.EOS]]) for text in TEXTS]
    targets = sum(row.shape[1] - 1 for row in rows)
    for row in rows:
        (plain(row, labels=row).loss * (row.shape[1] - 1) / targets).backward()
    expected = gradients(plain.base_model.model)
    assert all("lora_" in name and value.abs().max() > 1e-4 for name, value in expected.items())
    torch.testing.assert_close(recorder.seen, [expected], rtol=0, atol=1e-5)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_under_bf16_the_base_is_bf16_and_what_trains_is_float32(tmp_path, precision, caplog):
    def dtypes(trainer, module):
        return {(weight.requires_grad, weight.dtype) for weight in module.parameters()}

    module = QAModule(
        tiny_qa.save_model(tmp_path / "bert"), lr=0.01, lora=LORA, added_tokens=["zz"]
    )
    head, recorder = module.model.qa_outputs.weight.clone(), BeforeStep(dtypes)
    trainer = quiet_trainer(recorder, max_steps=1, precision=precision)
    trainer.fit(module, QADataModule(tiny_qa.questions(4), **tiny_qa.WINDOWS))
    assert recorder.seen == [{(False, torch.bfloat16), (True, torch.float32)}]
    assert not torch.equal(module.model.qa_outputs.weight, head)
    assert module.model.get_input_embeddings().weight.requires_grad
    assert module.answer("after red?", "red salt") and "cannot run" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "config"), [(PixelMAEModule, tiny_pixels.MAE), (PixelLMModule, tiny_pixels.LM)]
)
def test_pixel_models_recompute_their_layers_and_get_the_same_gradient(kind, config):
    seen, saved = [], []
    for recomputing in (False, True):
        torch.manual_seed(0)
        module = kind(config, tokenizer="bytes", activation_checkpointing=recomputing)
        recorder, sizes = BeforeStep(lambda _, module: gradients(module)), []
        options = {"drawn_tokens": 8, "sequence_length": 64} if kind is PixelLMModule else {}
        data = ScreenshotDataModule(TEXTS, max_length=32, **options)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, sizes=sizes: sizes.append(tensor.numel()) or tensor,
            lambda tensor: tensor,
        ):
            quiet_trainer(recorder, max_steps=1).fit(module, data)
        seen.append(recorder.seen)
        saved.append(sum(sizes))
    torch.testing.assert_close(*seen)
    assert saved[1] < saved[0]


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"rank": 4}, "lora has no setting 'rank'"),
        ({"target_modules": ["querry"]}, "lora does not fit GPT2LMHeadModel"),
        ({"modules_to_save": ["head"]}, "modules_to_save names 'head'"),
        ({"init_lora_weights": "pissa"}, "changes the base"),
        ({"target_modules": ["wte"]}, "shares its weight"),
        ({"trainable_token_indices": [2]}, "trainable_token_indices cannot be merged"),
        ({"alora_invocation_tokens": [2]}, "cannot be merged: aLoRA"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_settings_that_cannot_be_right_are_refused(tmp_path, lora, message):
    with pytest.raises(RelitError, match=message):
        CausalLMModule(save_base(tmp_path, tiny_causal.GPT2), lora=lora)


def test_a_changed_alpha_of_a_users_peft_model_is_refused(tmp_path):
    base = save_base(tmp_path / "base")

    def fit(alpha, steps):
        config = LoraConfig(**LORA | {"lora_alpha": alpha})
        network = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
        module = CausalLMModule(network, tokenizer=base)
        relit.fit(
            tiny_causal.trainer(tmp_path / "run", max_steps=steps),
            module,
            CausalLMDataModule(TEXTS),
        )

    fit(16, 1)
    fit(16, 2)
    assert (tmp_path / "run/model/adapter_model.safetensors").exists()
    with pytest.raises(RelitError, match="lora_alpha was 16 and is now 32"):
        fit(32, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "precision"), [(1, "bf16-mixed"), (2, "32-true")])
def test_the_command_resumes_exactly_and_only_on_the_same_base(tmp_path, ranks, precision):
    base = save_base(tmp_path / "base", seed=7)
    train = tiny_qa.write_jsonl(tmp_path / "train.jsonl", [{"text": text} for text in TEXTS])
    model = {"pretrained": base, "lr": 0.01, "lora": LORA | {"lora_dropout": 0.2}}
    config = {
        "seed_everything": 0,
        "model": {"class_path": "CausalLMModule", "init_args": model},
        "data": {"class_path": "CausalLMDataModule", "init_args": {"train": train, "val": train}},
        "trainer": {"max_epochs": 2, "accelerator": "cpu", "precision": precision},
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))

    def command(name, run, *more, **options):
        folder = f"--trainer.default_root_dir={tmp_path / run}"
        given = (f"--config={tmp_path}/config.yaml", "--data.batch_size=2", folder, *more)
        return processes.relit(name, *given, **{"ranks": ranks} | options)

    command("fit", "unbroken")
    stop = {"class_path": "tests.support.resuming.SignalAt", "init_args": {"step": 2}}
    command("fit", "broken", f"--trainer.callbacks+={json.dumps(stop)}", code=75)
    if ranks == 1:
        save_base(tmp_path / "base", seed=8)
        assert "trained on another base" in command("fit", "broken", code=1)
        (tmp_path / "base").rename(tmp_path / "gone")
        assert "cannot load the model" in command("fit", "broken", code=1)
        save_base(tmp_path / "base", seed=7)
    command("fit", "broken", "--model.activation_checkpointing=true")
    state = run_state(tmp_path / "broken")
    assert state == run_state(tmp_path / "unbroken") and "adapter/adapter_config.json" in state
    processes.relit("export", tmp_path / "broken", tmp_path / "again")
    weights = [
        (tmp_path / one / "model.safetensors").read_bytes() for one in ("again", "broken/model")
    ]
    assert weights[0] == weights[1]
