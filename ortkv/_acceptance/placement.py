"""Where the nodes of a call ran, from ONNX Runtime's profile."""

import gc
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ortkv._acceptance import exactness, models
from ortkv._acceptance.device import Device
from ortkv._acceptance.outcome import Outcome


def query(device: Device, dtype: str) -> Outcome:
    bundle = exactness.plain_field(device, dtype).bundle
    feeds = {"queries": models.points(dtype, 1, 256, seed=2)}

    def work(options: ort.SessionOptions) -> None:
        cache = device.session(bundle).prime({"anchors": models.points(dtype, 1, 256, seed=1)})
        device.session(bundle, options).query(cache, feeds)

    return judge(device, profile(work))


def step(device: Device, dtype: str) -> Outcome:
    bundle = exactness.plain_decoder(device, dtype).bundle

    def work(options: ort.SessionOptions) -> None:
        session = device.session(bundle)
        session.step(cache := session.prime(), {"ids": models.tokens(1, 37)})
        device.session(bundle, options).step(cache, {"ids": models.tokens(1, 1)})

    return judge(device, profile(work))


def profile(work: Callable[[ort.SessionOptions], object]) -> list[dict[str, Any]]:
    """A record of each node that `work` runs. It must keep no session, nor a cache of one."""
    with tempfile.TemporaryDirectory(prefix="ortkv-profile-") as folder:
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "run"))
        work(options)
        gc.collect()  # A session writes its profile as it is freed.
        events = [e for file in Path(folder).iterdir() for e in json.loads(file.read_text())]
    return [event["args"] for event in events if event["name"].endswith("_kernel_time")]


def judge(device: Device, nodes: list[dict[str, Any]]) -> Outcome:
    """Lengths are meant to be worked out on the host. Floats are not, and no node may copy."""
    here = sum(node["provider"] == device.provider for node in nodes)
    astray = Counter(
        node["op_name"]
        for node in nodes
        if node["op_name"].startswith("Memcpy")
        or (node["provider"] != device.provider and "float" in str(node["output_type_shape"]))
    )
    detail = f"{here} of {len(nodes)} nodes ran here"
    if astray:
        detail += "; copies, and floats on the host: "
        detail += ", ".join(f"{count} {name}" for name, count in astray.most_common())
    figures = {"nodes": len(nodes), "on_device": here, "astray": dict(astray)}
    return Outcome(here > 0 and not astray, detail, figures)
