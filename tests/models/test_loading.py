"""Configs with mistyped keys, tokenizers that do not load, and what keys a tokenizer."""

import copy
import json
import pickle

import pytest
from transformers import AutoConfig, BertTokenizer, GPT2Config

from relit import RelitError
from relit.models import loading
from relit.models.tokenizer_state import tokenizer_files, tokenizer_key
from tests.support import tiny_qa, tiny_translators


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ({"model_type": "gpt2", "n_layers": 1}, "key n_layers; did you mean n_layer?"),
        ({"model_type": "llama", "num_layers": 1}, "did you mean num_hidden_layers?"),
        ({"model_type": "bert", "zzz": 1}, "key zzz; see BertConfig"),
        ({"model_type": "gemma3", "text_config": {"hiden_size": 8}}, "did you mean hidden_size?"),
        (GPT2Config(n_heads=2), "did you mean n_head?"),
    ],
)
def test_a_key_that_no_code_reads_gets_a_warning(config, warning, caplog):
    loading.resolve(config)
    assert warning in caplog.text and len(caplog.records) == 1


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "num_hidden_layers": 1, "position_embedding": False},
        {"model_type": "qwen2", "head_dim": 8, "rope_theta": 1e4, "attn_implementation": "eager"},
        {"model_type": "t5", "decoder_start_token_id": 0, "num_labels": 3},
        *(AutoConfig.for_model(kind).to_dict() for kind in ("bart", "roberta", "t5", "mixtral")),
    ],
)
def test_aliases_and_undeclared_options_get_none(config, caplog):
    loading.resolve(config)
    assert not caplog.text


def test_a_config_file_may_keep_keys_of_old_releases(tmp_path, caplog):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"model_type": "gpt2", "n_ctx": 1024, "n_layers": 1}))
    loading.resolve(path)
    assert "n_layers" in caplog.text and "n_ctx" not in caplog.text


@pytest.mark.parametrize(("kind", "file"), [("marian", "source.spm"), ("nllb", "tokenizer.json")])
def test_why_a_tokenizer_does_not_load_is_never_hidden(kind, file, tmp_path, caplog):
    folder = tiny_translators.save_model(kind, tmp_path / "model")
    (tmp_path / "model" / file).write_text("{cut")
    with pytest.raises(RelitError, match=r"cannot load the tokenizer .*model: \w+Error") as error:
        loading.load_tokenizer(folder)
    assert loading.tokenizer_beside(folder) is None
    assert caplog.messages == [str(error.value)]


def test_a_model_that_has_no_tokenizer_gets_no_warning(tmp_path, caplog):
    GPT2Config().save_pretrained(tmp_path)
    assert loading.tokenizer_beside(str(tmp_path)) is None and not caplog.text


@pytest.mark.parametrize("kind", ["marian", "m2m100"])
def test_a_checkpoints_sentencepiece_tokenizer_can_be_sent_to_workers(kind, tmp_path):
    original = loading.load_tokenizer(tiny_translators.save_model(kind, tmp_path / "model"))
    stored = tokenizer_files(original)
    restored = loading.read_tokenizer(stored)
    assert pickle.loads(pickle.dumps(restored))("red stone") == original("red stone")
    assert tokenizer_key(restored) == tokenizer_key(loading.read_tokenizer(stored))


@pytest.mark.parametrize("kind", list(tiny_translators.CODES))
def test_the_key_follows_both_languages(kind, tmp_path):
    tokenizer = loading.load_tokenizer(tiny_translators.save_model(kind, tmp_path / "model"))
    keys = set()
    for tokenizer.src_lang in tiny_translators.CODES[kind]:
        for tokenizer.tgt_lang in tiny_translators.CODES[kind]:
            keys.add(tokenizer_key(tokenizer))
    assert len(keys) == 4


def test_the_key_follows_the_tokenizer_but_not_its_calls():
    class Shouting(BertTokenizer):
        def __call__(self, text, **options):
            return super().__call__(text.upper(), **options)

    tokenizer = tiny_qa.tokenizer()
    key, files = tokenizer_key(tokenizer), tokenizer_files(tokenizer)
    tokenizer("red stone", truncation=True, max_length=3, padding="max_length")
    assert (tokenizer_key(tokenizer), tokenizer_files(tokenizer)) == (key, files)
    changed = [copy.deepcopy(tokenizer) for _ in range(3)]
    changed[0].truncation_side = "left"
    changed[1].add_special_tokens({"eos_token": "[SEP]"})
    changed[2].add_tokens("new")
    changed.append(Shouting(vocab=tokenizer.get_vocab()))
    assert len({key, *map(tokenizer_key, changed)}) == 5
