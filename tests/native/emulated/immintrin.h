// The x86 intrinsics that the kernels use, lane by lane, so that a processor with neither AVX2 nor
// VNNI can test the code for both. -DORTKV_EMULATE=ON puts this in front of the compiler's header.
#pragma once

#include <cstdint>

#define ORTKV_EMULATED_VECTOR(name, element, bytes) \
  typedef element name __attribute__((vector_size(bytes), aligned(1), may_alias))
ORTKV_EMULATED_VECTOR(__m128i, long long, 16);
ORTKV_EMULATED_VECTOR(__m256i, long long, 32);
ORTKV_EMULATED_VECTOR(__m512i, long long, 64);
ORTKV_EMULATED_VECTOR(__m256, float, 32);
ORTKV_EMULATED_VECTOR(__m512, float, 64);
using __mmask16 = uint16_t;

// The only modes that the kernels ask for.
enum { _MM_FROUND_TO_NEG_INF = 1, _MM_FROUND_NO_EXC = 8, _CMP_NLT_UQ = 5 };

#define ORTKV_INTRINSIC [[maybe_unused]] __attribute__((noinline)) static

namespace emulated {
namespace {

template <class Lane, class Vector>
Lane get(const Vector& vector, int index) {
  Lane lane;
  __builtin_memcpy(&lane, reinterpret_cast<const char*>(&vector) + index * sizeof lane, sizeof lane);
  return lane;
}

// A vector whose lanes are make(index) where `mask` has that bit, and else zeros.
template <class Vector, class Make>
Vector lanes(int mask, Make make) {
  decltype(make(0)) made[sizeof(Vector) / sizeof make(0)] = {};
  for (unsigned i = 0; i < sizeof made / sizeof *made; ++i) {
    if (mask >> i & 1) made[i] = make(i);
  }
  Vector vector;
  __builtin_memcpy(&vector, made, sizeof made);
  return vector;
}

// The sum of `Count` neighbouring products, from a's and b's `index`-th group.
template <class A, class B, int Count, class Vector>
int64_t products(const Vector& a, const Vector& b, int index) {
  int64_t sum = 0;
  for (int i = index * Count; i < (index + 1) * Count; ++i) sum += get<A>(a, i) * get<B>(b, i);
  return sum;
}

inline int32_t nearest(float x) {
  return __builtin_fabsf(x) < 0x1p31f ? static_cast<int32_t>(__builtin_rintf(x)) : INT32_MIN;
}

inline float widened(uint16_t half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  const float special = fraction ? __builtin_nanf("") : __builtin_inff();
  const float size = exponent ? __builtin_ldexpf(1024 + fraction, exponent - 25) : fraction * 0x1p-24f;
  return (half >> 15 ? -1 : 1) * (exponent == 31 ? special : size);
}

}  // namespace
}  // namespace emulated

#define ORTKV_EACH(Vector, mask, ...) \
  emulated::lanes<Vector>(mask, [&](int i) { return __VA_ARGS__; })

ORTKV_INTRINSIC __m128i _mm_loadu_si128(const __m128i* at) { return *at; }
ORTKV_INTRINSIC __m256i _mm256_loadu_si256(const __m256i* at) { return *at; }

ORTKV_INTRINSIC __m256 _mm256_maskload_ps(const float* at, __m256i mask) {
  return ORTKV_EACH(__m256, ~0, emulated::get<int32_t>(mask, i) < 0 ? at[i] : 0.0f);
}
ORTKV_INTRINSIC __m256i _mm256_cvtepu16_epi32(__m128i x) {
  return ORTKV_EACH(__m256i, ~0, int32_t{emulated::get<uint16_t>(x, i)});
}
ORTKV_INTRINSIC __m256 _mm256_cvtph_ps(__m128i x) {
  return ORTKV_EACH(__m256, ~0, emulated::widened(emulated::get<uint16_t>(x, i)));
}
ORTKV_INTRINSIC __m256i _mm256_cvtps_epi32(__m256 x) {
  return ORTKV_EACH(__m256i, ~0, emulated::nearest(x[i]));
}
ORTKV_INTRINSIC __m256i _mm256_madd_epi16(__m256i a, __m256i b) {
  return ORTKV_EACH(__m256i, ~0, uint32_t(emulated::products<int16_t, int16_t, 2>(a, b, i)));
}
ORTKV_INTRINSIC __m256i _mm256_maddubs_epi16(__m256i a, __m256i b) {
  const auto saturated = [](int64_t x) { return x > 32767 ? 32767 : x < -32768 ? -32768 : x; };
  return ORTKV_EACH(__m256i, ~0, int16_t(saturated(emulated::products<uint8_t, int8_t, 2>(a, b, i))));
}

ORTKV_INTRINSIC __m512 _mm512_maskz_loadu_ps(__mmask16 mask, const float* at) {
  return ORTKV_EACH(__m512, mask, at[i]);
}
ORTKV_INTRINSIC void _mm512_mask_storeu_ps(float* at, __mmask16 mask, __m512 x) {
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) at[i] = x[i];
  }
}
ORTKV_INTRINSIC __m512i _mm512_maskz_cvtepu16_epi32(__mmask16 mask, __m256i x) {
  return ORTKV_EACH(__m512i, mask, int32_t{emulated::get<uint16_t>(x, i)});
}
ORTKV_INTRINSIC __m512 _mm512_maskz_cvtph_ps(__mmask16 mask, __m256i x) {
  return ORTKV_EACH(__m512, mask, emulated::widened(emulated::get<uint16_t>(x, i)));
}
ORTKV_INTRINSIC __m512i _mm512_maskz_cvtps_epi32(__mmask16 mask, __m512 x) {
  return ORTKV_EACH(__m512i, mask, emulated::nearest(x[i]));
}
ORTKV_INTRINSIC __mmask16 _mm512_cmp_ps_mask(__m512 a, __m512 b, int /* _CMP_NLT_UQ */) {
  unsigned mask = 0;
  for (int i = 0; i < 16; ++i) mask |= !(a[i] < b[i]) << i;
  return mask;
}
ORTKV_INTRINSIC __m512 _mm512_reduce_ps(__m512 x, int /* _MM_FROUND_TO_NEG_INF */) {
  return ORTKV_EACH(__m512, ~0, __builtin_isinf(x[i]) ? 0.0f : x[i] - __builtin_floorf(x[i]));
}
ORTKV_INTRINSIC __m512 _mm512_maskz_scalef_ps(__mmask16 mask, __m512 x, __m512 power) {
  return ORTKV_EACH(__m512, mask, float(x[i] * __builtin_exp2(__builtin_floor(power[i]))));
}
ORTKV_INTRINSIC __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  using namespace emulated;
  return ORTKV_EACH(__m512i, ~0, uint32_t(get<int32_t>(sums, i) + products<int16_t, int16_t, 2>(a, b, i)));
}
ORTKV_INTRINSIC __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  using namespace emulated;
  return ORTKV_EACH(__m512i, ~0, uint32_t(get<int32_t>(sums, i) + products<uint8_t, int8_t, 4>(a, b, i)));
}
