"""Builds the stand-in: one library, under the name of each that the CUDA provider loads."""

import hashlib
import importlib.util
import mmap
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import platformdirs

NAME = "libdry_cuda.so"
_SOURCE = Path(__file__).with_name("runtime.c")
_CUDNN = "libcudnn.so", "libcudnn.so.9"  # The provider opens it by name, when it first needs it.


def provider() -> Path | None:
    """The CUDA provider's library in the ONNX Runtime that `import` finds, if it has one."""
    spec = importlib.util.find_spec("onnxruntime")
    path = Path(spec.origin).parent / "capi/libonnxruntime_providers_cuda.so"
    return path if path.is_file() else None


def unavailable() -> str | None:
    """What a dry run lacks on this machine, or None."""
    if not provider():
        return "onnxruntime-gpu for Linux is not installed"
    lacking = [program for program in ("nvcc", "gcc", "objdump") if not shutil.which(program)]
    return f"{' and '.join(lacking)} must be on PATH" if lacking else None


def build() -> Path:
    """The folder to put on LD_LIBRARY_PATH. It is kept until the provider or the sources change."""
    if reason := unavailable():
        raise RuntimeError(f"No dry run: {reason}.")
    digest = hashlib.sha256(_SOURCE.read_bytes() + Path(__file__).read_bytes()).hexdigest()
    store = platformdirs.user_cache_path("ortkv-dry-cuda", ensure_exists=True)
    folder = store / f"{provider().stat().st_size}-{digest[:12]}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=store) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            _compile(provider(), draft)
            try:
                draft.rename(folder)
            except OSError:  # Another process may have finished first.
                if not folder.exists():
                    raise
    return folder


def _compile(provider: Path, folder: Path) -> None:
    listing = _output("objdump", "-p", "-T", provider)
    imports = re.findall(r"\*UND\*\s+\w+\s+(?:\(?([\w.]+)\)?\s+)?(_*cu\w+)$", listing, re.M)
    with provider.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        cudnn = {name.decode() for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", code)}
    names = sorted(cudnn | {name for _, name in imports})
    (folder / "stubs.c").write_text(_PRELUDE + "".join(map(_stub, names)))

    # The provider asks for each function in a version that is named after its library.
    versions: dict[str, str] = {}
    for version, name in imports:
        if version.startswith("lib"):
            versions[version] = f"{versions.get(version, '')} {name};"
    script = "".join(f"{version} {{{members} }};\n" for version, members in versions.items())
    (folder / "versions").write_text(script)

    steps = _output("nvcc", "--dryrun", "-c", "nothing.cu")
    headers = re.search(r'INCLUDES="-I([^"]+)"', steps)[1]
    flags = (
        "-shared -fPIC -Wall -Wextra -Werror -Wno-unused-parameter -Wl,--version-script=versions"
    )
    command = ["gcc", *flags.split(), "-isystem", headers, _SOURCE, "stubs.c", "-o", NAME]
    subprocess.run(command, cwd=folder, check=True)
    for alias in (*re.findall(r"NEEDED\s+(libcu\S+)", listing), *_CUDNN):
        (folder / alias).symlink_to(NAME)


_PRELUDE = """#include <stddef.h>
int dry_new_handle(void *);
void dry_record(const char *, const char *, const void *, size_t, size_t, size_t);
"""


def _stub(name: str) -> str:
    """A definition in C that gives way to one in runtime.c."""
    if re.search(r"(Error|Status)(Name|String)$", name) and not name.startswith("cuGet"):
        code = f'const char *{name}(void) {{ return "an error of the dry run"; }}'
    elif re.search(r"Create|Instantiate", name) and "Backend" not in name:
        code = f"int {name}(void *slot) {{ return dry_new_handle(slot); }}"
    elif re.search(r"[Gg]emm|geam|(Matmul|Forward|ReduceTensor|AddTensor|Execute)$", name):
        code = f'int {name}(void) {{ dry_record("launch", "{name}", NULL, 1, 1, 1); return 0; }}'
    else:
        code = f"int {name}(void) {{ return 0; }}"
    return f"__attribute__((weak)) {code}\n"


def _output(*command: str | Path) -> str:
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
    ).stdout
