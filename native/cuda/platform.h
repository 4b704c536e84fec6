// Everything that the kernel asks of CUDA. tests/native/cuda_on_host/ gives the same names for the
// host, so that all the other sources in this folder also run where there is no GPU.
#pragma once

#ifdef ORTKV_CUDA_ON_HOST
#include "host_platform.h"
#else

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#define ORTKV_DEVICE __device__ __forceinline__
#define ORTKV_BLOCK_SHARED __shared__
#define ORTKV_UNROLL _Pragma("unroll")

namespace ortkv::cuda {

constexpr const char* kProvider = "CUDAExecutionProvider";
constexpr int kBlockThreads = 256;

using Fragment = uint4;  // One lane's eight float16 of a 16 x 16 matrix.

ORTKV_DEVICE void sync_block() { __syncthreads(); }
ORTKV_DEVICE int32_t atomic_add(int32_t* at, int32_t value) { return atomicAdd(at, value); }
ORTKV_DEVICE void atomic_min(int32_t* at, int32_t value) { atomicMin(at, value); }
ORTKV_DEVICE void atomic_max(uint64_t* at, uint64_t value) {
  atomicMax(reinterpret_cast<unsigned long long*>(at), value);
}
ORTKV_DEVICE uint16_t to_half(float value) { return __half_as_ushort(__float2half_rn(value)); }
ORTKV_DEVICE float from_half(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
ORTKV_DEVICE Fragment load_constant(const Fragment* at) { return __ldg(at); }

// c += a * b on the tensor cores, as PTX's mma.m16n8k16 lays them out.
ORTKV_DEVICE void multiply_tile(float (&c)[4], Fragment a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
  const uint32_t halves[2][3] = {{a.x, a.y, b0}, {a.z, a.w, b1}};
  ORTKV_UNROLL
  for (const auto& half : halves) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(half[0]), "r"(half[1]), "r"(half[2]));
  }
#endif
}

// The whole warp adds a 64 x 16 by 16 x 64 product. Each of `b` holds two operands, x y and z w.
ORTKV_DEVICE void warp_multiply(float (&sums)[4][8][4], const Fragment (&a)[4],
                                const Fragment (&b)[4]) {
  ORTKV_UNROLL
  for (int i = 0; i < 4; ++i) {
    ORTKV_UNROLL
    for (int j = 0; j < 4; ++j) {
      multiply_tile(sums[i][2 * j], a[i], b[j].x, b[j].y);
      multiply_tile(sums[i][2 * j + 1], a[i], b[j].z, b[j].w);
    }
  }
}

ORTKV_DEVICE void sync_warp() { __syncwarp(); }

inline void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
  }
}

inline void wait_for(void* stream) {
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
}

template <class Step>
__global__ void __launch_bounds__(kBlockThreads) block_kernel(const Step step) {
  step(int64_t{blockIdx.x}, static_cast<int>(threadIdx.x));
}

template <class Step>
__global__ void __launch_bounds__(kBlockThreads) index_kernel(const Step step, int64_t count) {
  const int64_t stride = int64_t{gridDim.x} * kBlockThreads;
  for (int64_t i = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; i < count; i += stride) {
    step(i);
  }
}

// Queues step(block, thread), for threads that work together.
template <class Step>
void for_each_block(void* stream, int64_t blocks, const Step& step) {
  if (blocks > INT32_MAX) throw std::invalid_argument("too many keys for one CUDA launch");
  block_kernel<<<static_cast<unsigned>(blocks), kBlockThreads, 0,
                 static_cast<cudaStream_t>(stream)>>>(step);
  check(cudaGetLastError());
}

// Queues step(index), for calls that are independent of each other.
template <class Step>
void for_each_index(void* stream, int64_t count, const Step& step) {
  const int64_t wanted = (count + kBlockThreads - 1) / kBlockThreads, most = 1 << 20;
  index_kernel<<<static_cast<unsigned>(wanted < most ? wanted : most), kBlockThreads, 0,
                 static_cast<cudaStream_t>(stream)>>>(step, count);
  check(cudaGetLastError());
}

}  // namespace ortkv::cuda
#endif
