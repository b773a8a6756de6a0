import numpy as np
import pytest
import torch
from PIL import Image

from relit import RelitError
from relit.patches import (
    from_flattened_patches,
    patchify,
    standardize,
    to_flattened_patches,
    to_uint8,
    trim_white_tail,
    unpatchify,
    unstandardize,
)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def strip(*inked):
    image = np.full((16, 8176, 3), 255, dtype=np.uint8)
    for patch in inked:
        image[7, 16 * patch + 3, 1] = 254
    return image


@pytest.mark.parametrize("channels", [1, 3])
def test_flattened_patches_hold_each_pixel_where_documented(channels):
    images = noise(2, 32, 48, channels)
    expected = np.zeros((2, 6, 2 + 256 * channels), dtype=np.float32)
    for image, top, left, c in np.ndindex(images.shape):
        (row, y), (column, x) = divmod(top, 16), divmod(left, 16)
        patch = expected[image, 3 * row + column]
        patch[:2] = row + 1, column + 1
        patch[2 + (16 * y + x) * channels + c] = images[image, top, left, c] / 255
    flattened = to_flattened_patches(images)
    torch.testing.assert_close(flattened, torch.from_numpy(expected))
    assert np.array_equal(from_flattened_patches(flattened), images)
    torch.testing.assert_close(to_flattened_patches(images / 255), flattened)


@pytest.mark.parametrize(("mode", "values"), [("RGB", 768), ("L", 256)])
def test_a_pillow_strip_has_511_patches(mode, values):
    image = Image.fromarray(noise(16, 8176, 3)).convert(mode)
    assert to_flattened_patches(image).shape == (1, 511, 2 + values)
    assert np.array_equal(unpatchify(patchify(image), (1, 511)).squeeze(-1), image)


@pytest.mark.parametrize("convert", [lambda p: p, lambda p: p / 255], ids=["uint8", "float"])
@pytest.mark.parametrize(
    ("inked", "with_black", "without"),
    [(range(40), 41, 40), ([0, 39], 41, 40), ([], 1, 0), ([509], 511, 510), ([510], 511, 511)],
)
def test_the_white_tail_is_cut_and_a_black_patch_ends_the_text(convert, inked, with_black, without):
    patches = convert(patchify(strip(*inked)))
    before = patches.clone()
    attended = trim_white_tail(patches)
    assert len(attended) == with_black
    assert not attended[-1].any()
    assert torch.equal(attended[:-1], patches[: with_black - 1])
    assert torch.equal(patches, before)
    bare = trim_white_tail(patches, black_patch=False)
    assert len(bare) == without
    assert torch.equal(unpatchify(bare, (1, 511)), convert(torch.from_numpy(strip(*inked))))


def test_standardisation_uses_the_unbiased_variance_and_can_be_undone():
    patches = patchify(noise(16, 64, 3))
    patches[0] = 255
    values = patches.numpy() / 255
    deviation = np.sqrt(values.var(axis=1, ddof=1, keepdims=True) + 1e-6)
    standard = standardize(patches / 255)
    expected = (values - values.mean(axis=1, keepdims=True)) / deviation
    np.testing.assert_allclose(standard, expected, atol=1e-6)
    assert torch.equal(to_uint8(unstandardize(standard, patches / 255)), patches)


def test_values_out_of_range_are_clamped_not_wrapped():
    assert to_uint8(torch.tensor([1.2, -0.1, 0.999])).tolist() == [255, 0, 255]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: patchify(noise(3, 32, 32)), "channels last"),
        (lambda: patchify(np.zeros((16, 16), dtype=np.int32)), "give uint8"),
        (lambda: patchify(Image.new("P", (16, 16))), "mode P"),
        (lambda: unpatchify(torch.zeros(5, 768), (2, 2)), "do not fit"),
        (lambda: from_flattened_patches(torch.ones(1, 4, 770)), "row and column"),
    ],
)
def test_misshapen_input_is_named(call, message):
    with pytest.raises(RelitError, match=message):
        call()
