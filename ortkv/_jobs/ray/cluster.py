"""Starting a private Ray cluster, or joining one."""

import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from ortkv._errors import Error

LOCAL = "local"
_PRIVATE = {
    "RAY_worker_niceness": "0",  # At Ray's default of 15, other programs starve the workers.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: listen on loopback only.
}


def check_address(address: str) -> None:
    """Raise before any long work."""
    if not _is_installed():
        raise Error('--ray needs Ray Data. In a clone of ortkv, run: pip install ".[ray]"')
    if "://" in address:
        raise Error(
            f"Ray Data cannot run through {address!r}. Run this command on one of the cluster's "
            "machines, with `--ray auto` or `--ray HOST:PORT`."
        )


def _is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("ray", "pyarrow", "pandas")))


@contextmanager
def connected(address: str, **settings: Any) -> Iterator[Any]:
    """Yield Ray's context. `settings` are further arguments of `ray.init`."""
    with mock.patch.dict(os.environ, _PRIVATE if address == LOCAL else {}):
        import ray

        settings |= {"logging_level": logging.ERROR, "log_to_driver": False}
        try:
            # With the dashboard and usage statistics off, Ray still starts an API server, which
            # asks cloud metadata services where it is running. Nothing here needs that server.
            with mock.patch("ray._private.node.Node.start_api_server"):
                context = ray.init(address, **settings)
        except Exception as error:  # A start-up that times out raises a bare Exception.
            raise Error(f"Cannot use the Ray cluster {address!r}: {error}") from error
        try:
            yield context
        finally:
            ray.shutdown()
