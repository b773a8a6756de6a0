"""To and from ViT-MAE, against transformers' own model and image processor."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from transformers import ViTMAEForPreTraining
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

from relit import RelitError
from relit.models.pixel import PatchBatch, export_vit_mae, from_vit_mae
from relit.patches import patchify
from tests.models.test_pixel_networks import examples, tiny

BASE = "facebook/vit-mae-base"


def read_photo(path):
    with Image.open(path) as image:
        return ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (224, 224))


@torch.no_grad()
def their_loss_and_our_batch(model, processor, photos):
    pixels = processor(photos, return_tensors="pt").pixel_values
    patches = [patchify(photo) for photo in photos]
    noise = torch.rand(len(photos), len(patches[0]), generator=torch.Generator().manual_seed(0))
    output = model(pixels, noise=noise)
    return output.loss, PatchBatch.collate(patches, output.mask.bool().numpy())


@torch.no_grad()
def our_loss(model, batch):
    total, size = model(batch)["mae_loss"]
    return total / size


@pytest.mark.slow
def test_vit_mae_base_gives_transformers_loss_and_goes_back_unchanged(shared_data, tmp_path):
    folders = [shared_data / "photos" / name for name in ("gb82", "exif", "cmyk")]
    photos = [read_photo(min(folder.iterdir())) for folder in folders]
    theirs, ours = ViTMAEForPreTraining.from_pretrained(BASE), from_vit_mae(BASE)
    processor = ViTImageProcessorPil.from_pretrained(BASE)
    expected, batch = their_loss_and_our_batch(theirs, processor, photos)
    assert ours.training  # So the loss also shows that its dropout of 0 has replaced ours.
    assert batch.masked_lengths.tolist() == [147] * 3
    torch.testing.assert_close(our_loss(ours, batch), expected, atol=1e-5, rtol=0)

    export_vit_mae(ours, tmp_path)
    back = ViTMAEForPreTraining.from_pretrained(tmp_path)
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    saved = ViTImageProcessorPil.from_pretrained(tmp_path)
    assert their_loss_and_our_batch(back, saved, photos)[0] == expected


@pytest.mark.parametrize("norm_pix_loss", [True, False])
@pytest.mark.parametrize("normalize_targets", [True, False])
def test_an_exported_photo_model_keeps_its_loss(tmp_path, norm_pix_loss, normalize_targets):
    model = tiny(
        image_height=64,
        image_width=64,
        image_mean=[0.3, 0.5, 0.6],
        norm_pix_loss=norm_pix_loss,
        normalize_targets=normalize_targets,
    )
    export_vit_mae(model, tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), dtype=np.uint8)
    expected, batch = their_loss_and_our_batch(
        ViTMAEForPreTraining.from_pretrained(tmp_path),
        ViTImageProcessorPil.from_pretrained(tmp_path),
        [Image.fromarray(photo) for photo in pixels],
    )
    for network in (model, from_vit_mae(tmp_path)):
        torch.testing.assert_close(our_loss(network, batch), expected, atol=1e-5, rtol=0)


def test_a_vit_mae_can_start_a_strip_model(tmp_path):
    photo = tiny(image_height=64, image_width=64, normalize_targets=True, text_decoder=False)
    export_vit_mae(photo, tmp_path)
    text = {"text_hidden_size": 24, "text_num_hidden_layers": 1, "vocab_size": 30}
    strip = from_vit_mae(tmp_path, image_height=16, image_width=8176, text_decoder=True, **text)
    for name, weight in photo.named_parameters():
        assert torch.equal(strip.get_parameter(name), weight)
    assert torch.equal(strip.encoder.stack.positions, tiny().encoder.stack.positions)
    assert all(total > 0 for total, _ in strip(PatchBatch.collate(*examples())).values())
    with pytest.raises(RelitError, match="not square"):
        export_vit_mae(strip, tmp_path)
    with pytest.raises(RelitError, match="keep its sizes"):
        from_vit_mae(tmp_path, patch_size=8)
