"""The drop-in on the real CUDA provider, in a dry run."""

import os
import warnings

import pytest
from differential import FEEDS, attention

import ortkv
from tools.checks import dry_cuda

pytestmark = pytest.mark.dry_cuda
MODEL = attention().SerializeToString()


def targets_and_warnings(folder):
    os.environ["ORTKV_CACHE_DIR"] = folder
    session, found = ortkv.InferenceSession(MODEL, query=["q"], check=False), []
    for providers in (["cuda"], ["cpu"], [("cuda", {"enable_cuda_graph": "1"})]):
        with warnings.catch_warnings(record=True, action="always") as caught:
            session.set_providers(providers)
        uncached = [str(w.message) for w in caught if "uncached" in str(w.message)]
        if not uncached:
            session.run(None, FEEDS)
        tf32 = session.get_provider_options().get("CUDAExecutionProvider", {}).get("use_tf32")
        found.append((uncached or session.session.manifest.target, session.misses, tf32))
    return found


def test_the_target_follows_the_provider(tmp_path):
    on_gpu, on_cpu, replayed = dry_cuda.run(targets_and_warnings, str(tmp_path)).result
    assert (on_gpu, on_cpu) == (("cuda", 1, "0"), ("onnxruntime", 1, None))
    assert "enable_cuda_graph" in replayed[0][0]
    assert replayed[1:] == (0, "0")
