"""Drawing curves.png is a large part of a tiny run, so only tests that look at it pay for it."""

import os

from relit.run import curves

# The environment for a test, or for a process that it starts, which wants the real picture.
DRAWN = {"TEST_DRAWS_CURVES": "1"}
_real_draw = curves._draw


def _draw_if_asked(*arguments):
    if DRAWN.items() <= os.environ.items():
        _real_draw(*arguments)


def skip_drawing():
    curves._draw = _draw_if_asked
