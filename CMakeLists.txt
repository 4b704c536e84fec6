# Builds the native kernels where it can. Every operator also has a function body, so a missing
# compiler or a failed CUDA build only costs speed, and must not fail the install.
cmake_minimum_required(VERSION 3.18)
project(ortkv LANGUAGES NONE)

option(ORTKV_STRICT "Make warnings, a missing compiler and a failed CUDA build errors" OFF)
option(ORTKV_CUDA "Build the CUDA library if nvcc is found" ON)
option(ORTKV_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(ORTKV_HOST_CUDA "Also build the CUDA sources for the host, for the tests" OFF)
option(ORTKV_EMULATE "Build the x86 integer kernels on emulated intrinsics, for the tests" OFF)
set(ORTKV_CUDA_ARCHITECTURES "75;80;90" CACHE STRING "Ascending. The last is also kept as PTX.")

macro(ortkv_skip reason)
  if(ORTKV_STRICT)
    message(FATAL_ERROR "${reason}")
  endif()
  message(STATUS "${reason}. ONNX functions will stand in for the kernels that need it.")
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  ortkv_skip("No C++ compiler was found")
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

include(CheckCXXSourceCompiles)
check_cxx_source_compiles([[
  #include <optional>
  using Floats = float __attribute__((vector_size(16)));
  int main() { Floats v{}; return std::optional<float>((v > 0 ? v : -v)[0]).has_value(); }
]] ORTKV_COMPILER_FITS)
if(MSVC OR NOT ORTKV_COMPILER_FITS)
  ortkv_skip("The kernels need GCC or Clang with C++17")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SHARED_LIBRARY_PREFIX lib)
include_directories(native)
add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${ORTKV_STRICT}>:-Werror>)
if(ORTKV_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
  # The unrolled kernels build in a third of the time with GCC's checks called and not inlined, and
  # with their pointers left to AddressSanitizer.
  set(sanitized_simd --param=asan-instrumentation-with-call-threshold=0
    -fno-sanitize=null,object-size,pointer-overflow,vptr)
endif()
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # ONNX Runtime closes a library with its session. The operators' domain should outlive that.
  add_link_options(LINKER:-z,nodelete)
endif()

add_library(ortkv_ort OBJECT native/ort/operator.cpp)
set(operator_sources
  native/cpu/attention.cpp native/cpu/byte_rows.cpp native/cpu/dispatch.cpp native/cpu/library.cpp
  native/cpu/linear.cpp native/cpu/integer_linear.cpp native/cpu/norm.cpp native/cpu/rotary.cpp
  native/cpu/convolve.cpp native/cpu/point_tree.cpp native/cpu/search.cpp native/cpu/twinkv.cpp)
# A search must round its distances as the graph's separate operators do.
set_source_files_properties(native/cpu/search.cpp PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-fno-math-errno")
set(float_sources
  native/cpu/simd/attention.cpp native/cpu/simd/kernels.cpp native/cpu/simd/norm.cpp)
set(integer_sources native/cpu/simd/integer_attention.cpp native/cpu/simd/integer_linear.cpp)
add_library(ortkv_cpu SHARED ${operator_sources})
target_link_libraries(ortkv_cpu PRIVATE ortkv_ort)
install(TARGETS ortkv_cpu LIBRARY DESTINATION ortkv RUNTIME DESTINATION ortkv)

# Compiles the inner loops in `sources`, with the remaining arguments as flags.
function(ortkv_instruction_set set sources)
  add_library(ortkv_${set} OBJECT ${sources})
  target_compile_definitions(ortkv_${set} PRIVATE ORTKV_SET=${set})
  target_compile_options(ortkv_${set} PRIVATE
    -ffp-contract=fast -fno-math-errno ${sanitized_simd} ${ARGN})
  target_link_libraries(ortkv_cpu PRIVATE ortkv_${set})
endfunction()

# 128-bit vectors: NEON on Arm, SSE2 on x86.
ortkv_instruction_set(generic "${float_sources};${integer_sources}")
check_cxx_source_compiles([[
  #if !defined(__x86_64__) || defined(_WIN32) // MinGW does not align wide vectors on the stack.
  #error
  #endif
  int main() {}
]] ORTKV_X86_VARIANTS)
if(ORTKV_EMULATE)
  set(emulated -I${PROJECT_SOURCE_DIR}/tests/native/emulated -Wno-psabi -Wno-ignored-attributes
    -Og -D__AVX2__)
  ortkv_instruction_set(avx2 "${integer_sources}" ${emulated})
  ortkv_instruction_set(vnni "${integer_sources}" ${emulated} -D__AVX512DQ__ -D__AVX512VNNI__)
  target_compile_options(ortkv_generic PRIVATE -Og)
  target_compile_definitions(ortkv_cpu PRIVATE ORTKV_X86_VARIANTS ORTKV_EMULATED)
elseif(ORTKV_X86_VARIANTS)
  ortkv_instruction_set(avx2 "${float_sources};${integer_sources}" -mavx2 -mfma -mf16c)
  ortkv_instruction_set(avx512 "${float_sources}" -mavx512f -mavx512dq -mfma)
  ortkv_instruction_set(vnni "${integer_sources}"
    -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni -mfma)
  target_compile_definitions(ortkv_cpu PRIVATE ORTKV_X86_VARIANTS)
endif()

if(ORTKV_HOST_CUDA)
  add_subdirectory(tests/native/cuda_on_host)
endif()

if(NOT ORTKV_CUDA OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  return()
endif()
find_program(ORTKV_NVCC NAMES $ENV{CUDACXX} nvcc
  PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
if(NOT ORTKV_NVCC)
  ortkv_skip("nvcc was not found")
endif()

# nvcc is called by hand, because CMake's own CUDA support cannot let a build fail.
set(nvcc_flags -std=c++17 -O3 -shared -cudart static -ccbin ${CMAKE_CXX_COMPILER}
  -Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra -Xlinker=-z,nodelete,--exclude-libs,ALL)
foreach(architecture IN LISTS ORTKV_CUDA_ARCHITECTURES)
  list(APPEND nvcc_flags -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
list(GET ORTKV_CUDA_ARCHITECTURES -1 newest)
list(APPEND nvcc_flags -gencode=arch=compute_${newest},code=compute_${newest})
if(ORTKV_STRICT)
  list(APPEND nvcc_flags -Werror=all-warnings -Xcompiler=-Werror -Xptxas=--warn-on-spills)
else()
  set(on_failure || ${CMAKE_COMMAND} -E echo "nvcc failed: ortkv will use its ONNX function on CUDA")
endif()
set(cuda_library ${PROJECT_BINARY_DIR}/libortkv_cuda.so)
file(GLOB cuda_inputs native/*.h native/cuda/* native/ort/*.h native/twinkv/*)
add_custom_command(OUTPUT ${cuda_library}
  COMMAND ${CMAKE_COMMAND} -E rm -f ${cuda_library}
  COMMAND ${ORTKV_NVCC} ${nvcc_flags} -I. cuda/library.cu cuda/twinkv.cu ort/operator.cpp
          -o ${cuda_library} ${on_failure}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/native
  DEPENDS ${cuda_inputs} native/ort/operator.cpp
  VERBATIM)
add_custom_target(ortkv_cuda ALL DEPENDS ${cuda_library})
install(PROGRAMS ${cuda_library} DESTINATION ortkv OPTIONAL)
