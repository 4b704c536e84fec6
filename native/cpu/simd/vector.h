// One vector type, as wide as this file is being compiled for.
//
// Everything in this folder is compiled once for each instruction set. So it has internal linkage
// and calls no standard-library template: the linker could pick such a function's AVX-512 copy for
// every caller.
#pragma once

#include <cfloat>
#include <cstdint>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

// The name of a table of kernels, such as avx2_kernels. The build defines ORTKV_SET.
#define ORTKV_PASTE(set, name) set##_##name
#define ORTKV_TABLE_OF(set, name) ORTKV_PASTE(set, name)
#define ORTKV_TABLE(name) ORTKV_TABLE_OF(ORTKV_SET, name)

#define ORTKV_INLINE inline __attribute__((always_inline))
#define ORTKV_LAMBDA __attribute__((always_inline))
#define ORTKV_UNROLL _Pragma("GCC unroll 24")

namespace ortkv::cpu {
namespace {

// kVectors is the width of a register tile of 6 rows: 4 with 32 registers, 2 with 16.
#if defined(__AVX512DQ__)
constexpr int kLanes = 16, kVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kVectors = 4;
#else
constexpr int kLanes = 4, kVectors = 2;
#endif
constexpr int kPanel = kLanes * kVectors;
constexpr float kInfinity = __builtin_inff();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class T>
ORTKV_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// Ignores a NaN in `a`.
template <class T>
ORTKV_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

ORTKV_INLINE Floats splat(float value) { return value - Floats{}; }
ORTKV_INLINE Ints splat(int32_t value) { return value - Ints{}; }

// Typedefs, because Clang does not lower the alignment of an alias declaration.
typedef float UnalignedFloats __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef int32_t UnalignedInts __attribute__((vector_size(4 * kLanes), aligned(4)));

ORTKV_INLINE Floats load(const float* at) { return *reinterpret_cast<const UnalignedFloats*>(at); }
ORTKV_INLINE Ints load(const int32_t* at) { return *reinterpret_cast<const UnalignedInts*>(at); }
ORTKV_INLINE void store(float* at, Floats v) { *reinterpret_cast<UnalignedFloats*>(at) = v; }
ORTKV_INLINE void store(int32_t* at, Ints v) { *reinterpret_cast<UnalignedInts*>(at) = v; }

template <int... Lane>
ORTKV_INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

// The first `count` lanes, and zeros. Reads nothing past them.
ORTKV_INLINE Floats load_first(const float* at, int count) {
#if defined(__AVX512DQ__)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << count) - 1), at);
#elif defined(__AVX2__)
  if (count == kLanes) return load(at);
  return _mm256_maskload_ps(at, (__m256i)(lane_numbers(kEachLane) < count));
#else
  if (count == kLanes) return load(at);
  return Floats{count > 0 ? at[0] : 0, count > 1 ? at[1] : 0, count > 2 ? at[2] : 0,
                count > 3 ? at[3] : 0};
#endif
}

ORTKV_INLINE void store_first(float* at, Floats v, int count) {
#if defined(__AVX512DQ__)
  _mm512_mask_storeu_ps(at, static_cast<__mmask16>((1u << count) - 1), v);
#else
  if (count == kLanes) return store(at, v);
  for (int lane = 0; lane < count; ++lane) at[lane] = v[lane];
#endif
}

// How much of a vector lies between `first` and `end`.
ORTKV_INLINE int lanes_until(int64_t first, int64_t end) {
  return static_cast<int>(smaller<int64_t>(kLanes, end - first));
}

// Lane i of the result is lane Pick::lane(i) of a followed by b.
template <class Pick, int... Lane>
ORTKV_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::lane(Lane)...});
#endif
}

template <int Distance>
struct Partner {
  static constexpr int lane(int i) { return i ^ Distance; }
};

template <int Distance>
ORTKV_INLINE Floats partners(Floats v) {
  return shuffle<Partner<Distance>>(v, v, kEachLane);
}

template <int Distance = kLanes / 2, class Combine>
ORTKV_INLINE float fold_lanes(Floats v, Combine combine) {
  v = combine(partners<Distance>(v), v);
  if constexpr (Distance == 1) {
    return v[0];
  } else {
    return fold_lanes<Distance / 2>(v, combine);
  }
}

ORTKV_INLINE float sum_of_lanes(Floats v) {
  return fold_lanes(v, [](Floats a, Floats b) { return a + b; });
}

ORTKV_INLINE float largest_lane(Floats v) {
  return fold_lanes(v, [](Floats a, Floats b) { return larger(a, b); });
}

template <int Parity>
struct EverySecond {
  static constexpr int lane(int i) { return 2 * i + Parity; }
};

// Lane i of the result is the sum of the lanes of v[i].
template <int Count = kLanes>
ORTKV_INLINE Floats sum_each(const Floats* v) {
  if constexpr (Count == 1) {
    return v[0];
  } else {
    const Floats a = sum_each<Count / 2>(v), b = sum_each<Count / 2>(v + Count / 2);
    return shuffle<EverySecond<0>>(a, b, kEachLane) + shuffle<EverySecond<1>>(a, b, kEachLane);
  }
}

ORTKV_INLINE void transpose(Floats (&v)[kLanes]) {
  ORTKV_UNROLL
  for (int stage = 1; stage < kLanes; stage *= 2) {
    Floats next[kLanes];
    ORTKV_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = shuffle<EverySecond<0>>(v[2 * i], v[2 * i + 1], kEachLane);
      next[i + kLanes / 2] = shuffle<EverySecond<1>>(v[2 * i], v[2 * i + 1], kEachLane);
    }
    ORTKV_UNROLL
    for (int i = 0; i < kLanes; ++i) v[i] = next[i];
  }
}

// e**x, by a minimax polynomial for 2**f whose own relative error is under 1e-7. NaN stays NaN.
// Results under 2**-100 become 0, since subnormal numbers slow a multiply-add. Results over 2**100
// are only known to be that large.
ORTKV_INLINE Floats exponential(Floats x) {
  Floats y = x * 1.44269504f;
#if defined(__AVX512DQ__)
  const Floats f = _mm512_reduce_ps(y, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  Floats power = f * 0.00186713057f + 0.00901702925f;
  power = (((power * f + 0.0557999139f) * f + 0.24016445f) * f + 0.693151312f) * f + 1.0f;
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(y, splat(-100.0f), _CMP_NLT_UQ), power, y);
#else
  constexpr float kRounder = 0x1.8p23f + 127;  // Leaves round(y) + 127 in a sum's lowest bits.
  y = smaller(splat(100.0f), y);
  const Floats rounded = y + kRounder, f = y - (rounded - kRounder);
  Floats power = f * 0.00132647272f + 0.00967151281f;
  power = (((power * f + 0.0555073374f) * f + 0.240222421f) * f + 0.693146978f) * f + 1.0f;
  return y < -100.0f ? Floats{} : power * (Floats)((Bits)rounded << 23);
#endif
}

ORTKV_INLINE Floats square_root(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

constexpr int kLineFloats = 16;

// Starts to bring a cache line in. Any address will do.
ORTKV_INLINE void prefetch(const void* at) { __builtin_prefetch(at); }

// Only as far as the second-level cache.
ORTKV_INLINE void prefetch_far(const void* at) { __builtin_prefetch(at, 0, 2); }

}  // namespace
}  // namespace ortkv::cpu
