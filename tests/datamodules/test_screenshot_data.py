"""What ScreenshotDataModule hands a model, against the renderer used by hand."""

import json
import logging
import shutil

import fontpkg
import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils.data import default_collate
from transformers import PreTrainedTokenizerFast

from relit import RelitError
from relit.datamodules import ScreenshotDataModule
from relit.lit_modules import PixelClassifierModule
from relit.models.loading import load_tokenizer
from relit.patches import patchify, trim_white_tail
from relit.rendering import TextRenderer
from tests.support.tiny_pixels import MAE, WORDS, attached, examples, lm, mae, texts, trainer

BYTES = load_tokenizer("bytes")
UNMASKED = {"text_mask_ratio": 0.0}
BARE = {"rendering": {"prefix": ""}}


def drawn(text, width=1024, black_patch=True, **settings):
    image = TextRenderer(width=width, **settings).render(text).image
    return trim_white_tail(patchify(image), black_patch)


def targets(batch, tokenizer=BYTES):
    return [tokenizer.decode(tokens) for tokens in batch["inputs"].tokens]


def word_tokenizer():
    """It has no <mask>."""
    vocabulary = ["</s>", "?", *(f"▁{word}" for word in WORDS)]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(vocabulary)}, "?"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def test_without_text_masks_the_target_is_the_drawn_string():
    batch = examples(mae(), [{"text": "one\ntwo </s>"}], **UNMASKED)
    assert torch.equal(batch["inputs"].patches, drawn("one\ntwo </s>"))
    assert targets(batch) == ["Beginning of the sequence: one//two </s>"]
    assert BYTES.eos_token_id not in batch["inputs"].tokens[0]


def test_tokens_are_drawn_as_their_text():
    records = [{"text": "Grüße"}, {"tokens": BYTES.encode("Grüße")}]
    inputs = examples(mae(), records, **UNMASKED)["inputs"]
    assert torch.equal(*inputs.split(inputs.patches))


def test_masks_are_drawn_merged_and_the_models_tokenizer_gains_no_token():
    tokenizer = word_tokenizer()
    module, size = mae(tokenizer=tokenizer), len(tokenizer)
    batch = examples(module, [{"text": "red green blue"}], text_mask_ratio=1.0)
    assert torch.equal(batch["inputs"].patches, drawn("<mask>"))
    assert targets(batch, tokenizer) == ["red green blue"]
    assert len(module.tokenizer) == module.model.config.vocab_size == size


def test_the_target_of_a_masked_text_that_does_not_fit_is_cut_in_proportion():
    text = " ".join(WORDS * 3)
    batch = examples(mae({"image_width": 512}), [{"text": text}], text_mask_ratio=1e-9)
    renderer = TextRenderer(width=512)
    kept = len(text) * len(renderer.render(text).text) // len(renderer.prepare(text))
    assert targets(batch) == [text[:kept]] and 0 < kept < len(text)


def test_long_records_become_whole_words_and_characters_and_lose_nothing():
    text = "río verde über Straße " * 4 + "ж" * 30
    pieces = targets(examples(mae(), [{"text": text}], max_length=17, **UNMASKED, **BARE))
    assert "".join(pieces) == text
    assert all(len(piece.encode()) <= 17 for piece in pieces)
    assert all(piece.startswith((" ", "ж")) for piece in pieces[1:])


def test_with_no_tokenizer_a_long_record_fills_one_image_after_another():
    module, text = mae({"text_decoder": False}, tokenizer=None), " ".join(WORDS * 10)
    data = attached(module, ScreenshotDataModule([{"text": text}]))
    pieces = [example["text"] for example in data.train_dataloader().dataset]
    assert len(pieces) > 3 and "".join(pieces) == text
    assert "unfit" not in next(iter(data.train_dataloader()))["shortfalls"]["counts"]


def test_masks_are_new_each_epoch_but_fixed_in_evaluation():
    def masks(loader, epoch):
        loader.sampler.set_epoch(epoch)
        inputs = next(iter(loader))["inputs"]
        return inputs.mask.tolist(), inputs.patches.sum().item()

    record = [{"text": " ".join(WORDS)}]
    data = attached(mae(), ScreenshotDataModule(record, record))
    first, second = (masks(data.train_dataloader(), epoch) for epoch in (0, 1))
    assert first[0] != second[0] and first[1] != second[1]
    assert masks(data.val_dataloader(), 0) == masks(data.val_dataloader(), 1)


def test_records_bring_their_own_image_font_size_and_patch_mask(tmp_path):
    image = TextRenderer(width=300, prefix="").render("ready").image
    image.save(tmp_path / "ready.png")
    mask = [index == 2 for index in range(64)]
    records = [
        {"image": image, "text": "ready"},
        {"image": str(tmp_path / "ready.png")},
        {"text": "small", "font_size": 7, "patch_mask": mask},
    ]
    batch = examples(mae(), records, **UNMASKED)
    inputs = batch["inputs"]
    expected = [drawn("ready", prefix="")] * 2 + [drawn("small", font_size=7)]
    assert torch.equal(inputs.patches, torch.cat(expected))
    assert targets(batch)[:2] == ["ready", ""]
    assert np.flatnonzero(inputs.mask[-len(expected[2]) :]).tolist() == [2]


def test_a_table_gives_what_json_gives(tmp_path):
    table = 'text;font_size;tokens\nsalt;7;\niron;;\n;;"[70, 71]"\n'
    (tmp_path / "a.csv").write_text(table)
    records = [{"text": "salt", "font_size": 7}, {"text": "iron"}, {"tokens": [70, 71]}]
    ours, theirs = (examples(mae(), source)["inputs"] for source in (tmp_path / "a.csv", records))
    assert torch.equal(ours.patches, theirs.patches)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"words": "a"}, "'text' is missing"),
        ({"tokens": [1, 260]}, "token 1 has the id 260, outside"),
        ({"tokens": [1.5]}, "whole numbers"),
        ({"text": "a", "patch_mask": [0, 1]}, "2 entries, but the image has 64"),
        ({"text": "a", "font_size": "big"}, "positive number"),
        ({"image": Image.new("L", (9, 17))}, "17 high"),
        ({"image": b"no image"}, "not in a format"),
    ],
)
def test_a_bad_record_is_named(record, message):
    with pytest.raises(RelitError, match=f"val, item 2: .*{message}"):
        examples(mae(), [{"text": "fine"}, record])


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (mae, {"rendering": {"width": 32}}, "no setting width"),
        (mae, {"max_length": 257}, "only 256 positions"),
        (mae, {"patch_mask_ratio": 2}, "from 0 to 1"),
        (lm, {"text_mask_ratio": 0.25}, "leave the mask ratios out"),
        (lm, {"sequence_length": 20}, "the image alone takes 20"),
        (lambda: mae({"vocab_size": 9}, tokenizer=None), {}, "has no tokenizer"),
    ],
)
def test_bad_options_are_refused(module, options, message):
    with pytest.raises(RelitError, match=message):
        examples(module(), texts(1), **options)


@pytest.mark.parametrize("drawn_tokens", [0, 9, 10, 200])
def test_a_decoders_text_starts_at_the_first_token_not_drawn(drawn_tokens):
    text = "salt and ümlauts " * 5  # The tenth byte is half of the ü.
    batch = examples(lm(), [{"text": text}], drawn_tokens=drawn_tokens)
    fits = TextRenderer(width=256, prefix="").render(text).text
    shown = {0: "", 9: text[:9], 10: text[:9], 200: fits}[drawn_tokens]
    assert torch.equal(batch["inputs"].patches, drawn(shown, 256, black_patch=False, prefix=""))
    assert targets(batch) == [text[len(shown) :]]


def test_the_papers_sequence_has_252_text_tokens_and_the_cut_is_counted():
    batch = examples(lm({"image_width": 8192}), [{"text": "iron" * 128}])
    assert len(batch["inputs"].tokens[0]) == 252
    assert batch["shortfalls"]["counts"]["cut tokens"] == 4


def test_a_pair_is_joined_by_a_newline_and_the_answer_ends_the_text():
    records = [{"text": "a", "text_pair": "b", "label": 1}]
    options = {"classes": [0, 1], "label_words": {0: "no", 1: "yes"}}
    batch = examples(mae(task="generate"), records, **options)
    assert torch.equal(batch["inputs"].patches, drawn("a//b")) and not batch["inputs"].mask.any()
    assert (targets(batch), batch["true_labels"]) == (["yes</s>"], ["1"])


def test_a_collator_works_on_flattened_patches():
    def collator(rows):
        labels = [row.pop("labels") for row in rows]
        padded = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
        return default_collate(rows) | {"labels": padded}

    own, theirs = (examples(mae(), texts(3), collator=c) for c in (None, collator))
    assert torch.equal(own["inputs"].patches, theirs["inputs"].patches)
    assert own["inputs"].mask.tolist() == theirs["inputs"].mask.tolist()
    assert targets(own) == targets(theirs)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_what_drawing_loses_is_added_up_and_reported(tmp_path, caplog, num_workers):
    records = [{"text": "漢字"}] * 3 + [{"text": "wide " * 40}, {"text": "gy", "font_size": 12}]
    clipped = TextRenderer(prefix="").draw("gy", 12).clipped
    data = ScreenshotDataModule(records, batch_size=2, num_workers=num_workers, **UNMASKED, **BARE)
    with caplog.at_level(logging.WARNING, "relit"):
        trainer(tmp_path, max_epochs=2).fit(mae(), data)
    totals = [line for line in caplog.messages if line.startswith("train, all 10 examples")]
    assert clipped and any(line.endswith(f"baseline): {2 * clipped}") for line in totals)
    assert any(line.endswith("lost their end: 2") for line in totals)
    assert any("boxes, 12 in all (U+6F22" in line for line in totals)
    assert sum("train, first" in line and "boxes" in line for line in caplog.messages) == 1


def test_the_font_and_settings_travel_with_the_export(tmp_path, caplog):
    font = shutil.copy(fontpkg.path("Noto Sans", nearest=True), tmp_path / "own.ttf")
    module, rendering = mae(), {"font": str(font), "font_size": 8, "prefix": "> "}
    examples(module, texts(1), rendering=rendering)
    module._write_export(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["rendering"]
    assert saved == TextRenderer(width=1024, **rendering).settings()

    def fine_tuning(**options):
        records = [{"text": "salt", "label": 0}]
        return examples(PixelClassifierModule(tmp_path), records, classes=[0, 1], **options)

    assert torch.equal(fine_tuning()["inputs"].patches, drawn("salt", font_size=8, prefix="> "))
    shutil.copy(fontpkg.path("Noto Sans Arabic", nearest=True), font)
    with pytest.raises(RelitError, match="differs from the saved"):
        fine_tuning()
    fine_tuning(rendering={"font": "Noto Sans"})  # The same font, from another place.
    fine_tuning(rendering={"font": "Noto Sans", "font_size": 9})
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warnings == ["the model learnt from other pixels: font_size was 8 and is now 9"]


@pytest.mark.parametrize(
    ("labels", "options", "classes"),
    [
        ([10, 9, 2.0], {}, ["2", "9", "10"]),
        (["b", " a"], {}, ["a", "b"]),
        ([True, False], {}, ["false", "true"]),
        (["0.5", "2"], {}, None),
        ([1, 2], {"regression": True}, None),
        (["a"], {"classes": ["b", "a"]}, ["b", "a"]),
    ],
)
def test_the_training_labels_decide_the_head(labels, options, classes):
    module = PixelClassifierModule(MAE)
    attached(module, ScreenshotDataModule([{"text": "a", "label": x} for x in labels], **options))
    assert list(module.model.config.id2label.values()) == (classes or ["score"])
    assert module.model.head[-1].out_features == len(classes or ["score"])


def test_a_class_that_training_lacks_is_named():
    train, val = ([{"text": "a", "label": label} for label in row] for row in ([0, 1], [1, -1]))
    with pytest.raises(RelitError, match=r"val, item 2: the label '-1' is none of .*\(0, 1\)"):
        attached(PixelClassifierModule(MAE), ScreenshotDataModule(train, val))


def test_it_works_without_a_module():
    batch = next(iter(ScreenshotDataModule("pydoc:topics", batch_size=2).train_dataloader()))
    assert batch["inputs"].num_examples == 2 and batch["inputs"].patches.shape[1] == 768
