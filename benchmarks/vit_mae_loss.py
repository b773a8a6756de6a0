"""PixelMAEModule's loss against transformers' own, on the same crops with the same masks.

Run: python benchmarks/vit_mae_loss.py PHOTOS
"""

import sys

import torch
from transformers import ViTMAEForPreTraining
from transformers.models.vit.image_processing_pil_vit import ViTImageProcessorPil

from relit.datamodules import ImageDataModule
from relit.lit_modules import PixelMAEModule
from relit.patches import unpatchify

NAME = "facebook/vit-mae-base"


@torch.no_grad()
def main(photos):
    ours, theirs = PixelMAEModule(NAME).eval(), ViTMAEForPreTraining.from_pretrained(NAME)
    processor = ViTImageProcessorPil.from_pretrained(NAME)
    losses = []
    for batch in ImageDataModule(val=photos, batch_size=1).val_dataloader():
        inputs = batch["inputs"]
        image = unpatchify(inputs.patches, ours.model.config.grid).numpy()
        pixels = processor(image, return_tensors="pt").pixel_values
        # transformers masks the patches with the highest noise.
        expected = theirs(pixels, noise=torch.from_numpy(inputs.mask).float()[None]).loss
        total, size = ours(batch)["mae_loss"]
        losses.append([total / size, expected])
    mine, reference = torch.tensor(losses).T
    worst = (mine - reference).abs().max()
    print(f"{len(losses)} photos: mean loss {mine.mean():.6f} against {reference.mean():.6f}")
    print(f"the largest difference on one photo is {worst:.1e}")
    if not worst < 1e-5:
        raise SystemExit("expected losses equal to 1e-5")


if __name__ == "__main__":
    main(sys.argv[1])
