// A linear layer over packed weights, with its bias and GELU applied in registers.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/tile.h"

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

// Adds the products of inputs [first, first + depth) to `Rows` rows and kPanel columns.
template <int Rows>
void linear_tile(const LinearBlock& block, int64_t row, int64_t column, int64_t first,
                 int64_t depth) {
  const int64_t n = block.n, in_panel = column % kWeightPanel;
  const float* weights =
      block.weights + (column - in_panel) * block.k + first * kWeightPanel + in_panel;
  float* const y = block.y + row * n + column;
  constexpr bool kBoundByWeights = Rows < kTileRows<kVectors>;
  if constexpr (!kBoundByWeights) {
    for (int r = 0; r < Rows; ++r) {
      for (int c = 0; c < kPanel; c += kLineFloats) prefetch(y + r * n + c);
    }
  }
  const auto fetch_next_weights = [&](int64_t k) ORTKV_LAMBDA {
    for (int c = 0; kBoundByWeights && c < kPanel; c += kLineFloats) {
      prefetch(weights + (depth + k) * kWeightPanel + c);
    }
  };
  Tile<Rows, kVectors> tile({block.x + first, block.k, 1}, row, weights, kWeightPanel, depth,
                            fetch_next_weights);

  const float* so_far = first == 0 ? block.bias + column : y;
  const int64_t so_far_stride = first == 0 ? 0 : n;
  const bool activate = block.gelu && first + depth == block.k;
  tile.each([&](int r, int v) ORTKV_LAMBDA {
    const int lanes = lanes_until(column + v * kLanes, n);
    if (lanes <= 0) return;
    const Floats sum = tile.sums[r][v] + load_first(so_far + r * so_far_stride + v * kLanes, lanes);
    store_first(y + r * n + v * kLanes, activate ? gelu(sum) : sum, lanes);
  });
}

void linear(const LinearBlock& block) {
  // The weights of one step stay in L2 for many rows. For few, they arrive in L1 a step ahead.
  const int64_t step = block.rows < kTileRows<kVectors> ? 64 : 1024;
  for (int64_t panel = block.first_column; panel < block.end_column; panel += kWeightPanel) {
    const int64_t end = smaller(panel + kWeightPanel, block.end_column);
    for (int64_t first = 0; first == 0 || first < block.k; first += step) {
      for (int64_t column = panel; column < end; column += kPanel) {
        in_pieces<kTileRows<kVectors>>(0, block.rows, [&](auto rows, int64_t row) {
          linear_tile<decltype(rows)::value>(block, row, column, first,
                                             smaller(step, block.k - first));
        });
      }
    }
  }
}

}  // namespace
}  // namespace ortkv::cpu
