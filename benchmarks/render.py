"""TextRenderer against Pillow drawing whole lines: python benchmarks/render.py TEXT_FILE

The file is cut into full strips, and each is drawn once by a renderer that starts with empty
caches. Pillow is handed the text that fitted, so it pays nothing for finding where to stop.
"""

import argparse
import resource
import sys
import time
from collections import Counter
from pathlib import Path

import fontpkg
from PIL import Image, ImageDraw, ImageFont, features

from relit.rendering import TextRenderer

CHARACTERS = 1400  # A little more than a strip holds.
BLOCK = 50  # The contenders take turns, so that a busy machine slows them alike.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="English text in UTF-8")
    text = " ".join(parser.parse_args().file.read_text("utf-8-sig").split())
    strips = [text[i : i + CHARACTERS] for i in range(0, len(text), CHARACTERS)]
    if not strips:
        parser.error("the file has no text")

    engines = {"basic": ImageFont.Layout.BASIC}
    if features.check("raqm"):
        engines["raqm"] = ImageFont.Layout.RAQM
    fonts = {
        name: ImageFont.truetype(fontpkg.path("Noto Sans"), 10 * 100 / 72, layout_engine=engine)
        for name, engine in engines.items()
    }
    renderer = TextRenderer()
    renderer.draw("")  # Opens the font, as Pillow has above.
    seconds: Counter[str] = Counter()
    for first in range(0, len(strips), BLOCK):
        start = time.process_time()
        drawn = [renderer.draw(strip).text for strip in strips[first : first + BLOCK]]
        seconds["relit"] += time.process_time() - start
        for name, font in fonts.items():
            start = time.process_time()
            for line in drawn:
                image = Image.new("L", (renderer.width, renderer.height), 255)
                ImageDraw.Draw(image).text((0, 12), line, fill=0, font=font, anchor="ls")
            seconds[name] += time.process_time() - start

    print(f"{len(strips)} strips, CPU time per strip")
    print(f"TextRenderer.draw  {1000 * seconds['relit'] / len(strips):6.2f} ms")
    for name in fonts:
        each, ratio = 1000 * seconds[name] / len(strips), seconds[name] / seconds["relit"]
        print(f"Pillow, {name:10} {each:6.2f} ms  {ratio:.1f}x")
    mebibyte = 2**20 if sys.platform == "darwin" else 2**10
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / mebibyte
    print(f"Peak memory of the process: {peak:.0f} MiB")


if __name__ == "__main__":
    main()
