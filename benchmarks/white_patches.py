"""Training on short sentences in the full strip, against computing all 511 patches.

Run: python benchmarks/white_patches.py
"""

import re
import time
from pydoc_data.topics import topics

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch.nn import functional as F

from relit.models.pixel import PatchBatch, PixelMAE, PixelMAEConfig
from relit.models.pixel.pixels import squared_error, to_inputs
from relit.patches import patchify, trim_white_tail

BATCH_SIZE, STEPS = 8, 4
SIZES = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
CONFIG = PixelMAEConfig(
    **{part + name: size for part in ("", "decoder_") for name, size in SIZES.items()},
    num_hidden_layers=4,
    decoder_num_hidden_layers=2,
    text_decoder=False,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
)


def make_batches():
    prose = " ".join(" ".join(topics.values()).split())
    sentences = re.findall(r"(?<=\. )[A-Z][a-z ,]{40,120}\.", prose)
    font, rng = ImageFont.load_default(14), np.random.default_rng(0)
    for chosen in rng.choice(sentences, (1 + STEPS, BATCH_SIZE), replace=False):
        patches = []
        for sentence in chosen:
            strip = Image.new("RGB", (CONFIG.image_width, CONFIG.image_height), "white")
            ImageDraw.Draw(strip).text((0, 12), str(sentence), "black", font, anchor="ls")
            patches.append(trim_white_tail(patchify(strip)))
        masks = np.array([rng.permutation(511) < 52 for _ in patches])
        yield PatchBatch.collate(patches, masks), torch.from_numpy(masks)


def attended_only(model, batch, masks):
    total, size = model(batch)["mae_loss"]
    return total / size


def all_patches(model, batch, masks):
    """The usual way: drop the masked patches, and hide the white ones behind an attention mask."""
    encoder, decoder, size = model.encoder, model.image_decoder, batch.num_examples
    attended = torch.arange(511) < torch.from_numpy(batch.lengths)[:, None]
    patches = torch.full((size, 511, 768), 255, dtype=torch.uint8)
    patches[attended] = batch.patches
    keys, shown = F.pad(attended, (1, 0), value=True), F.pad(~masks, (1, 0), value=True)

    hidden = encoder.projection(to_inputs(CONFIG, patches))
    hidden = torch.cat([encoder.cls_token.expand(size, 1, -1), hidden], 1) + encoder.stack.positions
    hidden = hidden[shown].unflatten(0, (size, -1))
    states = run_padded(encoder.stack, hidden, keys[shown].view(size, -1))
    hidden = decoder.mask_token.repeat(size, 512, 1)
    hidden[shown] = decoder.projection(states).flatten(0, 1)
    predictions = decoder.head(run_padded(decoder.stack, hidden + decoder.stack.positions, keys))
    scored = attended & masks
    return squared_error(CONFIG, predictions[:, 1:][scored], patches[scored]) / scored.sum()


def run_padded(stack, hidden, keys):
    for layer in stack.layers:
        layer.attention.config._attn_implementation = "sdpa"
        hidden = layer(hidden, keys[:, None, None])
    return stack.norm(hidden)


def train(compute_loss, batches):
    """Give each step's loss, and the CPU seconds a step takes after the first."""
    torch.manual_seed(0)
    model = PixelMAE(CONFIG)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.5e-4)
    losses, clock = [], []
    for batch, masks in batches:
        loss = compute_loss(model, batch, masks)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        clock.append(time.process_time())
    return np.array(losses), (clock[-1] - clock[0]) / STEPS


def main():
    torch.set_num_threads(1)
    batches = list(make_batches())
    losses, seconds = train(attended_only, batches)
    padded_losses, padded_seconds = train(all_patches, batches)
    attended = np.mean([batch.lengths for batch, _ in batches])
    ratio, difference = padded_seconds / seconds, np.abs(losses - padded_losses).max()
    print(f"{attended:.0f} of 511 patches attended on average; CPU seconds per training step:")
    print(f"  all patches    {padded_seconds:.3f}")
    print(f"  attended only  {seconds:.3f}")
    print(f"{ratio:.1f}x faster; losses differ by at most {difference:.1e}")
    if ratio < 5 or not difference < 1e-5:
        raise SystemExit("expected at least 5x, with losses equal to 1e-5")


if __name__ == "__main__":
    main()
