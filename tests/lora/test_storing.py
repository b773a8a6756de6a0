"""What a run with adapters leaves behind, as plain transformers and peft read it."""

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from peft import LoraConfig, PeftModel, get_peft_model, inject_adapter_in_model
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    GenerationConfig,
)

import relit
from examples.ner import TaggedWords, Tagger
from relit import RelitError
from relit.datamodules import (
    CausalLMDataModule,
    ChatDataModule,
    Seq2SeqDataModule,
    TextClassifierDataModule,
)
from relit.lit_modules import BaseModule, CausalLMModule, Seq2SeqModule, TextClassifierModule
from relit.lit_modules.core.checkpoint_export import export_checkpoint
from tests.support import tiny_causal, tiny_chat, tiny_classifier, tiny_seq2seq
from tests.support.tiny_lora import LORA, TEXTS, save_base

IDS = torch.tensor([[2, 5, 9, 4, 11, 3]])


def logits(network):
    extra = {"decoder_input_ids": IDS} if network.config.is_encoder_decoder else {}
    with torch.no_grad():
        return network.eval()(input_ids=IDS, **extra).logits


def assert_alike(*networks):
    for other in networks[1:]:
        torch.testing.assert_close(logits(other), logits(networks[0]), rtol=1e-4, atol=1e-4)


def fit(module, run, data=None, **options):
    trainer = tiny_causal.trainer(run, max_steps=3, **options)
    relit.fit(trainer, module, data or CausalLMDataModule(TEXTS, batch_size=4))
    return max(run.glob("checkpoints/resume-*"))


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (tiny_causal.LLAMA, {"lora": LORA}),
        (tiny_causal.LLAMA, {"lora": LORA | {"use_dora": True, "modules_to_save": ["norm"]}}),
        (tiny_causal.GPT2, {"lora": {"bias": "all"}}),
        (tiny_causal.GPT2, {"lora": LORA, "added_tokens": ["fog", "mist"]}),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_the_merged_model_the_adapter_and_the_checkpoint_agree(tmp_path, config, options):
    base, run = save_base(tmp_path / "base", config), tmp_path / "run"
    module = CausalLMModule(base, lr=0.05, **options)
    checkpoint = fit(module, run)
    trained = {n for n, w in module.named_parameters(remove_duplicate=False) if w.requires_grad}
    assert torch.load(checkpoint)["state_dict"].keys() == trained
    merged, found = AutoModelForCausalLM.from_pretrained(run / "model", output_loading_info=True)
    assert not any(found.values())
    bare = AutoModelForCausalLM.from_pretrained(base)
    bare.resize_token_embeddings(len(module.tokenizer))
    assert not torch.allclose(logits(bare), logits(merged), atol=1e-2)
    continued = CausalLMModule(run / "adapter", lr=0.05, lora=options["lora"])
    reloaded = CausalLMModule.load_from_checkpoint(checkpoint)
    with_peft = PeftModel.from_pretrained(bare, run / "adapter")
    assert_alike(module.model, merged, with_peft, continued.model, reloaded.model)

    again = fit(continued, tmp_path / "more")
    assert torch.load(again)["state_dict"].keys() == trained
    assert not torch.allclose(logits(continued.model), logits(merged), atol=1e-2)
    assert_alike(continued.model, CausalLMModule.load_from_checkpoint(again).model)


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert"])
@pytest.mark.filterwarnings("ignore")
def test_a_head_that_the_data_makes_trains_and_is_in_the_adapter(tmp_path, kind):
    bare = tiny_classifier.network(kind, AutoModel)
    bare.pooler = None  # BERT's classifier then has a new layer inside its body too.
    base, run = tiny_classifier.save(tmp_path / "base", bare), tmp_path / "run"
    module, data = TextClassifierModule(base, lr=0.05, lora=LORA), tiny_classifier.texts(9)
    checkpoint = fit(module, run, TextClassifierDataModule(data))
    fresh = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    continued = TextClassifierModule(run / "adapter")
    assert_alike(
        module.model,
        AutoModelForSequenceClassification.from_pretrained(run / "model"),
        PeftModel.from_pretrained(fresh, run / "adapter"),
        TextClassifierModule.load_from_checkpoint(checkpoint).model,
        continued.model,
    )
    assert continued.classify(["red", "blue salt"]) == module.classify(["red", "blue salt"])


def test_an_encoder_decoder_with_averaged_weights(tmp_path):
    tiny_seq2seq.network("t5").save_pretrained(tmp_path / "base")
    words = tiny_seq2seq.tokenizer("t5")
    module = Seq2SeqModule(tmp_path / "base", lr=0.05, tokenizer=words, lora=LORA)
    data = Seq2SeqDataModule(tiny_seq2seq.pairs(8), **tiny_seq2seq.text_options("t5"))
    checkpoint = fit(module, tmp_path / "run", data, callbacks=[EMAWeightAveraging(decay=0.5)])
    assert all("lora_" in name for name in torch.load(checkpoint)["current_model_state"])
    assert_alike(module.model, AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "run/model"))


def test_averaging_leaves_the_base_as_it_is(tmp_path):
    base = save_base(tmp_path / "base")
    module = CausalLMModule(base, lr=0.05, lora=LORA)
    averaging = EMAWeightAveraging(decay=0.9)
    checkpoint = fit(module, tmp_path / "run", precision="bf16-mixed", callbacks=[averaging])
    stored = AutoModelForCausalLM.from_pretrained(base).get_input_embeddings().weight
    assert module.model.get_input_embeddings().weight.equal(stored.bfloat16())
    export_checkpoint(checkpoint, tmp_path / "again")
    first, second = (tmp_path / one / "model.safetensors" for one in ("again", "run/model"))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.filterwarnings("ignore")
def test_a_mixtures_experts_are_adapted_and_merged(tmp_path):
    config = tiny_causal.LLAMA | {"model_type": "mixtral", "num_local_experts": 4}
    base, run = save_base(tmp_path / "base", config), tmp_path / "run"
    module = CausalLMModule(base, lr=0.05, lora=LORA | {"inference_mode": True})
    fit(module, run)
    assert any("experts" in name for name in module.state_dict())
    with_peft = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), run / "adapter"
    )
    assert_alike(module.model, AutoModelForCausalLM.from_pretrained(run / "model"), with_peft)
    with pytest.raises(RelitError, match="lora_dropout != 0; set that back"):
        CausalLMModule(base, lora=LORA | {"lora_dropout": 0.1})


def test_a_chats_stop_token_is_in_the_adapter(tmp_path):
    base, words = save_base(tmp_path / "base", tiny_chat.LLAMA), tiny_chat.tokenizer()
    module = CausalLMModule(base, tokenizer=words, lora=LORA)
    fit(module, tmp_path / "run", ChatDataModule(tiny_chat.conversations(4)))
    adapter = tmp_path / "run/adapter"
    assert tiny_chat.END in GenerationConfig.from_pretrained(adapter).eos_token_id
    assert tiny_chat.END in CausalLMModule(adapter).model.generation_config.eos_token_id


def test_merging_is_float32_on_a_base_that_trained_in_bf16(tmp_path):
    base = save_base(tmp_path / "base")
    module = CausalLMModule(base, lr=1e-4, lora=LORA)
    fit(module, tmp_path / "run", precision="bf16-mixed")
    name = "model.layers.0.mlp.up_proj"
    layer = module.model.get_submodule(name)
    stored = AutoModelForCausalLM.from_pretrained(base).get_submodule(name).weight
    change = 3 * layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").get_submodule(name).weight
    assert merged.dtype == torch.float32 and change.abs().max() > 1e-5
    torch.testing.assert_close(merged, stored.bfloat16().float() + change, rtol=0, atol=1e-7)
    assert module.generate(["red"], max_new_tokens=2) is not None


def test_a_base_from_a_config_is_stored_and_a_ready_one_is_asked_for(tmp_path):
    module = tiny_causal.module(tiny_causal.LLAMA, lr=0.05, lora=LORA)
    checkpoint = fit(module, tmp_path / "scratch")
    assert_alike(module.model, CausalLMModule.load_from_checkpoint(checkpoint).model)

    def ready(seed):
        return AutoModelForCausalLM.from_pretrained(save_base(tmp_path / str(seed), seed=seed))

    module = CausalLMModule(ready(1), lr=0.05, lora=LORA)
    checkpoint = fit(module, tmp_path / "ready")
    with pytest.raises(RelitError, match="pass their base as `pretrained`"):
        CausalLMModule.load_from_checkpoint(checkpoint)
    with pytest.raises(RelitError, match="trained on another base"):
        CausalLMModule.load_from_checkpoint(checkpoint, pretrained=ready(2))
    reloaded = CausalLMModule.load_from_checkpoint(checkpoint, pretrained=ready(1))
    assert_alike(module.model, reloaded.model)


def test_pefts_own_adapter_trains_on_but_not_under_other_settings(tmp_path):
    base, config = save_base(tmp_path / "base"), LoraConfig(**LORA, init_lora_weights=False)
    made = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    made.save_pretrained(tmp_path / "adapter")
    module = CausalLMModule(tmp_path / "adapter", lr=0.05)
    assert_alike(made, module.model)
    fit(module, tmp_path / "run")
    assert not torch.allclose(logits(made), logits(module.model), atol=1e-2)
    with pytest.raises(RelitError, match=r"lora's lora_alpha is 12, but .* has 6"):
        CausalLMModule(tmp_path / "adapter", lora={"lora_alpha": 12})
    save_base(tmp_path / "base", seed=8)
    with pytest.raises(RelitError, match="trained on another base"):
        CausalLMModule(tmp_path / "run/adapter")


def test_adapters_that_the_user_injects_are_merged_into_the_export(tmp_path):
    module = CausalLMModule(save_base(tmp_path / "base"), lr=0.05)
    inject_adapter_in_model(LoraConfig(**LORA), module.model)
    fit(module, tmp_path / "run")
    assert_alike(module.model, AutoModelForCausalLM.from_pretrained(tmp_path / "run/model"))


@pytest.mark.filterwarnings("ignore")
def test_injected_layers_that_would_reload_at_random_are_not_exported(tmp_path):
    module = CausalLMModule(save_base(tmp_path / "base"))
    inject_adapter_in_model(LoraConfig(**LORA, trainable_token_indices=[2]), module.model)
    with pytest.raises(RelitError, match=r"cannot merge model\.embed_tokens"):
        fit(module, tmp_path / "run")


class AdaptedTagger(Tagger):
    def __init__(self, pretrained):
        BaseModule.__init__(self, 0.05, lora=LORA)
        self.load_network(pretrained, AutoModelForTokenClassification, classes=tiny_classifier.TAGS)


def test_a_checkpoint_of_a_users_task_is_exported_merged(tmp_path):
    module = AdaptedTagger(
        tiny_classifier.save(tmp_path / "base", tiny_classifier.network(auto=AutoModel))
    )
    checkpoint = fit(module, tmp_path / "run", TaggedWords(tiny_classifier.sentences(8)))
    export_checkpoint(checkpoint, tmp_path / "out")
    assert_alike(module.model, AutoModelForTokenClassification.from_pretrained(tmp_path / "out"))
