"""Imported once by the campaign's fork server: what each of its starts would repeat."""

import functools
import gc
import importlib.metadata

import tests.conftest  # It sets one thread before torch loads.

# isort: split
import s3fs  # noqa: F401  The datasets package imports it at its first use.
from lightning.fabric.utilities import registry

import tests.resume.campaign
import tests.support.preload  # noqa: F401
from relit.rendering import renderer
from tests.resume.campaign_tasks import TASKS

registry.entry_points = functools.cache(importlib.metadata.entry_points)
renderer.Font = functools.cache(renderer.Font)
renderer.TextRenderer().draw("Preparing a font takes as long as the rest of a start.")
for task in TASKS.values():
    task.build()
gc.freeze()
gc.disable()
