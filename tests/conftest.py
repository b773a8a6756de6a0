import os
from pathlib import Path

import pytest

from tests.support.curves import skip_drawing

# Set before torch loads: tests run side by side, and byte-exact comparisons need one thread count.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
# No test may reach a cluster other than the one it starts.
os.environ.setdefault("SLURM_CONF", os.devnull)
skip_drawing()

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"


def require(condition, reason):
    """Skip where an outside resource is absent, except in CI, which must have it."""
    if condition:
        return
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared_data():
    require((SHARED / "data").is_dir(), "the reference data is not in ../shared/data")
    return SHARED / "data"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["RELIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
