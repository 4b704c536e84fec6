// Loading weights as float32, from the types that they may be stored in.
#pragma once

#include "cpu/simd/vector.h"

namespace ortkv::cpu {
namespace {

struct Half {
  uint16_t bits;
};

struct BFloat {
  uint16_t bits;
};

template <class Stored>
ORTKV_INLINE Ints load_bits(const Stored* at) {
#if defined(__AVX512DQ__)
  return (Ints)_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_loadu_si256((const __m256i*)at));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)at));
#else
  typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes), aligned(1), may_alias));
  return __builtin_convertvector(*reinterpret_cast<const Shorts*>(at), Ints);
#endif
}

ORTKV_INLINE Floats load(const BFloat* at) { return (Floats)((Bits)load_bits(at) << 16); }

ORTKV_INLINE Floats load(const Half* at) {
#if defined(__AVX512DQ__)
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256((const __m256i*)at));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)at));
#else
  const Ints bits = load_bits(at), size = bits & 0x7fff;
  const Ints normal = (size << 13) + (size >= 0x7c00 ? splat(224 << 23) : splat(112 << 23));
  const Ints subnormal = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  return (Floats)((Bits)(size < 0x400 ? subnormal : normal) | (Bits)(bits & 0x8000) << 16);
#endif
}

template <class Stored>
ORTKV_INLINE Floats load_first(const Stored* at, int count) {
  if (count == kLanes) return load(at);
  Stored padded[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) padded[lane] = at[lane];
  return load(padded);
}

}  // namespace
}  // namespace ortkv::cpu
