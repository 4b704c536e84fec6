// What follows a linear layer's product: its bias, activation, factor and residual.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/vector.h"

namespace ortkv::cpu {
namespace {

// x * Phi(x), with erf from Abramowitz and Stegun's 7.1.26, whose error is under 1.5e-7.
ORTKV_INLINE Floats gelu(Floats x) {
  const Floats t = 1.0f / (larger(x, -x) * (0.3275911f * 0.70710678f) + 1.0f);
  Floats series = t * (1.061405429f / 2) - 1.453152027f / 2;
  series = ((series * t + 1.421413741f / 2) * t - 0.284496736f / 2) * t + 0.254829592f / 2;
  const Floats tail = series * t * exponential(x * x * -0.5f);
  return x * (x < 0 ? tail : 1.0f - tail);
}

ORTKV_INLINE Floats sigmoid(Floats x) {
  const Floats small = exponential(smaller(x, -x));
  return (x < 0 ? small : splat(1.0f)) / (small + 1.0f);
}

template <class Activate>
ORTKV_INLINE void finish_with(const Linear layer, const Region region, const float* sums,
                              int64_t stride, Activate activate) {
  const auto vector = [&](int64_t row, int64_t column, int lanes) ORTKV_LAMBDA {
    const int64_t at = row * layer.n + column;
    Floats y =
        load_first(sums + (row - region.first_row) * stride + column - region.first_column, lanes);
    if (layer.bias) y += load_first(layer.bias + column, lanes);
    y = activate(y);
    if (layer.factor) y *= load_first(layer.factor + at, lanes);
    if (layer.residual) y += load_first(layer.residual + at, lanes);
    store_first(layer.y + at, y, lanes);
  };
  for (int64_t row = region.first_row; row < region.end_row; ++row) {
    int64_t column = region.first_column;
    for (; column + kLanes <= region.end_column; column += kLanes) vector(row, column, kLanes);
    if (column < region.end_column) vector(row, column, lanes_until(column, region.end_column));
  }
}

// Inline, because GCC drops a call to a function that only prefetches.
ORTKV_INLINE void fetch_epilogue(const Linear& layer, const Region& region) {
  for (int64_t row = region.first_row; row < region.end_row; ++row) {
    for (int64_t c = region.first_column; c < region.end_column; c += kLineFloats) {
      prefetch(layer.y + row * layer.n + c);
      if (layer.factor) prefetch(layer.factor + row * layer.n + c);
      if (layer.residual) prefetch(layer.residual + row * layer.n + c);
    }
  }
}

void finish_linear(const Linear& layer, const Region& region, const float* sums, int64_t stride) {
  const auto with = [&](auto activate)
                        ORTKV_LAMBDA { finish_with(layer, region, sums, stride, activate); };
  switch (layer.activation) {
    case Activation::kNone:
      return with([](Floats x) ORTKV_LAMBDA { return x; });
    case Activation::kRelu:
      return with([](Floats x) ORTKV_LAMBDA { return larger(Floats{}, x); });
    case Activation::kGelu:
      return with([](Floats x) ORTKV_LAMBDA { return gelu(x); });
    case Activation::kTanhGelu:
      return with([](Floats x) ORTKV_LAMBDA {
        return x * sigmoid(x * (x * x * 0.0713548163f + 1.59576912f));
      });
    case Activation::kSilu:
      return with([](Floats x) ORTKV_LAMBDA { return x * sigmoid(x); });
  }
}

}  // namespace
}  // namespace ortkv::cpu
