// Compiled once for each instruction set, as the table ORTKV_TABLE(kernels).
#include "cpu/kernels.h"

#include "cpu/simd/convolve.h"
#include "cpu/simd/linear.h"
#include "cpu/simd/linear_few_rows.h"
#include "cpu/simd/twins.h"

namespace ortkv::cpu {
namespace {

static_assert(kPanel <= kMaxPanel && kLinearColumns % kPanel == 0);

void rotate(const RotaryRows& rows) {
  const int64_t rotated = rows.rotated, half = rotated / 2;
  const int64_t cos_stride = rows.cos_stride, sin_stride = rows.sin_stride;
  const bool dense = cos_stride == 1 && sin_stride == 1;
  const Floats signs = (lane_numbers(kEachLane) & 1) == 0 ? splat(-1.0f) : splat(1.0f);
  for (int64_t head = 0; head < rows.heads; ++head) {
    const float* x = rows.x + head * rows.d;
    const float* cos = rows.cos + head * rows.cos_head_stride;
    const float* sin = rows.sin + head * rows.sin_head_stride;
    float* y = rows.y + head * rows.d;
    const auto vector = [&](int64_t f, Floats turned) ORTKV_LAMBDA {
      store(y + f, load(x + f) * load(cos + f) + turned * load(sin + f));
    };
    const auto pair = [&](int64_t a, int64_t b) ORTKV_LAMBDA {
      y[a] = x[a] * cos[a * cos_stride] - x[b] * sin[a * sin_stride];
      y[b] = x[b] * cos[b * cos_stride] + x[a] * sin[b * sin_stride];
    };
    // The last vector steps back to overlap the one before it, which leaves no remainder.
    if (rows.interleaved && dense && rotated >= kLanes) {
      for (int64_t next = 0; next < rotated; next += kLanes) {
        const int64_t f = smaller(next, rotated - kLanes);
        vector(f, signs * partners<1>(load(x + f)));
      }
    } else if (rows.interleaved) {
      for (int64_t f = 0; f < rotated; f += 2) pair(f, f + 1);
    } else if (dense && half >= kLanes) {
      for (int64_t next = 0; next < half; next += kLanes) {
        const int64_t f = smaller(next, half - kLanes);
        vector(f, -load(x + f + half));
        vector(f + half, load(x + f));
      }
    } else {
      for (int64_t f = 0; f < half; ++f) pair(f, f + half);
    }
    for (int64_t f = rotated; f < rows.d; ++f) y[f] = x[f];
  }
}

double fma_burst(int64_t rounds) {
  constexpr int kChains = 6 * kVectors;
  volatile float unknown = 0.5f;  // Keeps the compiler from working the result out.
  const Floats factor = splat(unknown), term = splat(unknown);
  Floats chains[kChains];
  for (Floats& chain : chains) chain = splat(unknown);
  for (int64_t round = 0; round < rounds; ++round) {
    ORTKV_UNROLL
    for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * factor + term;
  }
  for (const Floats& chain : chains) unknown = sum_of_lanes(chain);
  return 2.0 * kLanes * kChains * static_cast<double>(rounds);
}

template <class Stored>
constexpr LinearKernels kLinear{linear_many_rows<Stored>, linear_few_rows<Stored>};

}  // namespace

extern const Kernels ORTKV_TABLE(kernels);
const Kernels ORTKV_TABLE(kernels){kPanel,         find_twins,    rotate,
                                   kLinear<float>, kLinear<Half>, kLinear<BFloat>,
                                   finish_linear,  convolve,      fma_burst};

}  // namespace ortkv::cpu
