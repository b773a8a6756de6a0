"""The pictures of pixel models, and where ImageLogger sends them."""

import errno
import os

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from PIL import Image

from relit.callbacks import ImageLogger
from relit.datamodules import ScreenshotDataModule
from relit.patches import standardize
from relit.rendering import TextRenderer
from relit.tasks.sheets import sheet
from tests.support.pictures import contains
from tests.support.tiny_pixels import WORDS, examples, lm, mae, texts, trainer

NAMES = ["eval_image_input", "eval_image_pred", "eval_image_pred_mask", "eval_reconstruction"]


def fit(folder, module, *callbacks, **options):
    data = ScreenshotDataModule(texts(4), texts(5, seed=1), batch_size=2, drawn_tokens=9)
    torch.manual_seed(1)
    trainer(folder, callbacks=list(callbacks), **{"max_epochs": 2} | options).fit(module, data)
    return module


def test_a_perfect_prediction_is_drawn_as_the_input_and_masks_are_tinted():
    module = mae().eval()
    mask = [index in (1, 2) for index in range(64)]
    batch = examples(module, [{"text": "salt", "patch_mask": mask}])
    perfect = standardize(batch["inputs"].patches / 255)
    module.model.image_decoder.head.register_forward_hook(lambda *arguments: perfect)
    (images,) = module.pictures(batch, 4, predict=True)
    assert np.array_equal(images["image_pred"], images["image_input"])
    expected = images["image_input"].astype(float)
    expected[:, 16:48, 0] = np.rint(0.7 * expected[:, 16:48, 0] + 76.5)
    assert np.array_equal(images["image_pred_mask"], expected)
    assert "true patch's mean and variance" in module.picture_caption
    assert mae({"norm_pix_loss": False}).picture_caption == ""


def test_the_overview_shows_what_was_hidden_and_only_the_predictions_for_that():
    module = mae().eval()
    mask = [index in (1, 2) for index in range(64)]
    batch = examples(module, [{"text": "salt and iron", "patch_mask": mask}])
    (images,) = module.pictures(batch, 1, predict=True)
    original, predicted = (images[name][:, :80] for name in ("image_input", "image_pred"))
    masked, filled = original.copy(), original.copy()
    masked[:, 16:48], filled[:, 16:48] = 160, predicted[:, 16:48] * [1, 0.93, 0.6]
    overview = sheet([images])
    assert all(contains(overview, row, zoom=2) for row in (masked, filled, original))
    assert not contains(overview, predicted, zoom=2)


def test_a_decoder_has_no_overlay_and_leaves_unattended_patches_black():
    module = lm().eval()
    batch = examples(module, [{"text": "salt"}])
    (images,) = module.pictures(batch, 1, predict=True)
    end = 16 * batch["inputs"].lengths[0]
    assert list(images) == ["image_input", "image_pred"]
    assert not images["image_pred"][:, end:].any() and images["image_input"][:, end:].all()


def test_a_full_strip_is_folded_into_lines_with_nothing_lost():
    strip = np.array(TextRenderer().render(" ".join(WORDS * 30)).image)
    folded = np.array(sheet([{"image_input": strip, "image_pred": 255 - strip}]))
    assert folded.shape[1] < 1000
    for start in (0, 768 * 5, 768 * 10):
        line = strip[:, start : start + 768]
        assert contains(folded, line) and contains(folded, 255 - line)
    short = np.array(TextRenderer().render("salt").image)
    assert sheet([{"image_input": short}]).height < 100


def test_pictures_are_of_fixed_examples_and_do_not_change_training(tmp_path):
    plain = fit(tmp_path / "plain", mae())
    state = torch.get_rng_state()
    logged = fit(tmp_path, mae(), ImageLogger(3, every_n_steps=3))
    torch.testing.assert_close(logged.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)
    expected = [f"{name}-{step:07}" for name in NAMES for step in (2, 4)]
    expected += [f"train_image_input-{step:07}" for step in (0, 2, 3)]
    files = {path.stem: path.read_bytes() for path in (tmp_path / "images").iterdir()}
    assert sorted(files) == expected
    assert files["eval_image_input-0000002"] == files["eval_image_input-0000004"]
    assert files["eval_image_pred-0000002"] != files["eval_image_pred-0000004"]
    assert not any("image" in name for name in logged.trainer.callback_metrics)


def test_tensorboard_gets_the_same_pixels(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = TensorBoardLogger(tmp_path, "", "board")
    fit(tmp_path, mae(), ImageLogger(), logger=logger, max_epochs=1, log_every_n_steps=1)
    events = EventAccumulator(logger.log_dir).Reload()
    assert sorted(events.Tags()["images"]) == [*NAMES, "train_image_input"]
    (event,) = events.Images("eval_reconstruction")
    (tmp_path / "sent.png").write_bytes(event.encoded_image_string)
    saved = tmp_path / "images" / "eval_reconstruction-0000002.png"
    with Image.open(tmp_path / "sent.png") as sent, Image.open(saved) as image:
        assert event.step == 2 and sent.tobytes() == image.tobytes()


@pytest.mark.slow
def test_wandb_gets_them_too(tmp_path):
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    try:
        fit(tmp_path, mae(), ImageLogger(), logger=logger, max_epochs=1, log_every_n_steps=1)
    finally:
        logger.experiment.finish()
    sent = sorted(path.name for path in tmp_path.glob("wandb/offline*/files/media/images/*.png"))
    assert [name.rsplit("_", 2)[0] for name in sent] == [*NAMES, "train_image_input"]


@pytest.mark.parametrize("make", [mae, lm])
def test_reconstruct_shows_the_text_and_leaves_the_module_as_it_was(make):
    module = make()
    state = torch.get_rng_state()
    picture = module.reconstruct("salt and iron")
    prefix, zoom = ({}, 2) if make is mae else ({"prefix": ""}, 3)
    image = TextRenderer(width=240, **prefix).render("salt and iron").image
    assert contains(picture, np.array(image)[:, :80], zoom)
    assert picture.tobytes() == module.reconstruct("salt and iron").tobytes()
    assert module.model.training and torch.equal(torch.get_rng_state(), state)
    assert contains(module.reconstruct(image), np.array(image)[:, :80], zoom)


def test_of_failures_to_save_a_picture_only_a_full_disk_ends_the_run(tmp_path, monkeypatch, caplog):
    def save(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Image.Image, "save", save)
    number = errno.EIO
    fit(tmp_path / "flaky", mae(), ImageLogger())
    assert "a picture was not saved" in caplog.text
    number = errno.EDQUOT
    with pytest.raises(OSError, match=r"train_image_input-0+\.png"):
        fit(tmp_path / "full", mae(), ImageLogger())
