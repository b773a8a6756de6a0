import pytest

from tests.support import card


@pytest.fixture(scope="package")
def on_card():
    with card.runner() as run:
        yield run
