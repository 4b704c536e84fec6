"""What only a GPU can show, beyond `ortkv doctor --device cuda`. Every part runs, if one fails.

    python tools/check_cuda.py

It builds the CUDA TwinKV kernel, compares it with the reference, also under each tool of
compute-sanitizer if that is found, and requires 3 times the speed of PyTorch's best form. That
needs nvcc, NumPy and PyTorch with CUDA. The WebGPU tests, which follow, need ortkv with the extras
`webgpu` and `test`.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from tools import measure
from tools.checks.twinkv_reference import Case, assert_agrees, clustered_keys, random_case

ROOT = Path(__file__).resolve().parents[2]
SIZES = ("batch", "heads", "n", "d", "budget")
COUNTS = ("window", "sink", "recent", "max_swaps")
LISTS = ("retained", "positions", "valid")
SPEED_UP = 3
OUTPUTS = ("repaired", "swaps", "swap_best", "orphan_count", "donor_count", "status")


class NotRun(Exception):
    """An optional part lacks its tool."""


class HeadLists(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 2))


class Args(ctypes.Structure):
    """ortkv_twinkv_args of native/ortkv.h."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in (*SIZES, *COUNTS)),
        ("threshold", ctypes.c_float),
        ("keep_twins", ctypes.c_int32),
        ("half_keys", ctypes.c_int32),
        ("keys", ctypes.c_void_p),
        *((name, HeadLists) for name in LISTS),
        *((name, ctypes.c_void_p) for name in OUTPUTS),
    )


class Repair:
    """One case, with its tensors on the device, for the C entry point."""

    def __init__(self, library: ctypes.CDLL, case: Case, device: str) -> None:
        batch, heads, n, d = case.keys.shape
        budget = case.retained.shape[2]
        self.library, self.device = library, device
        self.args = Args(batch, heads, n, d, budget, *(getattr(case, name) for name in COUNTS))
        self.args.threshold, self.args.keep_twins = case.threshold, case.keep_twins
        self.args.half_keys = case.keys.dtype == np.float16
        self.inputs = {
            name: torch.from_numpy(np.ascontiguousarray(array)).to(device)
            for name in ("keys", *LISTS)
            if (array := getattr(case, name)) is not None
        }
        self.args.keys = self.inputs["keys"].data_ptr()
        for name in self.inputs.keys() & LISTS:
            lists = self.inputs[name].expand(batch, heads, -1)
            setattr(self.args, name, HeadLists(lists.data_ptr(), lists.stride()[:2]))

        receipts = (min(budget, n - budget), 2)
        self.outputs = []
        for name, shape in zip(OUTPUTS, [(budget,), receipts, receipts, (), (), ()], strict=True):
            dtype = torch.float32 if name == "swap_best" else torch.int64
            self.outputs.append(torch.full((batch, heads, *shape), 7, dtype=dtype, device=device))
            setattr(self.args, name, self.outputs[-1].data_ptr())
        size = library.ortkv_twinkv_cuda_workspace(ctypes.byref(self.args))
        self.workspace = torch.empty(size, dtype=torch.uint8, device=device)

    def run(self) -> list[torch.Tensor]:
        stream = torch.cuda.current_stream().cuda_stream if self.device == "cuda" else None
        pointers = ctypes.c_void_p(self.workspace.data_ptr()), ctypes.c_void_p(stream)
        if failure := self.library.ortkv_twinkv_cuda(ctypes.byref(self.args), *pointers):
            raise RuntimeError(failure.decode())
        return self.outputs


def build(folder: Path) -> Path:
    nvcc = find_tool("nvcc")
    if nvcc is None:
        raise SystemExit("nvcc was not found. Put it on PATH, or set CUDA_HOME.")
    library, (major, minor) = folder / "libortkv_cuda.so", torch.cuda.get_device_capability()
    flags = f"-std=c++17 -O3 -lineinfo -shared -Xcompiler=-fPIC -arch=sm_{major}{minor} -I."
    command = [nvcc, *flags.split(), "cuda/twinkv.cu", "-o", str(library)]
    subprocess.run(command, cwd=ROOT / "native", check=True)
    return library


def find_tool(name: str) -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which(name) or shutil.which(name, path=toolkit / "bin")


def clustered_case(heads: int, n: int, d: int) -> Case:
    rng = np.random.default_rng(0)
    retained = np.stack([rng.permutation(n)[: n // 2] for _ in range(heads)])
    return Case(clustered_keys(rng, (1, heads, n, d)).astype(np.float32), retained[None])


def compare(library: ctypes.CDLL, device: str, count: int) -> str:
    cases = [(random_case(seed, lattice=seed % 2 == 1), seed % 2 == 1) for seed in range(count)]
    cases += [(clustered_case(2, 10 * count, d), False) for d in (128, 512)]
    swaps = 0
    for case, exact in cases:
        repair = Repair(library, case, device)
        first, second = ([x.cpu().numpy().copy() for x in repair.run()] for _ in range(2))
        swaps += assert_agrees(case, first, exact=exact)
        assert all(map(np.array_equal, first, second)), "two runs differ"
    return f"{len(cases)} cases with {swaps} swaps agree with the float64 reference"


def torch_repair(
    keys: torch.Tensor, retained: torch.Tensor, case: Case, tile: int, best_of: Callable
) -> torch.Tensor:
    """The plain definition for [heads, n, d], in float32 and with no wait for the device."""
    n, budget = keys.shape[1], retained.shape[1]
    rows = torch.arange(n, device=keys.device)
    unit = torch.nn.functional.normalize(keys, dim=2)
    columns = unit.take_along_dim(retained[..., None], dim=1).mT
    parts = zip(unit.split(tile, dim=1), rows.split(tile), strict=True)
    best = torch.cat([best_of(a @ columns, at, retained, case.window) for a, at in parts], dim=1)

    kept = torch.zeros_like(best, dtype=torch.bool).scatter(1, retained, True)
    is_orphan = ~kept & (best < case.threshold)
    is_donor = kept & (best >= case.threshold) & (rows >= case.sink) & (rows < n - case.recent)
    swapped = rows < torch.minimum(is_orphan.sum(1), is_donor.sum(1))[:, None]
    for order in (best.where(is_orphan, 3), (-best).where(is_donor, 3)):
        kept ^= torch.zeros_like(kept).scatter(1, order.argsort(dim=1, stable=True), swapped)
    return (~kept).byte().argsort(dim=1, stable=True)[:, :budget]


def best_distant(
    scores: torch.Tensor, rows: torch.Tensor, retained: torch.Tensor, window: int
) -> torch.Tensor:
    return scores.where((rows[:, None] - retained[:, None]).abs() > window, -1).amax(dim=2)


def best_seconds(job: measure.Job, device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    return measure.best_seconds([lambda: (job(), wait())], 6)[0]


def race(library: ctypes.CDLL, device: str, shape: list[int], needed: float) -> str:
    torch.set_float32_matmul_precision("highest")  # TF32 misses the tolerance of 1e-5.
    case = clustered_case(*shape)
    repair = Repair(library, case, device)
    keys, retained = repair.inputs["keys"][0], repair.inputs["retained"][0]
    ours = best_seconds(repair.run, device)
    print(f"\n{shape[0]} heads of {shape[1]} keys of {shape[2]}, half kept\n")
    print("| form | ms | times the kernel's | rows in common |\n|---|---|---|---|")
    print(f"| kernel | {ours * 1e3:.2f} | 1 | |")
    repair.args.keep_twins = True
    sparing = best_seconds(repair.run, device)
    print(f"| kernel with keep_twins | {sparing * 1e3:.2f} | {sparing / ours:.2f} | |")
    repair.args.keep_twins = False
    repaired = repair.run()[0][0]

    forms: dict[str, Callable] = {"eager": best_distant}
    if device == "cuda":
        forms["compiled"] = torch.compile(best_distant, dynamic=False)
    best = float("inf")
    for name, form in forms.items():
        for tile in (256, 1024, 4096):
            arguments = keys, retained, case, tile, form
            theirs = best_seconds(functools.partial(torch_repair, *arguments), device)
            pairs = zip(torch_repair(*arguments), repaired, strict=True)
            common = min(float(torch.isin(a, b).float().mean()) for a, b in pairs)
            times = f"{theirs * 1e3:.2f} | {theirs / ours:.2f}"
            print(f"| PyTorch {name}, tiles of {tile} | {times} | {common:.2%} |", flush=True)
            assert common > 0.98, "PyTorch and the kernel differ by more than ties explain"
            best = min(best, theirs)
    verdict = f"{best / ours:.2f} times as fast as PyTorch's best form"
    assert best / ours >= needed, f"{verdict}, where {needed:g} is required"
    return verdict


def sanitize(library: Path) -> str:
    sanitizer = find_tool("compute-sanitizer")
    if sanitizer is None:
        raise NotRun("compute-sanitizer was not found")
    script = str(ROOT / "tools" / "check_cuda.py")
    again = [sys.executable, script, "--library", str(library), "--cases=20", "--compare-only"]
    # Without PyTorch's pool, each tensor has bounds of its own.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    for tool in ("memcheck", "racecheck", "initcheck", "synccheck"):
        command = [sanitizer, "--tool", tool, "--error-exitcode", "1", *again]
        subprocess.run(command, env=environment, check=True)
    return "memcheck, racecheck, initcheck and synccheck found nothing"


def webgpu() -> str:
    if not all(map(importlib.util.find_spec, ("onnxruntime_ep_webgpu", "pytest"))):
        raise RuntimeError('it needs, in the clone: pip install ".[webgpu,test]"')
    # With these, a test that cannot start fails, and no software adapter stands in for the GPU.
    environment = os.environ | {"ORTKV_CI": "1", "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "0"}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "tests/devices/test_webgpu.py"]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    return "the tests pass on this machine's adapter"


def report(parts: dict[str, Callable[[], str]]) -> int:
    """Run each part, and print a table of the results. Gives the exit status."""
    rows = []
    for name, part in parts.items():
        try:
            rows.append((name, "passed", part()))
        except NotRun as reason:
            rows.append((name, "not run", str(reason)))
        except Exception as error:
            traceback.print_exc()
            rows.append((name, "FAILED", " ".join(str(error).split())))
    print(f"\n{measure.table(['part', 'result', 'detail'], rows)}")
    return int(any(result == "FAILED" for _, result, _ in rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, help="use this build")
    parser.add_argument("--on-host", action="store_true", help="it is libortkv_cuda_on_host")
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--shape", type=int, nargs=3, default=[8, 32768, 128], help="heads n d")
    parser.add_argument("--compare-only", action="store_true")
    args = parser.parse_args()
    if args.on_host and not (args.library and "on_host" in args.library.name):
        parser.error("--on-host needs --library libortkv_cuda_on_host")
    if not args.on_host and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no CUDA device.")
    device = "cpu" if args.on_host else "cuda"
    print("Device:", "the host" if args.on_host else torch.cuda.get_device_name())

    with tempfile.TemporaryDirectory() as folder:
        path = (args.library or build(Path(folder))).resolve()
        library = ctypes.CDLL(str(path))
        library.ortkv_twinkv_cuda.restype = ctypes.c_char_p
        library.ortkv_twinkv_cuda_workspace.restype = ctypes.c_size_t
        needed = 0 if args.on_host else SPEED_UP
        parts = {
            "TwinKV kernel": lambda: compare(library, device, args.cases),
            "its speed": lambda: race(library, device, args.shape, needed),
        }
        if args.compare_only:
            del parts["its speed"]
        elif not args.on_host:
            parts |= {"sanitizer": lambda: sanitize(path), "WebGPU": webgpu}
        return report(parts)
