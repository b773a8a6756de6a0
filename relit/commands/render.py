"""`relit render TEXT OUT.png`: preview what a pixel model sees."""

import argparse
import inspect
import sys

from PIL import Image

from relit.rendering.renderer import TextRenderer, describe_missing
from relit.runtime.errors import RelitError


def main(argv: list[str]) -> None:
    """Run the command on the arguments after `render`. Bad input raises RelitError."""
    options = vars(_parser().parse_args(argv))
    text, out = options.pop("text"), options.pop("out")
    renderer = TextRenderer(**options)
    drawing = renderer.draw(text)
    try:
        Image.fromarray(drawing.pixels).convert("RGB").save(out)
    except (OSError, ValueError) as error:
        raise RelitError(f"{out}: cannot write the image ({error})") from error
    print(f"Wrote {out}, {renderer.width} × {renderer.height} pixels")
    if drawing.missing:
        print(f"Warning: {describe_missing(drawing.missing)}", file=sys.stderr)
    if drawing.clipped:
        print(
            f"Warning: {drawing.clipped} glyphs lost ink at the top or bottom edge; "
            "try a smaller --font_size, or another --height and --baseline",
            file=sys.stderr,
        )
    if rest := text[drawing.consumed :].lstrip():
        print(
            f"Warning: {len(rest)} of {len(text)} characters did not fit, from {rest[:40]!r}; "
            "raise --width or --height",
            file=sys.stderr,
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="relit render", description="Draw a text as a pixel model sees it."
    )
    parser.add_argument("text", metavar="TEXT")
    parser.add_argument("out", metavar="OUT.png")
    defaults = inspect.signature(TextRenderer).parameters
    for name, kind, meaning in [
        ("height", int, "in pixels; taller images wrap"),
        ("width", int, "in pixels"),
        ("font_size", float, "in points at 100 dpi"),
        ("font", str, "a font file or an installed fontpkg family"),
        ("line_spacing", int, "lines are font_size + line_spacing pixels apart"),
        ("baseline", int, "the y of the first baseline; None is 1.2 × font_size"),
        ("prefix", str, "drawn before the text"),
        ("newline", str, "drawn in place of each newline"),
    ]:
        parser.add_argument(
            f"--{name}",
            type=kind,
            default=defaults[name].default,
            help=f"{meaning} (default: %(default)r)",
        )
    parser.add_argument(
        "--keep_newlines",
        dest="newline",
        action="store_const",
        const=None,
        default=argparse.SUPPRESS,
        help="start a new line at each newline",
    )
    parser.add_argument(
        "--fallback_font",
        dest="fallback_fonts",
        metavar="FONT",
        action="append",
        default=[],
        help="a font for characters that --font lacks; may be repeated",
    )
    return parser
