"""Right-to-left text: the Unicode bidirectional algorithm's levels, and the order they give."""

import numpy as np
import regex

RIGHT_TO_LEFT = regex.compile(r"[\p{bc=R}\p{bc=AL}\p{bc=AN}\p{bc=RLE}\p{bc=RLO}\p{bc=RLI}]")
_TAG = regex.compile(r"</?\w+>")
_LEVELS = regex.compile(r"\n    levels: \[([^\]]*)\]")


def embedding_levels(text: str) -> np.ndarray:
    """The level of each character of a paragraph. Odd levels run right to left."""
    import bidi

    if not text:
        return np.zeros(0, np.intp)
    # The first letter sets the direction, but a leading <mask> must not turn a sentence round.
    direction = "R" if bidi.get_base_level(_TAG.sub(" ", text)) else "L"
    # python-bidi gives out levels only in this form, one for each UTF-8 byte.
    report = _LEVELS.search(str(bidi.get_display(text, base_dir=direction, debug=True)))
    assert report is not None
    levels = np.array(regex.findall(r"\d+", report[1]), np.intp)
    return levels[np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80]


def visual_order(levels: np.ndarray) -> np.ndarray:
    """The indices of one line's glyphs, from left to right."""
    order = np.arange(len(levels))
    for level in range(levels.max(), 0, -1):
        edges = np.flatnonzero(np.diff(levels >= level, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            order[start:stop] = order[start:stop][::-1]
    return order
