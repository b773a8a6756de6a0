import io

import numpy as np
import pytest
from numpy.random import default_rng
from PIL import Image

from relit import RelitError
from relit.tasks.photos import centre_crop, open_image, random_crop


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def ramp(width, height):
    """Red tells x and green tells y, so a crop shows where it came from."""
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.dstack([x, y, 0 * x]).round().astype(np.uint8))


def test_every_photo_opens_and_crops(shared_data):
    paths = sorted((shared_data / "photos").glob("*/*"))
    assert len(paths) == 43
    for path in paths:
        image = open_image(path)
        for crop in centre_crop(image, 224), random_crop(image, 224, default_rng(0)):
            assert (crop.shape, crop.dtype) == ((224, 224, 3), np.uint8)
            assert crop.std() > 0


def test_exif_orientations_come_out_alike(shared_data):
    images = [open_image(path) for path in sorted((shared_data / "photos/exif").iterdir())]
    assert {image.size for image in images} == {(1200, 1800)}
    upright, *others = (centre_crop(image, 64).astype(int) for image in images)
    for other in others:  # Each has its own digit drawn on it.
        assert np.abs(other - upright).mean() < 3 < np.abs(other[:, ::-1] - upright).mean()


def test_sources_agree_and_stay_untouched(shared_data):
    path = shared_data / "photos/exif/Portrait_6.jpg"
    expected = open_image(path).tobytes()
    with Image.open(path) as image:
        for source in str(path), path.read_bytes(), image, open_image(image):
            assert open_image(source).tobytes() == expected
        assert image.size == (1800, 1200)


def test_cmyk_is_not_inverted():
    cyan = saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG")
    assert open_image(cyan).getpixel((0, 0)) == pytest.approx((0, 255, 255), abs=2)


@pytest.mark.parametrize(
    ("mode", "colour", "options", "expected"),
    [
        ("RGBA", (255, 0, 0, 128), {}, (255, 127, 127)),
        ("LA", (0, 0), {}, (255, 255, 255)),
        ("P", (9, 8, 7), {}, (9, 8, 7)),
        ("P", (9, 8, 7), {"transparency": 0}, (255, 255, 255)),
        ("RGB", (9, 8, 7), {"transparency": (9, 8, 7)}, (255, 255, 255)),
        ("1", 1, {}, (255, 255, 255)),
        ("I;16", 100 * 257, {}, (100, 100, 100)),
        ("I;16", 300, {"transparency": 300}, (255, 255, 255)),
        ("I;16B", 100 * 257, {"format": "TIFF"}, (100, 100, 100)),
        ("I;16", 100 * 257, {"format": "PPM"}, (100, 100, 100)),
        ("F", 0.2, {"format": "TIFF"}, (51, 51, 51)),
    ],
)
def test_modes(mode, colour, options, expected):
    image = open_image(saved(Image.new(mode, (3, 2), colour), **options))
    assert (image.mode, image.getpixel((0, 0))) == ("RGB", expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not in a format"),
        (b"<html>404</html>", "not in a format"),
        (saved(ramp(200, 200), "JPEG")[:-500], "truncated"),
        (saved(ramp(200, 200))[:-200], "truncated"),
        (saved(Image.new("F", (2, 2), 300), "TIFF"), "brightness is unknown"),
        (saved(ramp(2, 2), "EPS"), "PostScript"),
        (None, "No such file"),
    ],
    ids=range(7),
)
def test_a_broken_image_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "cat.jpg").write_bytes(content)
        with pytest.raises(RelitError, match=f"^record 7: .*{cause}"):
            open_image(content, "record 7")
    with pytest.raises(RelitError, match=rf"cat\.jpg: .*{cause}"):
        open_image(tmp_path / "cat.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11, 30])
def test_an_oversized_image_is_named(monkeypatch, side):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(RelitError, match=r"^huge: more than 100 pixels"):
        open_image(saved(ramp(side, side)), "huge")


def test_centre_crop_equals_resizing_then_cropping(shared_data):
    image = open_image(shared_data / "photos/skimage/coffee.png")
    assert image.size == (600, 400)
    expected = image.resize((384, 256), Image.Resampling.BICUBIC).crop((80, 16, 304, 240))
    assert np.abs(centre_crop(image, 224).astype(int) - np.asarray(expected)).max() <= 1


def test_random_crops_cover_their_ranges():
    image = ramp(256, 256)
    crops = np.array([random_crop(image, 64, default_rng(seed)) for seed in range(400)], float)
    assert np.array_equal(crops[7], random_crop(image, 64, default_rng(7)))
    across = (crops[:, 0, -1, 0] - crops[:, 0, 0, 0]) / 252  # From pixel centre to pixel centre.
    down = (crops[:, -1, 0, 1] - crops[:, 0, 0, 1]) / 252
    area, aspect = np.abs(across) * down, np.abs(across) / down
    assert (area.min(), area.max()) == pytest.approx((0.2, 1), abs=0.04)
    assert (aspect.min(), aspect.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.03)
    assert (across < 0).mean() == pytest.approx(0.5, abs=0.08)
    assert crops[..., :2].mean() == pytest.approx(127.5, abs=4)


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (1, 3000), (7, 5)])
def test_any_size(size):
    image = Image.new("RGB", size, (1, 2, 3))
    crops = [random_crop(image, (16, 32), default_rng(seed)) for seed in range(20)]
    for crop in *crops, centre_crop(image, (16, 32), 1):
        assert crop.shape == (16, 32, 3) and (crop == (1, 2, 3)).all()
