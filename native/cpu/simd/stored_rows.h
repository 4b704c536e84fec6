// Loading keys and values as float32, from the types that a cache may store them in.
#pragma once

#include "cpu/attention.h"
#include "cpu/simd/weights.h"

namespace ortkv::cpu {
namespace {

struct Byte {
  int8_t value;
};

ORTKV_INLINE Floats load(const Byte* at) {
#if defined(__AVX512DQ__)
  const Ints whole = (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128((const __m128i*)at));
#elif defined(__AVX2__)
  const Ints whole = (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)at));
#else
  const Ints whole{at[0].value, at[1].value, at[2].value, at[3].value};
#endif
  return __builtin_convertvector(whole, Floats);
}

template <class Stored>
struct StoredRows {
  static constexpr bool kScaled = sizeof(Stored) == 1;

  const char* bytes;
  int64_t width, count;

  // In bytes, as `row_bytes` gives it.
  ORTKV_INLINE int64_t stride() const { return width * int64_t{sizeof(Stored)} + 2 * kScaled; }

  ORTKV_INLINE const Stored* operator[](int64_t row) const {
    return reinterpret_cast<const Stored*>(bytes + row * stride());
  }

  // The rows from `row` on.
  ORTKV_INLINE StoredRows from(int64_t row) const {
    return {bytes + row * stride(), width, count - row};
  }

  // As `load_first`. Narrow types have no masked load, but most rows have another after them.
  ORTKV_INLINE Floats load_part(const Stored* at, int lanes) const {
    if (sizeof(Stored) == 4 || (*this)[count] - at < kLanes) return load_first(at, lanes);
    return lane_numbers(kEachLane) < lanes ? load(at) : Floats{};
  }

  // What the entries of some rows are multiples of, a row to a lane.
  ORTKV_INLINE Floats scales([[maybe_unused]] int64_t first, [[maybe_unused]] int rows) const {
    if constexpr (kScaled) {
      Half pairs[kLanes] = {};
      for (int j = 0; j < rows; ++j) __builtin_memcpy(pairs + j, (*this)[first + j] + width, 2);
      const Bits bits = (Bits)load_bits(pairs);
      const Ints m = (Ints)(bits << 24) >> 24, e = (Ints)(bits << 16) >> 24;
      return __builtin_convertvector(m, Floats) * (Floats)(larger(e + 127, Ints{}) << 23);
    } else {
      return splat(1.0f);
    }
  }
};

}  // namespace
}  // namespace ortkv::cpu
