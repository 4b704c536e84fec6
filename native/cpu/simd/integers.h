// Products of small integers, of which each 32-bit lane holds two or four.
#pragma once

#include "cpu/simd/tile.h"

namespace ortkv::cpu {
namespace {

#ifdef __AVX512VNNI__
constexpr bool kHasByteProducts = true;
#else
constexpr bool kHasByteProducts = false;
#endif

#ifdef __AVX2__
constexpr bool kHasSmallByteProducts = true;  // Of unsigned bytes under 16.
#else
constexpr bool kHasSmallByteProducts = false;
#endif

// Adds to each lane of `sums` the two products of that lane's int16 halves. Sums wrap.
ORTKV_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (Ints)((Bits)sums + (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#else
  const auto low = [](Ints x) ORTKV_LAMBDA { return (Ints)((Bits)x << 16) >> 16; };
  return (Ints)((Bits)sums + (Bits)(low(a) * low(b)) + (Bits)((a >> 16) * (b >> 16)));
#endif
}

// With Group 4, `a` holds unsigned bytes and `b` signed ones, if the constants above allow it.
// `total` gives the sums. Small bytes are summed in 16 bits until then, which holds eight steps.
template <int Group>
ORTKV_INLINE Ints add_products(Ints sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  if constexpr (Group == 4) return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  if constexpr (Group == 4) {
    typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));
    return (Ints)((Shorts)sums + (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b));
  }
#else
  static_assert(Group == 2);
#endif
  return add_pair_products(sums, a, b);
}

template <int Group>
ORTKV_INLINE Ints total(Ints sums) {
  return Group == 4 && !kHasByteProducts ? add_pair_products(Ints{}, sums, splat(0x00010001)) : sums;
}

ORTKV_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// The nearest integers, which must be under 2**22 in size.
ORTKV_INLINE Ints rounded(Floats x) {
#if defined(__AVX512DQ__)
  return (Ints)_mm512_maskz_cvtps_epi32(0xffff, x);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtps_epi32(x);
#else
  constexpr float kRounder = 0x1.8p23f;  // Leaves round(x) in a sum's lowest bits.
  return (Ints)((Bits)(x + kRounder) - (Bits)splat(kRounder));
#endif
}

// Each lane gets the low bits of part(0) to part(Group - 1), the first lowest.
template <int Group, bool Signed, class Part>
ORTKV_INLINE Ints interleaved(Part part) {
  constexpr int kWidth = 32 / Group;
  Bits lanes{};
  ORTKV_UNROLL
  for (int i = 0; i < Group; ++i) {
    const Bits bits = (Bits)part(i);
    lanes |= (Signed && i + 1 < Group ? bits & ((1u << kWidth) - 1) : bits) << (i * kWidth);
  }
  return (Ints)lanes;
}

// Four bytes of integers, in memory that may hold floats at other times.
typedef int32_t Word __attribute__((may_alias));
typedef int32_t Words __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

ORTKV_INLINE Ints load_words(const void* at) { return *static_cast<const Words*>(at); }
ORTKV_INLINE void store_words(void* at, Ints v) { *static_cast<Words*>(at) = v; }

// Stores the lanes' low bits, Group to a word.
template <int Group>
ORTKV_INLINE void store_narrow(void* at, Ints v) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes), aligned(1), may_alias));
  typedef int16_t Shorts __attribute__((vector_size(2 * kLanes), aligned(1), may_alias));
  if constexpr (Group == 4) {
    *static_cast<Bytes*>(at) = __builtin_convertvector(v, Bytes);
  } else {
    *static_cast<Shorts*>(at) = __builtin_convertvector(v, Shorts);
  }
}

ORTKV_INLINE Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }

// Like `Tile`, on words of Group integers.
template <int Group, int Rows, int Vectors>
struct IntegerTile {
  Ints sums[Rows][Vectors];

  // start(r) is the value that row r's sums begin with.
  template <class Start>
  ORTKV_INLINE explicit IntegerTile(Start start) {
    each([&](int r, int v) ORTKV_LAMBDA { sums[r][v] = splat(start(r)); });
  }

  // sums[r] += a[r * row_stride + k * depth_stride] * b[k * b_stride + lane], for each k.
  ORTKV_INLINE void add(const Word* a, int64_t row_stride, int64_t depth_stride, const Word* b,
                        int64_t b_stride, int64_t depth) {
    for (int64_t k = 0; k < depth; ++k) {
      add(a + k * depth_stride, row_stride,
          [&](int v) ORTKV_LAMBDA { return load_words(b + k * b_stride + v * kLanes); });
    }
  }

  // One step of that, in which vector(v) gives b.
  template <class Vector>
  ORTKV_INLINE void add(const Word* a, int64_t row_stride, Vector vector) {
    Ints vectors[Vectors];
    ORTKV_UNROLL
    for (int v = 0; v < Vectors; ++v) vectors[v] = vector(v);
    ORTKV_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Ints scalar = splat(a[r * row_stride]);
      ORTKV_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = add_products<Group>(sums[r][v], vectors[v], scalar);
      }
    }
  }

  template <class Visit>
  static ORTKV_INLINE void each(Visit visit) {
    Tile<Rows, Vectors>::each(visit);
  }
};

// Without a fused instruction, each product needs a register of its own.
template <int Vectors>
constexpr int kIntegerRows = kHasByteProducts ? kTileRows<Vectors> : 4;

}  // namespace
}  // namespace ortkv::cpu
