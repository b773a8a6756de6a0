"""Templated text that brings its own start and end tokens, and cutting on either side."""

import pytest

from relit.datamodules import CausalLMDataModule
from relit.tasks.pairs import PairFormat
from relit.tasks.special_tokens import undelimited
from relit.tasks.vocabulary import prompt_ids
from tests.support import tiny_seq2seq as tiny


def pair_format(kind, **lengths):
    return PairFormat.fitting(kind not in tiny.DECODERS, None, **tiny.text_options(kind), **lengths)


@pytest.mark.parametrize(
    ("kind", "source", "target"),
    [
        ("bart", "<s> red </s>", "<s> blue </s>"),
        ("llama", "<s> red </s> =", "blue </s>"),
    ],
)
def test_a_templated_pair_has_one_start_and_one_end(kind, source, target):
    tokenizer = tiny.tokenizer(kind)
    form = PairFormat.fitting(kind == "bart", None, separator="" if kind == "bart" else " =")
    assert tokenizer.decode(form.sources(tokenizer, ["<s> red </s>"])[0].ids) == source
    for text in ("blue", "blue</s>", "\n<s>blue</s>\n"):
        assert tokenizer.decode(form.targets(tokenizer, [text])[0].ids) == target
    assert undelimited(["\n<s> blue</s>\n", " blue "], tokenizer) == ["blue", " blue "]


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_a_templated_document_has_one_start_and_one_end(kind):
    tokenizer = tiny.tokenizer(kind)
    texts = ["red blue", "<s>red blue</s>", "<s> red blue", "red blue</s>\n"]
    data = CausalLMDataModule(test=[{"text": text} for text in texts], tokenizer=tokenizer)
    rows = data.test_dataloader().dataset["input_ids"]
    assert [tokenizer.decode(ids) for ids in rows] == ["<s> red blue </s>"] * 4
    assert tokenizer.batch_decode(prompt_ids(tokenizer, ["<s>red", "red"])) == ["<s> red"] * 2


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("kind", "source", "target"),
    [
        ("t5", "reverse red green </s>", "red green </s>"),
        ("bart", "<s> reverse red </s>", "<s> red </s>"),
        ("llama", "<s> reverse red =", "red green </s>"),
    ],
)
def test_the_prefix_and_the_start_of_the_target_stay(kind, source, target, side):
    tokenizer, text = tiny.tokenizer(kind), "red green blue river stone"
    tokenizer.truncation_side = side
    form = pair_format(kind, max_source_length=4, max_target_length=3)
    rows = form.sources(tokenizer, [text]) + form.targets(tokenizer, [text])
    assert [(tokenizer.decode(ids), cut) for ids, cut in rows] == [(source, True), (target, True)]
