"""Marian, and the models that tag each side with a language code."""

import json

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import relit
from relit import RelitError
from relit.datamodules import Seq2SeqDataModule
from relit.lit_modules import Seq2SeqModule
from tests.support.tiny_seq2seq import network, pairs, tokenizer
from tests.support.tiny_translators import CODES, save_model
from tests.support.toy_module import quiet_trainer

SHORT = {"max_new_tokens": 5}
RECORDS = pairs(4, longest=3)


def first_batch(pretrained, **options):
    data = Seq2SeqDataModule(test=RECORDS, tokenizer=pretrained, **options)
    return next(iter(data.test_dataloader()))


@pytest.mark.parametrize("kind", [*CODES, "marian"])
def test_a_run_and_its_export_equal_transformers_told_the_languages(kind, tmp_path):
    pretrained, codes = save_model(kind, tmp_path / "base"), CODES.get(kind)
    data = Seq2SeqDataModule(RECORDS, test=RECORDS, languages=codes, batch_size=4)
    module = Seq2SeqModule(pretrained, generation=SHORT, scorers=[])
    results = relit.fit(quiet_trainer(default_root_dir=tmp_path / "run", max_steps=1), module, data)

    export = tmp_path / "run/model"
    model = AutoModelForSeq2SeqLM.from_pretrained(export)
    told = dict(zip(("src_lang", "tgt_lang"), codes, strict=True)) if codes else {}
    reference = AutoTokenizer.from_pretrained(pretrained, **told)
    texts = {"text": [r["source"] for r in RECORDS], "text_target": [r["target"] for r in RECORDS]}
    batch = reference(**texts, padding=True, return_tensors="pt")
    assert AutoTokenizer.from_pretrained(export)(**texts) == reference(**texts)
    labels = batch.pop("labels")
    loss = model(**batch, labels=labels.masked_fill(labels == reference.pad_token_id, -100)).loss
    assert results["test_loss"] == pytest.approx(loss.item(), rel=1e-5)

    written = model.generate(**batch, **SHORT)  # The export alone forces the language.
    if codes:
        code = reference.convert_tokens_to_ids("__fr__" if kind == "m2m100" else codes[1])
        assert written[:, 0 if kind == "mbart" else 1].tolist() == [code] * 4
    expected = reference.batch_decode(written, skip_special_tokens=True)
    lines = (tmp_path / "run/test/predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == expected
    assert Seq2SeqModule(export).generate(texts["text"]) == expected
    checkpoint = next((tmp_path / "run/checkpoints").glob("*.ckpt"))
    assert Seq2SeqModule.load_from_checkpoint(checkpoint).generate(texts["text"]) == expected


@pytest.mark.parametrize("kind", list(CODES))
def test_missing_and_unknown_codes_are_refused(kind, tmp_path):
    pretrained = save_model(kind, tmp_path / "base")
    with pytest.raises(RelitError, match=r"set data\.languages"):
        first_batch(pretrained)
    with pytest.raises(RelitError, match="src_lang and tgt_lang"):
        Seq2SeqModule(pretrained).generate(["red"])
    with pytest.raises(RelitError, match="no language code 'german'"):
        first_batch(pretrained, languages=["german", CODES[kind][1]])


def test_records_may_have_other_keys_than_the_codes(tmp_path):
    pretrained = save_model("nllb", tmp_path / "base")
    records = [{"translation": {"de": r["source"], "fr": r["target"]}} for r in RECORDS]
    options = {"test": records, "tokenizer": pretrained, "languages": ["de", "fr"]}
    with pytest.raises(RelitError, match=r"nearest are deu_Latn.*language_codes"):
        Seq2SeqDataModule(**options).setup("test")
    data = Seq2SeqDataModule(**options, language_codes=CODES["nllb"])
    expected = first_batch(pretrained, languages=CODES["nllb"])
    assert torch.equal(next(iter(data.test_dataloader()))["labels"], expected["labels"])


def test_another_target_language_is_not_served_from_the_cache(tmp_path):
    own = AutoTokenizer.from_pretrained(save_model("nllb", tmp_path / "base"), src_lang="deu_Latn")
    for own.tgt_lang in ("fra_Latn", "spa_Latn"):
        assert own.decode(first_batch(own)["labels"][0, :1]) == own.tgt_lang


def test_a_resume_refuses_other_languages(tmp_path):
    pretrained = save_model("nllb", tmp_path / "base")

    def fit(steps, target):
        data = Seq2SeqDataModule(RECORDS, languages=["deu_Latn", target], batch_size=2)
        trainer = quiet_trainer(default_root_dir=tmp_path / "run", max_steps=steps)
        relit.fit(trainer, Seq2SeqModule(pretrained), data)

    fit(1, "fra_Latn")
    with pytest.raises(RelitError, match=r"fra_Latn.* and is now .*spa_Latn"):
        fit(2, "spa_Latn")


@pytest.mark.parametrize("generation", [None, {"max_new_tokens": 8}])
def test_a_minimum_length_beyond_the_targets_is_named(generation, tmp_path, caplog):
    model = network("bart")
    model.generation_config.update(min_length=12, max_length=14)
    data = Seq2SeqDataModule(test=RECORDS, max_target_length=6)
    for settings, warns in ((generation, True), ({"min_length": 0}, False)):
        caplog.clear()
        module = Seq2SeqModule(model, tokenizer=tokenizer("bart"), generation=settings, scorers=[])
        quiet_trainer(default_root_dir=tmp_path).test(module, data, verbose=False)
        assert ("the model's min_length 12" in caplog.text) == warns
        assert "max_new_tokens sets it" not in caplog.text
