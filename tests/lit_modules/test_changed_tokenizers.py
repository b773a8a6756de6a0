"""Tokenizers that gain tokens after they are loaded, and weights held in 16 bits."""

import pytest
import torch
from transformers import AutoTokenizer

import relit
from relit import RelitError
from relit.datamodules import (
    CausalLMDataModule,
    ChatDataModule,
    QADataModule,
    Seq2SeqDataModule,
    TextClassifierDataModule,
)
from relit.lit_modules import CausalLMModule, QAModule, Seq2SeqModule, TextClassifierModule
from tests.support import tiny_chat, tiny_classifier, tiny_qa, tiny_seq2seq
from tests.support.toy_module import quiet_trainer

NEW = "<sea>"


def task(name, folder):
    """The module's class, its base model, and data that has the new token."""
    if name == "qa":
        records = [one | {"question": f"{NEW}?"} for one in tiny_qa.questions(4)]
        return QAModule, tiny_qa.save_model(folder), QADataModule(records, **tiny_qa.WINDOWS)
    kind = "bart" if name == "seq2seq" else "llama"
    tiny_seq2seq.network(kind).save_pretrained(folder)
    tiny_seq2seq.tokenizer(kind).save_pretrained(folder)
    if name == "seq2seq":
        return Seq2SeqModule, folder, Seq2SeqDataModule([{"source": NEW, "target": NEW}] * 4)
    return CausalLMModule, folder, CausalLMDataModule([{"text": f"red {NEW}"}] * 4)


def fit(root, module, data, steps=1):
    relit.fit(quiet_trainer(default_root_dir=root, max_steps=steps), module, data)
    return {path.name: path.read_bytes() for path in (root / "model").iterdir()}


@pytest.mark.parametrize("how", ["by hand", "replaced", "added_tokens"])
@pytest.mark.parametrize("name", ["qa", "seq2seq", "causal"])
def test_exports_and_checkpoints_have_the_tokenizer_that_trained(name, how, tmp_path):
    kind, pretrained, data = task(name, tmp_path / "base")
    module = kind(pretrained, added_tokens=[NEW] if how == "added_tokens" else None)
    if how != "added_tokens":
        if how == "replaced":
            module.tokenizer = AutoTokenizer.from_pretrained(pretrained)
        module.tokenizer.add_special_tokens({"additional_special_tokens": [NEW]})
        module.model.resize_token_embeddings(len(module.tokenizer))
    before = module.model.get_input_embeddings().weight[-1].clone()
    fit(tmp_path / "run", module, data)
    checkpoint = next((tmp_path / "run/checkpoints").glob("*.ckpt"))
    for loaded in (kind(tmp_path / "run/model"), kind.load_from_checkpoint(checkpoint)):
        embeddings = loaded.model.get_input_embeddings().weight
        assert loaded.tokenizer.encode(NEW, add_special_tokens=False) == [len(embeddings) - 1]
        assert not torch.equal(embeddings[-1], before)


def test_a_run_with_added_tokens_continues_to_the_same_bytes(tmp_path):
    kind, pretrained, data = task("seq2seq", tmp_path / "base")

    def export(name, steps):
        torch.manual_seed(0)
        return fit(tmp_path / name, kind(pretrained, added_tokens=[NEW]), data, steps)

    export("twice", 1)
    assert export("twice", 2) == export("once", 2)


@pytest.mark.parametrize("name", ["qa", "seq2seq", "causal"])
def test_a_tokenizer_larger_than_the_embeddings_is_refused_at_the_start(name, tmp_path):
    kind, pretrained, data = task(name, tmp_path / "base")
    module = kind(pretrained)
    module.tokenizer.add_tokens([NEW])
    with pytest.raises(RelitError, match=r"model\.added_tokens"):
        fit(tmp_path / "run", module, data)
    assert module.trainer.global_step == 0
    if name != "causal":
        with pytest.raises(RelitError, match=rf"added_tokens to \['{NEW}'\]"):
            module.answer(NEW, "red") if name == "qa" else module.generate([NEW])


@pytest.mark.parametrize("streaming", [False, True])
def test_a_causal_lm_warns_of_a_token_that_its_text_does_not_use(streaming, tmp_path, caplog):
    kind, pretrained, _ = task("causal", tmp_path / "base")
    module = kind(pretrained)
    module.tokenizer.add_tokens([NEW])
    fit(tmp_path / "run", module, CausalLMDataModule([{"text": "red"}] * 4, streaming=streaming))
    assert caplog.text.count(f"added_tokens to ['{NEW}']") == 1


def test_conversations_too_may_leave_such_a_token_unused(tmp_path):
    module = tiny_chat.module()
    module.tokenizer.add_tokens([NEW])
    fit(tmp_path / "run", module, ChatDataModule(tiny_chat.conversations(2)))
    with pytest.raises(RelitError, match=r"model\.added_tokens"):
        ChatDataModule([{"prompt": "red", "completion": NEW}]).show_batch(module)


def test_added_tokens_must_reach_the_data(tmp_path):
    kind, pretrained, data = task("qa", tmp_path / "base")
    data.tokenizer = pretrained
    with pytest.raises(RelitError, match=r"data\.tokenizer lacks"):
        fit(tmp_path / "run", kind(pretrained, added_tokens=[NEW]), data)


@pytest.mark.parametrize(
    ("precision", "lr", "warns"),
    [("bf16-true", 1e-5, True), ("bf16-true", 1e-2, False), ("bf16-mixed", 1e-5, False)],
)
def test_updates_that_rounding_would_undo_get_a_warning(precision, lr, warns, tmp_path, caplog):
    kind, pretrained, data = task("causal", tmp_path / "base")
    module = kind(pretrained, lr=lr, added_tokens=[NEW])
    before = torch.cat([w.detach().flatten() for w in module.parameters()]).bfloat16()
    quiet_trainer(default_root_dir=tmp_path, max_steps=1, precision=precision).fit(module, data)
    after = torch.cat([w.detach().flatten() for w in module.parameters()])
    assert ("use bf16-mixed" in caplog.text) == warns
    assert ((after == before).float().mean() > 0.5) == warns


def test_scores_stay_in_float32_with_weights_in_bfloat16(tmp_path):
    model = tiny_seq2seq.network("llama").bfloat16()
    third = model(torch.tensor([[1]])).logits[0, 0].argsort(descending=True)[2].item()
    data = CausalLMDataModule(test=[{"tokens": [1, third]}])
    trainer = quiet_trainer(default_root_dir=tmp_path, precision="bf16-true")
    (scores,) = trainer.test(CausalLMModule(model), data, verbose=False)
    assert scores["test_mrr"] == pytest.approx(100 / 3, rel=1e-6)


def test_scores_to_predict_are_not_rounded_to_bfloat16(tmp_path):
    module = TextClassifierModule(
        tiny_classifier.save(tmp_path / "base", tiny_classifier.network())
    )
    records = [{"text": "red", "label": label} for label in (1000.5, 1001.5)]
    trainer = quiet_trainer(default_root_dir=tmp_path, precision="bf16-true", max_steps=1)
    trainer.fit(module, TextClassifierDataModule(records))
    (scores,) = trainer.test(module, TextClassifierDataModule(test=records), verbose=False)
    (said,) = module.classify(["red"])
    assert scores["test_loss"] == pytest.approx((1001 - said) ** 2 + 0.25, rel=1e-5)


def test_the_refusal_says_why_the_tokenizer_did_not_load(tmp_path):
    kind, pretrained, data = task("qa", tmp_path / "base")
    (tmp_path / "base/tokenizer.json").write_text("{cut")
    with pytest.raises(RelitError, match=r"cannot load the tokenizer .*JSONDecodeError"):
        fit(tmp_path / "run", kind(pretrained), data)
