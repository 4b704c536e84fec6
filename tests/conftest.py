import gc


def pytest_collection_finish():
    """Walking PyTorch's objects for cycles took a sixth of the export tests' time."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 50)
