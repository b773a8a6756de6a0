"""A text that is tokenised in pieces gives what the tokenizer gives for the whole."""

import random

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from relit.datamodules.text import sequences
from relit.tasks import long_texts, qa_windows, texts

WORDS = ["river", "stone", "riverstone", "서울", "é", "1234567", "a" * 9, "!!", "\n", "  ", "<s>"]


def prose(seed, count=900):
    rng = random.Random(seed)
    # The long runs are those in which no overlap can find its place.
    rare = ["a" * 150, "7" * 200, " " * 170, "서울" * 90]
    words = (rng.choice(rare if rng.random() < 0.01 else WORDS) for _ in range(count))
    return "".join(word + rng.choice(["", " ", " "]) for word in words)


def trained(kind):
    special = {
        "special_tokens": ["<unk>", "<s>", "</s>"],
        "vocab_size": 300,
        "show_progress": False,
    }
    if kind == "wordpiece":
        backend, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        backend, trainer = Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer
        digits = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
        backend.pre_tokenizer = {
            "bytes": pre_tokenizers.Sequence(
                [digits, pre_tokenizers.ByteLevel(add_prefix_space=False)]
            ),
            "unsplit": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
        }[kind]
    backend.train_from_iterator([prose(seed, 12) for seed in range(60)], trainer(**special))
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", 1), ("</s>", 2)],
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(scope="module", params=["wordpiece", "bytes", "unsplit"])
def tokenizer(request):
    return trained(request.param)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(long_texts, "PIECE", 300)
    monkeypatch.setattr(long_texts, "OVERLAP", 100)


@pytest.mark.parametrize("special", [False, True])
def test_ids_and_offsets(tokenizer, special):
    given = [prose(0), "river", prose(1), " " * 2000, prose(2)]
    whole = tokenizer(given, add_special_tokens=special)
    assert long_texts.token_ids(tokenizer, given, add_special_tokens=special) == whole["input_ids"]
    for text, encoding in zip(given, whole.encodings, strict=True):
        ids, offsets = long_texts.ids_and_offsets(tokenizer, text, add_special_tokens=special)
        assert ids == encoding.ids and list(map(tuple, offsets)) == encoding.offsets


def test_earlier_calls_and_a_subclasses_own_encoding_are_respected(tokenizer):
    given = ["river <s> stone " * 9, "river"]
    expected = tokenizer(given)["input_ids"]
    tokenizer(given, truncation=True, max_length=5, split_special_tokens=True)
    assert long_texts.token_ids(tokenizer, given) == expected

    class Reversing(PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            return super().__call__([one[::-1] for one in text], **options)

    own = Reversing(tokenizer_object=tokenizer.backend_tokenizer)
    assert long_texts.token_ids(own, given) == own(given)["input_ids"] != expected


def test_the_tokenizer_never_sees_much_at_once(tokenizer):
    text, seen = "river stone 서울 " * 2000, []
    long_texts.in_pieces(
        lambda piece: seen.append(len(piece)) or tokenizer(piece).encodings[0], text
    )
    assert max(seen) == 400 and sum(seen) < 1.5 * len(text)


@pytest.mark.parametrize("template", ["{}", "<s>{}</s>"])
def test_a_long_document_has_one_frame(tokenizer, template):
    text = template.format(prose(5).replace("<s>", ""))
    record = {"text": text, "tokens": None, "kinds": None}
    ((ids, _),) = sequences.tokenised([record], tokenizer, "as is")
    assert ids.tolist() == tokenizer(text, add_special_tokens=template == "{}")["input_ids"]


def test_a_question_with_a_long_context(tokenizer):
    record = {"question": "river stone " * 30 + "!!", "context": prose(3)}
    (pair,) = qa_windows.tokenised([record], tokenizer)
    whole = tokenizer(record["question"], record["context"]).encodings[0]
    assert (pair.input_ids, pair.token_type_ids) == (whole.ids, whole.type_ids)
    assert pair.sequence_ids == whole.sequence_ids and np.array_equal(pair.offsets, whole.offsets)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_classifiers_text_is_cut_as_the_whole_would_be(tokenizer, side, monkeypatch):
    monkeypatch.setattr(tokenizer, "truncation_side", side)
    (row,), cut = texts.encoded(tokenizer, [(prose(4), "river")], 40)
    whole = tokenizer(prose(4), "river", truncation=True, max_length=40)
    assert row["input_ids"] == whole["input_ids"] and cut == 1
