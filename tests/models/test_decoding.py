"""Finished rows leave the batch, and each text is what transformers writes for it alone."""

import json
import random
import string
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    DataCollatorForSeq2Seq,
    PreTrainedTokenizerFast,
)

from relit.datamodules import Seq2SeqDataModule
from relit.lit_modules import Seq2SeqModule
from relit.models.adapters.layers import add_adapters
from relit.models.generation import generate
from relit.models.packing.decoders import UnpaddedEncoderDecoder
from relit.runtime.seeds import derive
from tests.models.test_packing_decoders import BART, LLAMA, MODELS, T5
from tests.support import tiny_seq2seq
from tests.support.toy_module import quiet_trainer

ENDS = [2, 6, *range(40, 50)]  # So many that rows end at different steps.
GREEDY = {"max_new_tokens": 7, "eos_token_id": ENDS, "forced_eos_token_id": None}
SAMPLING = GREEDY | {"do_sample": True, "temperature": 3.0, "top_k": 40, "top_p": 0.95}
PROMPTS = [random.Random(n).choices(range(3, 40), k=n % 6 + 1) for n in range(8)]
# Wide initial weights make a text depend on its prompt.
WIDE = {"init_std": 0.6}
DROPPING = {
    "t5": T5 | {"initializer_factor": 3.0},
    **dict.fromkeys(["bart", "mbart", "m2m_100"], BART | WIDE),
    "marian": MODELS["marian"][1] | WIDE,
    "nllb-moe": BART | WIDE | {"num_experts": 2, "encoder_sparse_step": 1},
    **{kind: MODELS[kind][1] for kind in ("gpt2", "llama")},
    "mistral": LLAMA | {"sliding_window": 4},
}
# One has a convolution's state in its cache, and the other keeps a state in its layers.
KEEPING = {
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": LLAMA | {"num_hidden_layers": 3, "lru_width": 16},
}


def network(kind):
    torch.manual_seed(0)
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 2}
    config = AutoConfig.for_model(kind, vocab_size=50, **ids, **(DROPPING | KEEPING)[kind])
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    return auto.from_config(config).eval()


def alone(model, row, settings):
    """transformers' own loop on one prompt. Its draw is the race that the prompt's seed decides."""
    generator = torch.Generator(model.device).manual_seed(derive(row))

    def race(probabilities, num_samples):
        times = torch.empty_like(probabilities).exponential_(generator=generator)
        return (probabilities / times).topk(num_samples).indices

    ids = torch.tensor([PROMPTS[row]], device=model.device)
    with mock.patch.object(torch, "multinomial", race):
        new = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist()
    new = new[1 if model.config.is_encoder_decoder else ids.shape[1] :]
    return new[: next((at for at, token in enumerate(new) if token in ENDS), None)]


def written(model, settings, **options):
    """The new tokens, and how many rows each call of the model computed."""
    rows = []
    with model.register_forward_hook(lambda _, __, output: rows.append(len(output.logits))):
        return [ids for ids, _ in generate(model, PROMPTS, settings, **options)], rows


def assert_only_unfinished_rows_run(model, settings, **options):
    expected = [alone(model, row, settings) for row in range(len(PROMPTS))]
    assert len(set(map(len, expected))) > 1
    texts, rows = written(model, settings, **options)
    assert texts == expected
    assert sum(rows) == sum(min(len(ids) + 1, settings["max_new_tokens"]) for ids in expected)


@torch.no_grad()
def encoded_for_the_loss(model, packing=True):
    ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, PROMPTS)], True, 1).to(model.device)
    lengths = [*map(len, PROMPTS)]
    return UnpaddedEncoderDecoder(model, packing)(ids, lengths, ids, lengths).encoded


@pytest.mark.parametrize("kind", DROPPING)
def test_no_finished_row_is_computed(kind):
    model = network(kind)
    encoded = encoded_for_the_loss(model) if model.config.is_encoder_decoder else None
    for settings in (GREEDY, SAMPLING):
        assert_only_unfinished_rows_run(model, settings, encoded=encoded)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("mbart", {"forced_bos_token_id": 7, "forced_eos_token_id": 2}),
        ("bart", {"no_repeat_ngram_size": 1, "min_new_tokens": 2, "bad_words_ids": [[5]]}),
        ("t5", {"encoder_repetition_penalty": 9.0}),
        ("t5", {"encoder_no_repeat_ngram_size": 1}),
        ("t5", {"use_cache": False}),
        ("llama", {"use_cache": False}),
        ("llama", {"repetition_penalty": 9.0}),
    ],
    ids=str,
)
def test_transformers_own_rules_hold_as_rows_leave(kind, more):
    assert_only_unfinished_rows_run(network(kind), SAMPLING | more)


def test_a_users_rules_see_each_row_in_its_place():
    def allowed(row, _):
        return [10 + row]

    def stop(ids, _):
        return torch.arange(len(ids)) < ids.shape[1] - 1

    settings = {"prefix_allowed_tokens_fn": allowed, "stopping_criteria": [stop]}
    texts, rows = written(network("t5"), GREEDY | settings | {"max_new_tokens": 9})
    assert texts == [[10 + row] * (row + 1) for row in range(8)]
    assert rows == [8, 7, 6, 5, 4, 3, 2, 1]


def test_a_row_leaves_at_a_stop_string():
    letters = {letter: token for token, letter in enumerate(string.ascii_letters[:50])}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(letters, [])))
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    model, settings = network("gpt2"), SAMPLING | {"stop_strings": list("fghijklm")}
    expected = [alone(model, row, settings | {"tokenizer": tokenizer}) for row in range(8)]
    assert expected != [alone(model, row, SAMPLING) for row in range(8)]
    texts, rows = written(model, settings, tokenizer=tokenizer)
    assert texts == expected and rows[-1] < rows[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_rows_leave_a_network_with_adapters(kind):
    model = network(kind)
    add_adapters(model, {"target_modules": "all-linear", "init_lora_weights": False}, ())
    encoded = encoded_for_the_loss(model.eval()) if kind == "t5" else None
    assert_only_unfinished_rows_run(model.eval(), SAMPLING, encoded=encoded)


@pytest.mark.slow
def test_rows_leave_in_bfloat16():
    model = network("bart")
    with torch.autocast("cpu", torch.bfloat16):
        assert_only_unfinished_rows_run(model, SAMPLING, encoded=encoded_for_the_loss(model))
    model.bfloat16()
    assert_only_unfinished_rows_run(model, SAMPLING, encoded=encoded_for_the_loss(model))


@pytest.mark.parametrize(
    ("kind", "more"),
    [*((kind, {}) for kind in KEEPING), ("llama", {"cache_implementation": "static"})],
)
def test_a_state_that_cannot_lose_rows_keeps_them(kind, more):
    model = network(kind)
    texts, rows = written(model, SAMPLING | more)
    assert texts == [alone(model, row, SAMPLING | more) for row in range(len(PROMPTS))]
    assert len(set(map(len, texts))) > 1 and set(rows) == {len(PROMPTS)}


def test_a_networks_own_generate_is_not_handed_another_loop():
    model = network("gpt2")
    expected, stock = written(model, SAMPLING)[0], model.generate

    def own(**arguments):
        assert "custom_generate" not in arguments
        return stock(**arguments)

    model.generate = own
    assert written(model, SAMPLING)[0] == expected


@pytest.mark.slow
@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("beams", [1, 3])
def test_an_evaluation_encodes_each_source_once(packing, beams, tmp_path):
    model, tokenizer = tiny_seq2seq.network("bart"), tiny_seq2seq.tokenizer("bart")
    settings = {"max_new_tokens": 6, "num_beams": beams}
    records = tiny_seq2seq.pairs(9)
    records[3]["source"] = " "  # It is scored, but nothing is written for it.
    module = Seq2SeqModule(model, tokenizer=tokenizer, generation=settings, packing=packing)
    data = Seq2SeqDataModule(test=records, batch_size=9)
    trainer = quiet_trainer(default_root_dir=tmp_path)
    trainer.test(module, data, verbose=False)  # The first call also checks the network.

    sources = []

    def count(_, __, inputs):
        sources.append(int((inputs["input_ids"] == tiny_seq2seq.END).sum()))

    with model.get_encoder().register_forward_pre_hook(count, with_kwargs=True):
        trainer.test(module, data, verbose=False)
    lines = [*map(json.loads, (tmp_path / "test/predictions.jsonl").read_text().splitlines())]
    assert sum(sources) == len(lines)
    for line in filter(lambda line: line["source"].strip(), lines):
        ids = tiny_seq2seq.alone(model.eval(), tokenizer(line["source"]).input_ids, settings)
        assert line["prediction"] == tokenizer.decode(ids, skip_special_tokens=True)
    assert len({line["prediction"] for line in lines}) > 2


def with_noise(ids):
    return ids.index_fill(1, torch.tensor([1, 2]), 7)


class NoisyModule(Seq2SeqModule):
    def forward(self, batch):
        return super().forward(batch | {"input_ids": with_noise(batch["input_ids"])})


def test_noise_that_is_meant_for_the_loss_changes_no_text(tmp_path):
    model, tokenizer = tiny_seq2seq.network("bart"), tiny_seq2seq.tokenizer("bart")

    def noisy_collator(rows):
        batch = DataCollatorForSeq2Seq(tokenizer)(rows)
        return {**batch, "input_ids": with_noise(batch["input_ids"])}

    def texts(kind, collator=None):
        module = kind(model, tokenizer=tokenizer, generation={"max_new_tokens": 6}, scorers=())
        data = Seq2SeqDataModule(test=tiny_seq2seq.pairs(9), batch_size=9, collator=collator)
        quiet_trainer(default_root_dir=tmp_path).test(module, data, verbose=False)
        return (tmp_path / "test/predictions.jsonl").read_text()

    assert texts(NoisyModule) == texts(Seq2SeqModule, noisy_collator) == texts(Seq2SeqModule)
