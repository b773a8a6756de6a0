"""Imported once by the campaign's fork server: what each of its starts would repeat."""

import functools
import gc

import tests.conftest  # It sets one thread before torch loads.

# isort: split
import s3fs  # noqa: F401  The datasets package imports it at its first use.

import tests.resume.campaign
import tests.support.preload  # noqa: F401
from relit.rendering import renderer
from tests.resume.campaign_tasks import TASKS

renderer.Font = functools.cache(renderer.Font)
renderer.TextRenderer().draw("Preparing a font takes as long as the rest of a start.")
for task in TASKS.values():
    task.build()
gc.freeze()
gc.disable()
