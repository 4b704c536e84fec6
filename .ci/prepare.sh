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

# conda_prefix NAME PACKAGE...: installs these from conda-forge into build/NAME.
conda_prefix() {
  [[ -d build/$1 ]] || micromamba create -q -y -p "$PWD/build/$1" -c conda-forge "${@:2}"
}

# Sets ORT_PREFIX to the folder of ONNX Runtime's C++ package.
use_onnxruntime_cpp() {
  [[ -z ${ORT_PREFIX:-} ]] || return 0
  export ORT_PREFIX=$PWD/build/onnxruntime-cpp
  conda_prefix onnxruntime-cpp 'onnxruntime-cpp=*=*cpu' nlohmann_json
}

# Lets the WebGPU plugin compute with no GPU, on Mesa's Vulkan driver for CPUs.
use_lavapipe() {
  local prefix=$PWD/build/lavapipe
  conda_prefix lavapipe mesa-lavapipe libvulkan-loader
  mkdir -p "$prefix/loader" # The prefix's other libraries must not replace the system's.
  ln -sf ../lib/libvulkan.so.1 "$prefix/loader"
  VK_DRIVER_FILES=$(echo "$prefix"/share/vulkan/icd.d/lvp*.json)
  export VK_DRIVER_FILES ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1
  export LD_LIBRARY_PATH=$prefix/loader${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

# build_native NAME [CMAKE OPTION]...: builds into build/NAME, with warnings as errors.
build_native() {
  cmake -S . -B "build/$1" -DORTKV_STRICT=ON -DORTKV_HOST_CUDA=ON "${@:2}" >/dev/null
  cmake --build "build/$1" --parallel "$(nproc)" >/dev/null
}

build_emulated() {
  build_native emulated -DORTKV_EMULATE=ON -DORTKV_CUDA=OFF -DORTKV_HOST_CUDA=OFF
}

build_sanitized() {
  build_native sanitized -DORTKV_SANITIZE=ON -DORTKV_CUDA=OFF
}
