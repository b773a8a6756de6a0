"""Modules that answer with no Trainer, fresh or from a run, and DataModules that show a batch."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import relit
from relit import RelitError
from relit.datamodules import (
    BaseDataModule,
    CausalLMDataModule,
    ImageDataModule,
    QADataModule,
    ScreenshotDataModule,
    Seq2SeqDataModule,
)
from relit.lit_modules import CausalLMModule, PixelLMModule, PixelMAEModule, QAModule, Seq2SeqModule
from relit.rendering import TextRenderer
from tests.support import tiny_causal, tiny_pixels, tiny_qa, tiny_seq2seq
from tests.support.pictures import contains
from tests.support.toy_module import quiet_trainer


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_qa.save_model(tmp_path_factory.mktemp("bert"), initializer_range=0.5)


def fit(module, data, root):
    relit.fit(quiet_trainer(default_root_dir=root, max_epochs=1), module, data)
    return module


def answers(module, records):
    return {one["id"]: module.answer(one["question"], one["context"]) for one in records}


def predicted(module, records, root, **windows):
    quiet_trainer(default_root_dir=root).predict(module, QADataModule(predict=records, **windows))
    return json.loads((root / "predict/predictions.json").read_text())


@pytest.mark.parametrize("unanswerable", [False, True])
def test_a_fresh_module_answers_as_predict_does(unanswerable, bert, tmp_path):
    records = tiny_qa.questions(12, longest=900)  # Some take more than one batch of windows.
    options = {"unanswerable": unanswerable, "null_threshold": -2.0}
    module = QAModule(bert, **options)
    expected = predicted(QAModule(bert, **options), records, tmp_path, max_length=64, overlap=21)
    assert answers(module, records) == expected and any(expected.values())
    assert module.model.training


def test_a_trained_module_answers_with_the_windows_of_its_run(bert, tmp_path):
    def trained():
        return fit(QAModule(bert), QADataModule(tiny_qa.questions(8), **tiny_qa.WINDOWS), tmp_path)

    records = tiny_qa.questions(12, longest=60)
    modules = [trained(), trained(), QAModule(tmp_path / "model")]  # The second trains nothing.
    modules.append(QAModule.load_from_checkpoint(next(tmp_path.glob("checkpoints/*.ckpt"))))
    expected = predicted(QAModule(tmp_path / "model"), records, tmp_path, **tiny_qa.WINDOWS)
    assert [answers(module, records) for module in modules] == [expected] * 4
    wider = predicted(modules[0], records, tmp_path, max_length=64, overlap=21)
    assert answers(modules[0], records) == wider != expected


@pytest.mark.parametrize(
    ("question", "context", "message"),
    [
        (" ", "red", "the question must be a text"),
        ("red?", ["red"], "the context must be a text"),
        ("red " * 50, "red", "shorten the question"),
    ],
)
def test_answer_names_a_bad_argument(question, context, message, bert):
    with pytest.raises(RelitError, match=message):
        QAModule(bert).answer(question, context)


def seq2seq(kind, **options):
    network = tiny_seq2seq.network(kind)
    return Seq2SeqModule(network, tokenizer=tiny_seq2seq.tokenizer(kind), **options)


@pytest.mark.parametrize("kind", ["t5", "gpt2", "causal"])
def test_an_export_generates_as_the_trained_module_does(kind, tmp_path):
    if kind == "causal":
        module, load = tiny_causal.module(lr=0.1), CausalLMModule
        data = CausalLMDataModule(tiny_causal.texts(8), batch_size=2)
    else:
        module, load = seq2seq(kind, lr=0.1), Seq2SeqModule
        data = Seq2SeqDataModule(
            tiny_seq2seq.pairs(8), batch_size=2, **tiny_seq2seq.text_options(kind)
        )
    texts, settings = ["red green", "stone", "north blue river"], {"min_new_tokens": 4}
    settings |= {"max_new_tokens": 4}
    if kind != "gpt2":  # Its tokenizer drops the default separator, and the data brings another.
        assert len(module.generate(texts, **settings)) == 3
    expected = fit(module, data, tmp_path).generate(texts, **settings)
    assert load(tmp_path / "model").generate(texts, **settings) == expected and any(expected)


def photos(count):
    rng = np.random.default_rng(0)
    return [Image.fromarray(rng.integers(0, 150, (32, 32, 3), np.uint8)) for _ in range(count)]


@pytest.mark.parametrize("kind", ["mae", "lm", "photo"])
def test_an_export_reconstructs_as_the_trained_module_does(kind, tmp_path):
    source, load = "salt and iron", PixelLMModule if kind == "lm" else PixelMAEModule
    if kind == "photo":
        module, data = tiny_pixels.mae(tiny_pixels.PHOTO, lr=0.1), ImageDataModule(photos(4))
        source = photos(1)[0]
    else:
        module = getattr(tiny_pixels, kind)(lr=0.1)
        data = ScreenshotDataModule(tiny_pixels.texts(4), rendering={"font_size": 8})
    fresh = np.array(module.reconstruct(source), int)
    trained = np.array(fit(module, data, tmp_path).reconstruct(source), int)
    assert not np.array_equal(fresh, trained)
    assert np.abs(np.array(load(tmp_path / "model").reconstruct(source)) - trained).max() <= 1


@pytest.mark.parametrize("streaming", [False, True])
def test_qa_shows_windows_and_their_targets(streaming, bert):
    answer = {"text": ["iron"], "answer_start": [9]}
    record = {"id": 1, "question": "after salt?", "context": "red salt iron", "answers": answer}
    data = QADataModule([record], predict=[record], streaming=streaming, **tiny_qa.WINDOWS)
    window = "[CLS] after salt? [SEP] red salt iron [SEP]"
    (row,) = data.show_batch(QAModule(bert))
    assert row["window"].replace(" ?", "?") == window and row["target"] == "iron"
    assert data.show_batch(QAModule(bert), split="predict") == [{"window": row["window"]}]
    with pytest.raises(RelitError, match="pass the module to show_batch"):
        data.show_batch()


@pytest.mark.parametrize(
    ("kind", "source"), [("t5", "reverse red blue </s>"), ("llama", "<s> reverse red blue =")]
)
def test_pairs_are_shown_as_text_and_as_escaped_html(kind, source):
    pair = [{"source": "red blue", "target": "blue red"}]
    data = Seq2SeqDataModule(pair, predict=pair, **tiny_seq2seq.text_options(kind))
    shown = data.show_batch(seq2seq(kind))
    assert shown == [{"source": source, "target": "blue red </s>"}]
    assert repr(shown) == f"source: {source}\ntarget: blue red </s>"
    assert ">blue red &lt;/s&gt;</td>" in shown._repr_html_()
    assert data.show_batch(seq2seq(kind), split="predict") == [{"source": source}]


def test_sequences_are_shown_with_their_overlap():
    options = {"max_length": 4, "tokenizer": tiny_causal.tokenizer()}
    data = CausalLMDataModule(["red"], ["red green blue one two"], **options)
    assert data.show_batch() == [{"text": "red <end>"}]
    assert data.show_batch(split="val") == [
        {"context": "", "text": "red green blue one"},
        {"context": "blue one", "text": "two <end>"},
    ]
    assert CausalLMDataModule([{"tokens": [5, 3]}]).show_batch() == [{"text": "[5, 3]"}]


def test_screenshots_are_shown_as_the_renderer_draws_them():
    shown = np.array(ScreenshotDataModule(["salt and iron"], patch_mask_ratio=0.5).show_batch())
    drawn = np.array(TextRenderer().render("salt and iron").image.convert("RGB"))
    end = np.flatnonzero((drawn < 255).any(axis=(0, 2)))[-1]  # A black patch follows the text.
    assert end > 50 and contains(shown, drawn[:, :end], zoom=2)
    assert contains(shown, np.full((16, 16, 3), 160, np.uint8), zoom=2)


def test_photos_are_shown_whole_and_masked():
    module, (photo,) = tiny_pixels.mae(tiny_pixels.PHOTO), photos(1)
    shown = np.array(ImageDataModule(val=[photo], eval_crop=1).show_batch(module, split="val"))
    masked, whole = shown[40:296:8, 16:272:8], shown[40:296:8, 275:531:8]
    assert np.array_equal(whole, photo) and (masked != whole).mean() == 0.75


def test_showing_changes_nothing_about_a_fit_and_needs_no_module_after_one(bert, tmp_path):
    def weights(name, show):
        torch.manual_seed(0)
        module = QAModule(bert)
        data = QADataModule(tiny_qa.questions(8), batch_size=3, **tiny_qa.WINDOWS)
        before = show and data.show_batch(module, limit=5)
        fit(module, data, tmp_path / name)
        assert not show or (len(before) == 5 and data.show_batch(limit=5) == before)
        return module.state_dict()

    torch.testing.assert_close(weights("shown", True), weights("plain", False), rtol=0, atol=0)


def test_any_other_data_is_shown_as_its_batch():
    data = BaseDataModule(val=[3, 1, 4, 1, 5])
    assert data.show_batch(split="val", limit=3).tolist() == [3, 1, 4]
    for options, message in (
        ({}, "there is no train data"),
        ({"split": "dev"}, "split is one of"),
        ({"limit": 0}, "limit must be"),
        ({"model": "val"}, "split='val'"),
    ):
        with pytest.raises(RelitError, match=message):
            data.show_batch(**options)
