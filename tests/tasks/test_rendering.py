import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache

import fontpkg
import numpy as np
import pytest
from fontTools.ttLib import TTFont
from PIL import Image, ImageDraw, ImageFont, features

from relit import RelitError
from relit.commands.render import main
from relit.rendering import TextRenderer
from relit.rendering import renderer as renderer_module
from tests.conftest import require

ARABIC = "Noto Sans Arabic"
PREFIX = "Beginning of the sequence: "


@cache
def pillow_font(family="Noto Sans", size=10):
    require(features.check("raqm"), "Pillow shapes text only where libfribidi is installed")
    return ImageFont.truetype(fontpkg.path(family), size * 100 / 72)


def pillow(lines, family="Noto Sans", size=10, shape=(16, 8176), **options):
    """Pillow's drawing of whole lines, with the baseline and pitch worked out by hand."""
    baseline, pitch = {8: (10, 14), 10: (12, 16), 11.25: (14, 17), 20: (24, 26)}[size]
    options.setdefault("features", ["-liga"] if family == "Noto Sans" else None)
    image, font = Image.new("L", shape[::-1], 255), pillow_font(family, size)
    for number, line in enumerate(lines):
        at = 0, baseline + number * pitch
        ImageDraw.Draw(image).text(at, line, fill=0, font=font, anchor="ls", **options)
    return np.asarray(image)


def assert_same(ours, theirs):
    # Where three glyphs overlap, the order of blending changes the rounding.
    assert np.abs(ours.astype(int) - theirs).max() <= 1


def length(text):
    return pillow_font().getlength(text, features=["-liga"])


def paragraphs(shared_data, language):
    data = json.loads((shared_data / f"xquad/xquad.{language}.json").read_text("utf-8"))["data"]
    return [paragraph["context"] for article in data for paragraph in article["paragraphs"]]


@pytest.fixture(scope="module")
def renderer():
    return TextRenderer()


def test_default_strip(renderer):
    image, text = renderer.render("One line.\r\nAnother\tone.\n")
    assert (image.mode, image.size) == ("RGB", (8176, 16))
    assert text == PREFIX + "One line.//Another\tone.//"
    assert_same(np.asarray(image), pillow([text.replace("\t", " ")])[..., None])


def test_english_equals_pillow_and_stops_before_the_first_word_that_does_not_fit(
    renderer, shared_data
):
    texts = paragraphs(shared_data, "en")
    for first in range(0, 120, 6):
        text = " ".join(" ".join(texts[first : first + 6]).split())
        drawing = renderer.draw(text)
        assert drawing.text == PREFIX + text[: drawing.consumed]
        assert text[drawing.consumed] == " "
        next_word = text[drawing.consumed :].split()[0]
        assert length(drawing.text) <= 8176 < length(f"{drawing.text} {next_word}")
        assert_same(drawing.pixels, pillow([drawing.text]))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "jiffy AVATAR f.j,f) Tŷ ¿Qué? “naïve” — 5 €",
        "Ελληνικά и русский, tiếng Việt",
        "cafe\u0301 q\u0323\u0307 soft\u00adhyphen zero\u200bwidth\ufeff 1\u20442",
        "क्षत्रिय हिन्दी में किताब",
    ],
)
@pytest.mark.parametrize(("size", "height"), [(8, 16), (10, 16), (20, 32)])
def test_equals_pillow_at_any_size(text, size, height):
    drawing = TextRenderer(height, 900, prefix="").draw(text, font_size=size)
    assert not drawing.missing
    assert_same(drawing.pixels, pillow([text], size=size, shape=(height, 900)))


@pytest.mark.parametrize(
    "text", ["لا سلام عليكم", "سجل (فريق NFL) في 2015 نحو 308 نقطة.", "He said مرحبا بكم twice"]
)
def test_right_to_left_equals_pillow(text):
    drawing = TextRenderer(font=ARABIC, prefix="").draw(text)
    assert_same(drawing.pixels, pillow([text], ARABIC))


@pytest.mark.parametrize(("language", "family"), [("ar", ARABIC), ("hi", "Noto Sans")])
def test_real_shaped_text_equals_pillow(shared_data, language, family):
    # Here a font unit is exactly 1/64 pixel. At other sizes Pillow rounds a few advances the other
    # way, which can move a glyph by a pixel.
    size = 11.25
    renderer = TextRenderer(20, font_size=size, font=family, prefix="")
    for text in paragraphs(shared_data, language)[:40]:
        drawing = renderer.draw(text)
        assert_same(drawing.pixels, pillow([drawing.text], family, size, (20, 8176)))


def test_neither_prefix_nor_mask_turns_a_sentence_round():
    text = "<mask> فريق NFL سجل."
    ours = TextRenderer(font=ARABIC, prefix="Text: ").draw(text).pixels
    assert_same(ours, pillow([f"Text: \u202b{text}\u202c"], ARABIC, direction="ltr"))


def test_right_to_left_text_is_cut_at_its_end():
    text = "واحد اثنان ثلاثة أربعة خمسة ستة"
    drawing = TextRenderer(width=100, font=ARABIC, prefix="").draw(text)
    assert drawing.text == "واحد اثنان ثلاثة"
    assert_same(drawing.pixels, pillow([drawing.text], ARABIC, shape=(16, 100)))


def test_fallback_draws_only_what_the_first_font_lacks(renderer):
    both = TextRenderer(fallback_fonts=[ARABIC], prefix="")
    assert_same(both.draw("مرحبا بكم").pixels, pillow(["مرحبا بكم"], ARABIC))
    assert_same(both.draw("Plain text").pixels, pillow(["Plain text"]))
    assert both.draw("Hi مرحبا 中").missing == {"中": 1}


def test_missing_glyphs_are_counted_where_drawn(renderer):
    assert renderer.draw("a中b 中文 \0 \ud83d 😀\ufe0f").missing == Counter("中中文\0\ud83d😀")
    assert not renderer.draw("word " * 400 + "中").missing
    with pytest.warns(UserWarning, match=r"2 in all \(U\+4E2D CJK UNIFIED IDEOGRAPH-4E2D × 2"):
        renderer.render("中 and 中")


def test_clipped_glyphs_are_counted():
    def draw(**settings):
        return TextRenderer(font=ARABIC, prefix="", **settings).draw("في")

    tight, roomy = draw(), draw(height=24, baseline=16)
    assert tight.clipped > 0 == roomy.clipped
    assert (255 - tight.pixels).sum() < (255 - roomy.pixels).sum()
    assert np.array_equal(tight.pixels, roomy.pixels[4:20])


def test_tall_images_wrap_between_words():
    words = ("The quick brown fox (jumpy, Åland) leaps over the lazy dog. " * 9).split()
    lines = [words[0]]
    for word in words[1:]:
        if length(f"{lines[-1]} {word}") <= 224:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    drawing = TextRenderer(100, 224, prefix="").draw(" ".join(words))
    assert drawing.text == " ".join(lines[:6])
    assert_same(drawing.pixels, pillow(lines[:6], shape=(100, 224)))


def test_newlines_can_start_lines():
    drawing = TextRenderer(48, 200, prefix="", newline=None).draw("def f():\r\n\n    pass\nmore")
    assert (drawing.text, drawing.consumed) == ("def f():\n\n    pass", 19)
    assert_same(drawing.pixels, pillow(["def f():", "", "    pass"], shape=(48, 200)))


@pytest.mark.parametrize("text", ["x" * 5000, "i" * 9000, "中文。" * 2000, "ab " + "中" * 5000])
def test_long_first_words_and_unspaced_scripts_fill_the_strip(renderer, text):
    drawn = renderer.draw(text).text
    assert length(drawn) <= 8176 < length(renderer.prepare(text)[: len(drawn) + 1])


def test_a_long_later_word_is_left_out_whole(renderer):
    assert renderer.draw("see " + "x" * 5000).text == PREFIX + "see"


def test_a_cut_keeps_marks_with_their_letter():
    for width in range(20, 30, 2):
        drawn = TextRenderer(width=width, prefix="").draw("q\u0323" * 9).text
        assert drawn.endswith("\u0323")


def test_random_text_is_accounted_for_whatever_is_cached(monkeypatch):
    rng = random.Random(0)
    pieces = [*"aWfj.,(  \t\n中😀\u0301\u200d\u202e\x1f\a\u00a0я١", "\r\n", "سلام", "क्षि", "w" * 30]
    for newline, height, width in [("//", 16, 150), (None, 50, 90), ("", 40, 60), (" ", 32, 5)]:
        settings = {"newline": newline, "prefix": "Go: ", "fallback_fonts": [ARABIC]}
        warm, other = (TextRenderer(height, width, **settings) for _ in range(2))
        texts = ["".join(rng.choices(pieces, k=rng.randrange(60))) for _ in range(150)]
        drawings = [warm.draw(text) for text in texts]
        for number, (text, drawing) in enumerate(zip(texts[::-1], drawings[::-1], strict=True)):
            with monkeypatch.context() as patch:
                if number % 30 == 0:
                    patch.setattr(renderer_module, "_MAX_CACHE_BYTES", 0)
                again = other.draw(text)
            assert np.array_equal(again.pixels, drawing.pixels) and again[1:] == drawing[1:]
            assert drawing.pixels.shape == (height, width)
            assert warm.prepare(text).startswith(drawing.text)
            if drawing.consumed:
                assert drawing.text.startswith(warm.prepare(text[: drawing.consumed]))
            assert drawing.missing == Counter(c for c in drawing.text if c in "中😀\a")


def test_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(renderer_module, "_MAX_CACHE_BYTES", 300_000)
    renderer = TextRenderer(prefix="")
    for first in range(0x100, 0x500, 64):
        renderer.draw("".join(map(chr, range(first, first + 64))))
        assert renderer._page(10).nbytes <= 300_000
    for size in np.linspace(8, 12, 20):
        renderer.draw("a", size)
    assert len(renderer._pages) == renderer_module._MAX_CACHED_SIZES


def test_settings_and_pickles_rebuild_the_renderer():
    renderer = TextRenderer(40, 300, 9, "Noto Sans", [ARABIC], 8, 13, "> ", None)
    text = "One\nمرحبا two"
    expected = renderer.draw(text).pixels
    rebuilt = TextRenderer.from_settings(json.loads(json.dumps(renderer.settings())))
    for copy in rebuilt, pickle.loads(pickle.dumps(renderer)):
        assert np.array_equal(copy.draw(text).pixels, expected)


def test_a_changed_font_is_refused_and_a_moved_one_accepted(tmp_path):
    font = shutil.copy(fontpkg.path("Noto Sans"), tmp_path / "font.ttf")
    settings = TextRenderer(font=font).settings()
    shutil.copy(fontpkg.path(ARABIC), font)
    with pytest.raises(RelitError, match=r"font\.ttf: this font .* differs from the saved"):
        TextRenderer.from_settings(settings)
    assert TextRenderer.from_settings(settings, fonts=["Noto Sans"]).draw("a").consumed == 1


def test_a_variable_font_is_drawn_at_regular_weight(tmp_path):
    font = TTFont(fontpkg.path(ARABIC))
    weight = next(axis for axis in font["fvar"].axes if axis.axisTag == "wght")
    # Relabel the axis, so that the font opens at 100 and its heaviest is called 400.
    weight.minValue, weight.defaultValue, weight.maxValue = 100, 100, 400
    font.save(tmp_path / "thin.ttf")
    inks = [
        (255 - TextRenderer(font=source).draw("سلام").pixels).sum()
        for source in (ARABIC, tmp_path / "thin.ttf")
    ]
    assert inks[1] > 1.3 * inks[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"font": "Nope Sans"}, "pip install fontpkg-nope-sans"),
        ({"fallback_fonts": ["gone.ttf"]}, "gone.ttf: no such font file"),
        ({"font": __file__}, "not a TrueType or OpenType font"),
        ({"font_size": 20}, "use 1 to 12.5 points"),
        ({"baseline": 17}, "lies outside"),
        ({"width": 0}, "must be positive"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(RelitError, match=message):
        TextRenderer(**settings)


def test_command(tmp_path, capsys):
    out = tmp_path / "out.png"
    main(["سلام 中 " + "word " * 50, str(out), "--width=400", "--fallback_font", ARABIC])
    assert Image.open(out).size == (400, 16)
    errors = capsys.readouterr().err
    assert "1 in all (U+4E2D" in errors and "did not fit, from 'word" in errors
    main(["a\nb", str(out), "--height=32", "--keep_newlines", "--prefix="])
    assert not capsys.readouterr().err
    assert_same(np.asarray(Image.open(out))[..., 0], pillow(["a", "b"], shape=(32, 8176)))
    with pytest.raises(RelitError, match="cannot write the image"):
        main(["a", str(tmp_path / "absent/out.png")])


@pytest.mark.slow
def test_needs_neither_torch_nor_pillows_shaping():
    script = (
        "import sys; from PIL import ImageFont; ImageFont.core.HAVE_RAQM = False\n"
        "from relit.rendering import TextRenderer\n"
        f"pixels = TextRenderer(font={ARABIC!r}, prefix='').draw('سلام عليكم').pixels\n"
        "assert 'torch' not in sys.modules; sys.stdout.buffer.write(pixels.tobytes())"
    )
    command = [sys.executable, "-W", "error", "-c", script]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONUTF8": "1"})
    assert_same(np.frombuffer(output, np.uint8).reshape(16, -1), pillow(["سلام عليكم"], ARABIC))
