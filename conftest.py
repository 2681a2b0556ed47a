import itertools
import os

import pytest

# The verifier runs after each pass, here and in the builds that tests start.
os.environ.setdefault("TILEWHEEL_VERIFY", "1")
# Most calls here are small, and are meant for the GPU kernels that large ones take.
os.environ.setdefault("TILEWHEEL_NO_SMALL_KERNELS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    places = {}
    for item in items:
        if sample := item.get_closest_marker("sample"):
            place = next(places.setdefault((item.path, item.originalname), itertools.count()))
            if place % sample.args[0]:
                item.add_marker(pytest.mark.full)
