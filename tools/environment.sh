# Sourced by ./demo, ./test and .ci/. Makes .venv in the clone, and activates it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

find_python() {
  for python in ${PYTHON:+"$PYTHON"} python3 python python3.{11,12,13,14}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  echo "ortkv needs Python 3.11 or newer. Put one on PATH, or name it in PYTHON." >&2
  return 2
}

# Changes when an install would. Python sources are not covered: they run from the clone.
build_digest() {
  python - "$root" <<'PYTHON'
import hashlib, pathlib, sys

root = pathlib.Path(sys.argv[1])
patterns = "pyproject.toml", "CMakeLists.txt", "native/**/*.*", "tests/native/cuda_on_host/*"
files = sorted(file for pattern in patterns for file in root.glob(pattern))
print(hashlib.sha256(b"".join(bytes(file) + file.read_bytes() for file in files)).hexdigest())
PYTHON
}

# Fails for builds that have overwritten or deleted each other's files, and for a CPU build from
# another version of the clone, which the coming install may write onnxruntime-gpu over.
onnxruntime_fits() {
  local site=("$venv"/lib/python*/site-packages) cpu gpu
  cpu=$(compgen -G "$site/onnxruntime-*.dist-info" || true)
  gpu=$(compgen -G "$site/onnxruntime_gpu-*.dist-info" || true)
  [[ $cpu$gpu ]] || return 0
  [[ -f $site/onnxruntime/__init__.py ]] && [[ ! $cpu || (! $gpu && -f $record) ]]
}

# Activates .venv, which it makes anew if it was moved or is broken. It removes an ONNX Runtime
# that does not fit, and with it the record of what is installed.
make_environment() {
  local python
  if ! grep -qsF "$venv" "$venv/bin/activate" || ! "$venv/bin/python" -c 'import pip' 2>/dev/null; then
    python=$(find_python) || return
    echo "Making $venv" >&2
    "$python" -m venv --clear "$venv"
  fi
  . "$venv/bin/activate"
  record=$venv/ortkv-$(build_digest)
  if ! onnxruntime_fits; then
    echo "Removing ONNX Runtime from $venv, to install the build that ortkv asks for." >&2
    python -m pip uninstall -qqq -y onnxruntime onnxruntime-gpu
    rm -f "$record"
  fi
}

# use_environment [EXTRA]...: installs the clone with these extras, unless that is done already.
# The record lists the extras, and the CMAKE_ARGS that the kernels were built with.
use_environment() {
  local extra extras missing=
  make_environment
  for extra in ortkv "$@" ${CMAKE_ARGS:+"CMAKE_ARGS=$CMAKE_ARGS"}; do
    grep -qsxF "$extra" "$record" || missing=1
  done
  [[ $missing ]] || return 0

  extras=$(IFS=,; echo "$*")
  echo "Installing ortkv${extras:+ with the extras $extras}. This takes a minute or two, once." >&2
  if [[ ,$extras, == *,export,* ]] && ! python -m pip show -q torch 2>/dev/null; then
    python -m pip install -qq torch==2.13.0
  fi
  CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-4} \
    python -m pip install -qq -e "$root${extras:+[$extras]}" -C build-dir="$venv/build"
  find "$venv" -maxdepth 1 -name 'ortkv-*' ! -path "$record" -delete
  extras=$(grep -sv '^CMAKE_ARGS=' "$record" || true)
  printf '%s\n' $extras ortkv "$@" "CMAKE_ARGS=${CMAKE_ARGS:-}" >"$record"
}
