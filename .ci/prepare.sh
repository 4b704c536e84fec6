# Sourced by the checks. What they need besides Python packages, so that .ci/run can make it while
# pip installs. Each function does nothing if its work is done.

use_chromium() {
  if ! command -v "${CHROMIUM:-chromium}" >/dev/null; then
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null
  fi
}

# Sets ORT_PREFIX to the folder of ONNX Runtime's C++ package.
use_onnxruntime_cpp() {
  [[ -z ${ORT_PREFIX:-} ]] || return 0
  export ORT_PREFIX=$PWD/build/onnxruntime-cpp
  if [[ ! -d $ORT_PREFIX ]]; then
    command -v micromamba >/dev/null ||
      { echo "Install micromamba, or set ORT_PREFIX to ONNX Runtime's C++ package." >&2; return 2; }
    micromamba create -q -y -p "$ORT_PREFIX" -c conda-forge 'onnxruntime-cpp=*=*cpu' nlohmann_json
  fi
}

# build_native NAME [CMAKE OPTION]...: builds into build/NAME, with warnings as errors.
build_native() {
  cmake -S . -B "build/$1" -DORTKV_STRICT=ON -DORTKV_HOST_CUDA=ON "${@:2}" >/dev/null
  cmake --build "build/$1" --parallel "$(nproc)" >/dev/null
}

build_sanitized() {
  build_native sanitized -DORTKV_SANITIZE=ON -DORTKV_CUDA=OFF
}
