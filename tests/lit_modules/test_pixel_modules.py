"""The three pixel modules: how they start, what they score, and what they export."""

import json
import math
import random

import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import HalfPrecision
from PIL import Image
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.functional import classification
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    LlamaConfig,
    LlamaForCausalLM,
)

import relit
from relit import RelitError
from relit.callbacks import FreezeBackbone, FreezeEmbeddings
from relit.datamodules import ScreenshotDataModule
from relit.lit_modules import PixelClassifierModule, PixelLMModule, PixelMAEModule
from relit.metrics.labels import class_scores, score_correlation
from relit.models.loading import load_tokenizer
from relit.models.pixel.pixels import squared_error
from relit.patches import standardize, to_flattened_patches
from relit.rendering import TextRenderer
from tests.support.tiny_pixels import (
    LM,
    MAE,
    NO_DROPOUT,
    PHOTO,
    SIZES,
    examples,
    labelled,
    lm,
    mae,
    texts,
    trainer,
)

BARE = {"rendering": {"prefix": ""}}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretraining")
    data = ScreenshotDataModule(texts(4), **BARE)
    relit.fit(trainer(folder, max_steps=1), mae(NO_DROPOUT), data)
    return folder / "model"


def predictions(folder, split):
    lines = (folder / split / "predictions.jsonl").read_text().splitlines()
    return [json.loads(line)["prediction"] for line in lines]


def test_the_export_loads_with_transformers_and_as_pretrained(export):
    theirs, ours = AutoModel.from_pretrained(export), PixelMAEModule(export)
    torch.testing.assert_close(theirs.state_dict(), ours.model.state_dict(), atol=0, rtol=0)
    assert ours.model.training and len(ours.tokenizer) == theirs.config.vocab_size == 260
    encoder = PixelClassifierModule(export).model.encoder
    torch.testing.assert_close(encoder.state_dict(), theirs.encoder.state_dict(), atol=0, rtol=0)


def test_components_are_logged_unweighted_and_perplexity_is_the_texts(tmp_path):
    def scores(module):
        data = ScreenshotDataModule(val=texts(5), drawn_tokens=9)
        return trainer(tmp_path).validate(module, data, verbose=False)[0]

    plain, weighted = scores(mae()), scores(mae(mae_weight=2, text_weight=0.5, dice_weight=3))
    parts = [plain[f"eval_{name}_loss"] for name in ("mae", "text", "dice")]
    assert parts == [weighted[f"eval_{name}_loss"] for name in ("mae", "text", "dice")]
    assert plain["eval_loss"] == pytest.approx(parts[0] + parts[1])
    assert weighted["eval_loss"] == pytest.approx(2 * parts[0] + parts[1] / 2 + 3 * parts[2])
    causal = scores(lm(pixel_weight=5))
    assert causal["eval_perplexity"] == pytest.approx(math.exp(causal["eval_text_loss"]), rel=1e-5)


@pytest.mark.parametrize("make", [lambda **o: mae(NO_DROPOUT, **o), lm])
def test_label_smoothing_changes_only_the_texts_training_loss(make):
    plain, smooth = make(), make(label_smoothing=0.5)
    batch = examples(plain, texts(3), drawn_tokens=9)
    expected, got = plain(batch), smooth(batch)
    assert [name for name in got if got[name].total != expected[name].total] == ["text_loss"]
    assert smooth.eval()(batch)["text_loss"].total == plain.eval()(batch)["text_loss"].total


def test_a_foreign_batch_of_flattened_patches_gives_the_same_logits():
    module = PixelClassifierModule(MAE).eval()
    ours = examples(module, [{"text": "salt", "label": 0}], classes=[0, 1], **BARE)
    flattened = to_flattened_patches(TextRenderer(width=1024, prefix="").render("salt").image)
    length = ours["inputs"].lengths[0]
    flattened[0, length - 1, 2:] = 0
    theirs = {"flattened_patches": flattened, "attention_mask": torch.arange(64)[None] < length}
    assert torch.equal(module.eval()(theirs), module(ours))


@pytest.mark.parametrize("form", ["folder", "network"])
def test_a_llama_continues_with_its_own_text_loss(tmp_path, form):
    tokenizer = load_tokenizer("bytes")
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=260, bos_token_id=256, **SIZES))
    ids = torch.tensor([[256, *tokenizer.encode("salt and iron")]])
    logits = llama(ids).logits[0, :-1]
    llama.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    module = PixelLMModule(tmp_path if form == "folder" else llama, tokenizer=tokenizer)
    assert [module.model.config.newline_token_id] == tokenizer.encode("\n")
    batch = examples(module, [{"text": "salt and iron"}], drawn_tokens=0, unscored_tokens=5)
    total, size = module(batch)["text_loss"]
    # The three added tokens start as the mean row, so their logit is the mean logit.
    logits = torch.cat([logits, logits.mean(1, keepdim=True).expand(-1, 3)], dim=1)
    assert size == 8
    torch.testing.assert_close(total / size, torch.nn.CrossEntropyLoss()(logits[5:], ids[0, 6:]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mae({"hidden_sise": 8}), "no setting hidden_sise"),
        (lambda: lm(settings={"width": 8}), "no setting width"),
        (lambda: PixelMAEModule({"model_type": "bert"}), "pretrained is a bert model"),
        (lambda: PixelLMModule({"model_type": "gpt2"}), "cannot read patches"),
        (lambda: PixelMAEModule(torch.nn.Linear(1, 1)), "a ready Linear"),
        (lambda: mae(mae_weight=-1), "at least 0"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(RelitError, match=message):
        build()


def test_a_classifier_learns_exports_and_predicts_in_order(export, tmp_path):
    def module():
        torch.manual_seed(0)
        return PixelClassifierModule(export, lr=1e-2, metrics={"mine": MulticlassAccuracy(3)})

    train, test = labelled(24, (10, 9, 8)), labelled(6, (10, 9, 8), seed=1)
    data = ScreenshotDataModule(train, test=test, batch_size=12)
    results = relit.fit(trainer(tmp_path, max_epochs=12), module(), data)
    assert [results[f"test_{name}"] for name in ("accuracy", "f1", "matthews")] == [100] * 3
    assert results["test_mine"] == 1
    network = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    assert network.config.id2label == {0: "8", 1: "9", 2: "10"}
    assert relit.fit(trainer(tmp_path, max_epochs=12), module(), data) == results

    unlabelled = ScreenshotDataModule(
        predict=[{"text": t} for t in ("iiiii", "MMMMM", "", "ooooo")]
    )
    checkpoint = max((tmp_path / "checkpoints").iterdir())
    restored = PixelClassifierModule.load_from_checkpoint(checkpoint, metrics=None)
    for trained in (PixelClassifierModule(tmp_path / "model"), restored):
        trainer(tmp_path).predict(trained, unlabelled)
        first, second, _, last = predictions(tmp_path, "predict")
        assert (first, second, last) == (10, 9, 8)


def test_trained_weights_are_never_scored_under_other_classes(tmp_path, caplog):
    records, checkpoint = labelled(2, ("a", "b")), tmp_path / "trained.ckpt"
    module, fitted = PixelClassifierModule(MAE), trainer(tmp_path, max_steps=1)
    fitted.fit(module, ScreenshotDataModule(records))
    fitted.save_checkpoint(checkpoint)
    swapped = ScreenshotDataModule(records, test=records, classes=["b", "a"])
    for tested, path in ((module, None), (PixelClassifierModule(MAE), checkpoint)):
        with pytest.raises(RelitError, match=r"trained on the classes \['a', 'b'\]"):
            trainer(tmp_path).test(tested, swapped, ckpt_path=path)
    trainer(tmp_path, max_steps=1).fit(module, swapped)
    assert "its output layer starts anew" in caplog.text


def test_a_checkpoint_that_learnt_from_other_pixels_is_reported(export, tmp_path, caplog):
    checkpoint = max((export.parent / "checkpoints").iterdir())
    data = ScreenshotDataModule(val=texts(1), rendering={"prefix": "", "font_size": 8})
    trainer(tmp_path).validate(mae(), data, ckpt_path=checkpoint, verbose=False)
    assert "other pixels: font_size was 10 and is now 8" in caplog.text


def test_a_language_model_with_no_start_token_takes_the_tokenizers():
    network = LlamaForCausalLM(LlamaConfig(vocab_size=260, bos_token_id=None, **SIZES))
    module = PixelLMModule(network, tokenizer="bytes")
    assert module.model.config.text_config.bos_token_id == 256


def test_an_oblong_photo_model_crops_what_it_reconstructs():
    module = PixelMAEModule(PHOTO | {"image_width": 48})
    picture = module.reconstruct(Image.new("RGB", (200, 100), (0, 0, 255)))
    assert (np.array(picture) == (0, 0, 255)).all(axis=-1).sum() >= 32 * 48


def test_targets_keep_their_precision_when_the_default_dtype_is_half():
    module = mae()
    patches = examples(module, texts(2))["inputs"].patches
    exact = standardize(patches / 255)
    with HalfPrecision("bf16-true").forward_context():
        assert squared_error(module.model.config, exact, patches) == 0


def test_a_classifier_learns_scores(export, tmp_path):
    torch.manual_seed(0)
    records = labelled(24, (0.5, -1.0, 2.0))
    module = PixelClassifierModule(export, lr=1e-2, pooling="mean")
    data = ScreenshotDataModule(records, test=records, batch_size=12)
    results = relit.fit(trainer(tmp_path, max_epochs=12), module, data)
    errors = torch.tensor(predictions(tmp_path, "test")) - torch.tensor([0.5, -1.0, 2.0] * 8)
    assert results["test_loss"] == pytest.approx(errors.square().mean().item(), rel=1e-4)
    assert results["test_spearman"] > 90


def test_generated_answers_are_scored_against_the_true_labels(export, tmp_path):
    torch.manual_seed(0)
    module = PixelMAEModule(export, lr=2e-2, task="generate", max_new_tokens=4)
    test = labelled(4, (0, 1), seed=1)
    data = ScreenshotDataModule(labelled(8, (0, 1)), test=test, label_words={0: "n", 1: "y"})
    (before,) = trainer(tmp_path).test(module, data, verbose=False)
    assert (before["test_accuracy"], before["test_unrecognised"]) == (0, 100)
    assert before["test_hit_limit_percent"] == 100 and module.model.image_decoder is None
    results = relit.fit(trainer(tmp_path, max_epochs=30), module, data)
    assert (results["test_accuracy"], results["test_hit_limit_percent"]) == (100, 0)
    exported = PixelMAEModule(tmp_path / "model", task="generate")
    trainer(tmp_path).predict(exported, ScreenshotDataModule(predict=test))
    assert predictions(tmp_path, "predict") == [0, 1, 0, 1]
    quick = PixelMAEModule(tmp_path / "model", task="generate", prediction_loss_only=True)
    (scores,) = trainer(tmp_path).test(quick, data, verbose=False)
    assert scores["test_loss"] == pytest.approx(results["test_loss"])
    assert "test_accuracy" not in scores


@pytest.mark.parametrize("count", [2, 4])
def test_class_scores_equal_torchmetrics(count):
    rng = random.Random(count)
    true = [rng.randrange(count) for _ in range(60)]
    said = [label if rng.random() < 0.5 else rng.randrange(count) for label in true]
    names = [str(index) for index in range(count)]
    both = torch.tensor(said), torch.tensor(true)
    f1 = classification.multiclass_f1_score(*both, count, average=None)
    assert class_scores(list(map(str, said)), list(map(str, true)), names) == pytest.approx(
        {
            "accuracy": 100 * (both[0] == both[1]).float().mean().item(),
            "f1": 100 * (f1[1] if count == 2 else f1.mean()).item(),
            "matthews": 100 * classification.multiclass_matthews_corrcoef(*both, count).item(),
        },
        rel=1e-5,
    )


def test_no_answer_is_wrong():
    assert class_scores([None, "b"], ["a", "b"], ["a", "b"])["accuracy"] == 50
    # Ranks 4, 1, 2, 3 against 1, 2, 3, 4: 1 - 6 * 12 / (4 * 15).
    assert score_correlation([None, 2, 3, 3.5], [1, 2, 3, 4]) == pytest.approx(
        {"spearman": -20}, abs=1e-3
    )


@pytest.mark.parametrize(
    ("make", "callback", "frozen"),
    [
        (mae, FreezeEmbeddings, ("encoder.projection", "text_decoder.tokens", "text_decoder.pos")),
        (mae, FreezeBackbone, ("encoder.",)),
        (lm, FreezeEmbeddings, ("projection", "language_model.model.embed_tokens")),
        (lm, FreezeBackbone, ("language_model.",)),
        (lambda: PixelClassifierModule(MAE), FreezeBackbone, ("encoder.",)),
        (lambda: PixelClassifierModule(MAE), FreezeEmbeddings, ("encoder.projection",)),
    ],
)
def test_freeze_callbacks_hold_their_weights_and_then_let_go(tmp_path, make, callback, frozen):
    module, steps = make(), []

    class Watch(callback):
        def on_train_batch_start(self, trainer, *arguments):
            super().on_train_batch_start(trainer, *arguments)
            self.before = {n: p.detach().clone() for n, p in module.model.named_parameters()}

        def on_train_batch_end(self, *arguments):
            now = dict(module.model.named_parameters())
            steps.append({name for name in now if torch.equal(now[name], self.before[name])})

    records = [record | {"label": i % 2} for i, record in enumerate(texts(16))]
    data = ScreenshotDataModule(records, batch_size=8, drawn_tokens=9)
    trainer(tmp_path, max_epochs=1, callbacks=[Watch(freeze_epochs=0.5)]).fit(module, data)
    names = {name for name, _ in module.model.named_parameters() if name.startswith(frozen)}
    assert names and steps == [names, set()]


def test_a_tokenizer_that_the_data_brings_sets_the_special_ids():
    module = PixelLMModule(LM)
    examples(module, texts(1), tokenizer="bytes")
    assert module.model.config.text_config.bos_token_id == module.tokenizer.bos_token_id == 256
