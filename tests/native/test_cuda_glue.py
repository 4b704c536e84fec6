"""The CUDA operator's stream and allocator handling, on the pretend provider in cuda_on_host/."""

import ctypes

import numpy as np
import onnx
import pytest
from support.native import host_cuda_library, open_session

from ortkv._errors import CheckError
from ortkv._twinkv import settings
from ortkv._twinkv.node import MODEL_PATH
from ortkv._twinkv.self_check import check_kernel

FEEDS = {"keys": np.ones((1, 2, 9, 4), np.float32), "retained": np.array([[[0, 5]]]), **settings()}
LEDGER = "on_stream on_default_stream allocations live_blocks live_allocators freed_in_use"


class Provider:
    def __init__(self):
        self.library = host_cuda_library()
        self.session = open_session(onnx.load(MODEL_PATH), self.library)
        self.controls = ctypes.CDLL(str(self.library))

    def inject(self, fault):
        self.controls.ortkv_host_inject(fault.encode())

    def take_ledger(self):
        counts = (ctypes.c_int64 * 6)()
        self.controls.ortkv_host_take_ledger(counts)
        return dict(zip(LEDGER.split(), counts, strict=True))


@pytest.fixture
def provider():
    provider = Provider()
    provider.take_ledger()
    check_kernel.cache_clear()
    yield provider
    provider.inject("")


def assert_tidy(ledger):
    assert ledger["on_default_stream"] == ledger["freed_in_use"] == 0
    assert ledger["live_blocks"] == ledger["live_allocators"] == 0


def test_work_is_on_the_providers_stream_and_allocator(provider):
    assert provider.session.run(["repaired"], FEEDS)[0].tolist() == [[[0, 5], [0, 5]]]
    ledger = provider.take_ledger()
    assert ledger["on_stream"] > 0 and ledger["allocations"] == 1
    assert_tidy(ledger)


@pytest.mark.parametrize(
    ("fault", "message"), [("memory", "no memory"), ("launch", "no launch"), ("run", "running")]
)
def test_a_device_failure_is_an_error_and_leaks_nothing(provider, fault, message):
    provider.inject(fault)
    with pytest.raises(Exception, match=message):
        provider.session.run(None, FEEDS)
    assert_tidy(provider.take_ledger())
    provider.inject("")
    assert not provider.session.run(["status"], FEEDS)[0].any()


def test_first_use_check_runs_the_kernel_once(provider):
    assert check_kernel(provider.library, "CPUExecutionProvider")
    assert provider.take_ledger()["on_stream"] > 0
    assert check_kernel(provider.library, "CPUExecutionProvider")
    assert provider.take_ledger()["on_stream"] == 0


@pytest.mark.parametrize(("fault", "message"), [("layout", "differs"), ("launch", "no launch")])
def test_first_use_check_catches_a_broken_kernel(provider, fault, message):
    provider.inject(fault)
    with pytest.raises(CheckError, match=f"(?s){message}.*ORTKV_NO_NATIVE"):
        check_kernel(provider.library, "CPUExecutionProvider")
