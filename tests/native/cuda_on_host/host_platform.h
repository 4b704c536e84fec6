// native/cuda/platform.h for the host. Launches wait in their stream until it is waited for, the
// threads of a block are fibers in shuffled order, and the tensor cores follow PTX's layouts.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>

#define ORTKV_DEVICE inline
#define ORTKV_BLOCK_SHARED static
#define ORTKV_UNROLL

namespace ortkv::cuda {

constexpr const char* kProvider = "CPUExecutionProvider";
constexpr int kBlockThreads = 256;

struct alignas(16) Fragment {
  uint32_t x, y, z, w;
};

void sync_block();
void sync_warp();
void warp_multiply(float (&sums)[4][8][4], const Fragment (&a)[4], const Fragment (&b)[4]);
uint16_t to_half(float value);
float from_half(uint16_t bits);

inline int32_t atomic_add(int32_t* at, int32_t value) { return (*at += value) - value; }
inline void atomic_min(int32_t* at, int32_t value) { *at = value < *at ? value : *at; }
inline void atomic_max(uint64_t* at, uint64_t value) { *at = value > *at ? value : *at; }
inline Fragment load_constant(const Fragment* at) { return *at; }

void wait_for(void* stream);
void for_each_block(void* stream, int64_t blocks, std::function<void(int64_t, int)> step);
void for_each_index(void* stream, int64_t count, std::function<void(int64_t)> step);

}  // namespace ortkv::cuda
