import gc
import os

import pytest


def pytest_collection_finish():
    """Walking PyTorch's objects for cycles took a sixth of the export tests' time."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 50)


def pytest_runtest_setup(item):
    if item.get_closest_marker("dry_cuda"):
        from tools.checks import dry_cuda

        if reason := dry_cuda.unavailable():
            (pytest.fail if os.environ.get("ORTKV_CI") else pytest.skip)(f"no dry run: {reason}")
