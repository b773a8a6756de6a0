"""Does a small screenshot model learn? Pre-trains on WikiText-2, then tells English from German.

Run: python benchmarks/pixel_learning.py WIKITEXT2 MULTI30K [--run FOLDER] [--patch_size 16]

WIKITEXT2 holds wiki.valid.raw, to train on, and wiki.test.raw. MULTI30K holds train.en.gz,
train.de.gz and test_2016_flickr.{en,de}.gz. Run it again to resume.
"""

import argparse
import gzip
import time
from dataclasses import replace
from pathlib import Path

import lightning
import numpy as np
import torch

import relit
from relit.callbacks import MinLRCosine
from relit.datamodules import ScreenshotDataModule
from relit.lit_modules import PixelClassifierModule, PixelMAEModule
from relit.models.pixel.batch import positions_within
from relit.patches import standardize

WIDTH, HEADS = 128, 4
CONFIG = {
    "model_type": "relit_pixel_mae",
    "image_width": 160,
    "num_channels": 1,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "intermediate_size": 2 * WIDTH,
    "decoder_hidden_size": WIDTH,
    "decoder_num_hidden_layers": 1,
    "decoder_num_attention_heads": HEADS,
    "decoder_intermediate_size": 2 * WIDTH,
    "text_hidden_size": 64,
    "text_num_hidden_layers": 2,
    "text_num_attention_heads": HEADS,
    "text_intermediate_size": 128,
    "text_max_positions": 32,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
# A prefix, or <mask> drawn in the text, would lower mae_loss without any reading.
DRAWING = {
    "max_length": 20,
    "rendering": {"prefix": ""},
    "text_mask_ratio": 0.0,
    "patch_mask_ratio": 0.2,
    "span_weights": (1,),
}


def trainer(folder, **limits):
    return lightning.Trainer(
        default_root_dir=folder,
        callbacks=[MinLRCosine(warmup_ratio=0.03)],
        gradient_clip_val=1.0,
        devices=1,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        log_every_n_steps=200,
        **limits,
    )


def pretrain(options):
    lightning.seed_everything(0)
    config = CONFIG | {"patch_size": options.patch_size}
    model = PixelMAEModule(config, lr=2e-3, tokenizer="bytes", mae_weight=4.0)
    train, held_out = (
        [{"text": line.strip()} for line in path.read_text(encoding="utf-8").splitlines()]
        for path in (options.wikitext / "wiki.valid.raw", options.wikitext / "wiki.test.raw")
    )
    # Every twentieth line gives enough examples, from all of the articles.
    data = ScreenshotDataModule(train, test=held_out[::20], batch_size=16, **DRAWING)
    relit.fit(trainer(options.run / "pretraining", max_steps=options.steps), model, data)
    return model.model.eval().cpu(), data


@torch.no_grad()
def compare(network, data):
    """Held-out losses, each beside what a model that had learnt nothing from the image gets."""
    batches = [batch["inputs"] for batch in data.test_dataloader()]
    sums = np.zeros((3, 2))
    for batch in batches:
        own = network(batch)
        half = batch.num_examples // 2
        swapped = network(replace(batch, tokens=batch.tokens[half:] + batch.tokens[:half]))
        sums += [own["mae_loss"], own["text_loss"], swapped["text_loss"]]
    mae, text, text_swapped = sums[:, 0] / sums[:, 1]
    # The best constant for each position, fitted to the held-out patches themselves.
    targets = torch.cat([standardize(batch.patches[batch.mask] / 255) for batch in batches])
    places = np.concatenate([positions_within(batch.lengths)[batch.mask] for batch in batches])
    groups = [targets[places == place] for place in np.unique(places)]
    by_place = sum((group - group.mean(0)).square().sum() for group in groups) / targets.numel()
    print(f"mae_loss   {mae:.3f}; the mean patch gives {targets.var(0, correction=0).mean():.3f},")
    print(f"           and the mean patch of each position {by_place:.3f}")
    print(f"text_loss  {text:.3f}; another example's image gives {text_swapped:.3f}")
    return mae < 0.9 * by_place and text < 0.75 * text_swapped


def captions(folder, name):
    records = []
    for language in ("en", "de"):
        with gzip.open(folder / f"{name}.{language}.gz", "rt", encoding="utf-8") as lines:
            records += [{"text": line.strip(), "label": language} for line in lines]
    return records


def classify(options):
    lightning.seed_everything(0)
    model = PixelClassifierModule(options.run / "pretraining" / "model", lr=1e-3)
    train, test = (captions(options.multi30k, name) for name in ("train", "test_2016_flickr"))
    data = ScreenshotDataModule(train, test=test, batch_size=32)
    results = relit.fit(trainer(options.run / "classifier", max_steps=200), model, data)
    print(f"English or German: {results['test_accuracy']:.1f}% of {len(test):,} captions")
    return results["test_accuracy"] > 95


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("wikitext", type=Path)
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("--run", type=Path, default=Path("runs/pixel-learning"))
    parser.add_argument("--patch_size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3500)
    options = parser.parse_args()
    learnt = compare(*pretrain(options))
    print(f"{time.process_time() / 60:.1f} CPU minutes so far")
    if not (classify(options) and learnt):
        raise SystemExit("expected mae_loss 10% and text_loss 25% lower, and accuracy above 95%")


if __name__ == "__main__":
    main()
