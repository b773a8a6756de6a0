"""ImageDataModule's sources, crops and masks, and the export of a photo model."""

import shutil

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import ViTMAEConfig, ViTMAEForPreTraining

import relit
from relit import RelitError
from relit.datamodules import ImageDataModule
from relit.lit_modules import PixelMAEModule
from tests.support.tiny_pixels import PHOTO, SIZES, attached, mae, trainer


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "photos" / "more").mkdir(parents=True)
    for name in ("a.png", "b.JPG", "more/c.webp", "more/d.png"):
        pixels = rng.integers(0, 256, (40, 50, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def validation(source, config=PHOTO, **options):
    data = ImageDataModule(val=source, batch_size=100, **options)
    loader = attached(PixelMAEModule(config), data, "validate").val_dataloader()
    return next(iter(loader))["inputs"]


def test_every_kind_of_source_gives_the_same_batch(folder, tmp_path, caplog):
    files = sorted(str(path) for path in folder.rglob("*.*"))
    (folder / "notes.txt").write_text("not a photo")
    table = datasets.Dataset.from_dict({"image": files}).cast_column("image", datasets.Image())
    datasets.Dataset.from_dict({"image": files}).to_parquet(tmp_path / "paths.parquet")
    expected = validation(folder)
    assert expected.masked_lengths.tolist() == [12] * 4 and expected.lengths.tolist() == [16] * 4
    assert any("skipped 1 file" in line and "notes.txt" in line for line in caplog.messages)
    images = [Image.open(file).copy() for file in files]
    for source in (files, images, table, tmp_path / "paths.parquet"):
        assert torch.equal(validation(source).patches, expected.patches)


def test_all_the_real_photos_load_and_rotated_ones_agree(shared_data):
    inputs = validation([shared_data / "photos" / name for name in ("cmyk", "exif", "skimage")])
    assert inputs.num_examples == 18
    portraits = torch.stack(inputs.split(inputs.patches)[1:6]).float()
    assert (portraits - portraits[0]).abs().mean(dim=(1, 2)).max() < 3


def test_a_white_photo_is_attended_everywhere_and_grey_models_get_one_channel():
    inputs = validation([Image.new("RGB", (9, 9), "white")], PHOTO | {"num_channels": 1})
    assert inputs.patches.shape == (16, 64) and inputs.patches.min() == 255


@pytest.mark.parametrize("name", ["a.png", "b.JPG"])
def test_a_broken_image_is_named_before_training(folder, name):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(RelitError, match=f"^{folder / name}: cannot be read"):
        attached(PixelMAEModule(PHOTO), ImageDataModule(folder))


def test_a_moved_folder_is_the_same_data_and_a_changed_photo_is_not(folder, tmp_path):
    def identity(place):
        return ImageDataModule(place).train_dataloader().state_dict()

    moved = shutil.copytree(folder, tmp_path / "moved")
    assert identity(moved) == identity(folder)
    Image.new("RGB", (9, 9)).save(moved / "a.png")
    assert identity(moved) != identity(folder)


def test_training_crops_change_with_the_epoch(folder):
    loader = attached(PixelMAEModule(PHOTO), ImageDataModule(folder / "a.png")).train_dataloader()
    first, again = (next(iter(loader))["inputs"].patches for _ in range(2))
    loader.sampler.set_epoch(1)
    assert torch.equal(first, again)
    assert not torch.equal(first, next(iter(loader))["inputs"].patches)


def test_a_text_decoder_is_refused(folder):
    with pytest.raises(RelitError, match="text_decoder: false"):
        attached(mae(), ImageDataModule(folder))


def test_a_photo_run_exports_a_vit_mae_that_scores_the_same(folder, tmp_path):
    sizes = {part + name: size for part in ("", "decoder_") for name, size in SIZES.items()}
    module = PixelMAEModule(ViTMAEConfig(image_size=32, patch_size=8, **sizes))
    data = ImageDataModule(folder, folder, mask_ratio=0.5)
    results = relit.fit(trainer(tmp_path / "run", max_epochs=1), module, data)
    export = tmp_path / "run" / "model"
    theirs, report = ViTMAEForPreTraining.from_pretrained(export, output_loading_info=True)
    assert not report["missing_keys"] and theirs.config.mask_ratio == 0.5
    again = PixelMAEModule(export)
    (scores,) = trainer(tmp_path).validate(again, data, verbose=False)
    assert scores["eval_mae_loss"] == pytest.approx(results["eval_mae_loss"], abs=1e-5)
    assert (tmp_path / "run" / "images" / "eval_image_pred_mask.png").exists()
    assert again.reconstruct(str(folder / "a.png")).width > 3 * 32
