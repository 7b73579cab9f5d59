import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Each Transformers run collects garbage, which would walk all that the libraries loaded."""
    gc.freeze()
    yield
    gc.unfreeze()
