// A linear layer on a few rows, as in decoding. Memory is the limit, so the weights are read once,
// in the order that they lie in.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/tile.h"
#include "cpu/simd/weights.h"

namespace ortkv::cpu {
namespace {

// For weights [n, k]: kLanes dot products at a time.
template <class Stored>
void sum_by_columns(const Linear& layer, const Share& share, float* sums) {
  constexpr int kAtOnce = 4;
  const Stored* const weights = static_cast<const Stored*>(layer.weights);
  const int64_t k = layer.k, whole = k - k % kLanes;
  for (int64_t column = share.first_column; column < share.end_column; column += kLanes) {
    Floats products[kFewRows][kLanes];
    for (int group = 0; group < kLanes; group += kAtOnce) {
      const Stored* w[kAtOnce];
      for (int j = 0; j < kAtOnce; ++j) {
        w[j] = weights + smaller(column + group + j, share.end_column - 1) * k;
      }
      in_pieces<2>(0, layer.rows, [&](auto rows, int64_t row) ORTKV_LAMBDA {
        Tile<decltype(rows)::value, kAtOnce> tile;
        const auto add = [&](int64_t i, auto read) ORTKV_LAMBDA {
          tile.each([&](int r, int j) ORTKV_LAMBDA {
            tile.sums[r][j] += read(layer.x + (row + r) * k + i) * read(w[j] + i);
          });
        };
        for (int64_t i = 0; i < whole; i += kLanes) {
          prefetch_run(w[0] + kAtOnce * (k + i), kAtOnce * kLanes);
          add(i, [](auto* at) ORTKV_LAMBDA { return load(at); });
        }
        if (whole < k) {
          add(whole, [&](auto* at) ORTKV_LAMBDA { return load_first(at, lanes_until(whole, k)); });
        }
        tile.each([&](int r, int j) ORTKV_LAMBDA { products[row + r][group + j] = tile.sums[r][j]; });
      });
    }
    for (int64_t row = 0; row < layer.rows; ++row) {
      store_first(sums + row * layer.n + column, sum_each(products[row]),
                  lanes_until(column, share.end_column));
    }
  }
}

// For weights [k, n]: adds a few inputs' rows of them to the sums at a time.
template <class Stored>
void sum_by_inputs(const Linear& layer, const Share& share, float* sums) {
  const int64_t n = layer.n, width = share.end_column - share.first_column;
  const int64_t whole = width - width % kLanes;
  const Stored* const weights = static_cast<const Stored*>(layer.weights) + share.first_column;
  for (int64_t row = 0; row < layer.rows; ++row) {
    __builtin_memset(sums + row * n + share.first_column, 0, sizeof(float) * width);
  }
  in_pieces<4>(share.first_input, share.end_input, [&](auto count, int64_t first) {
    constexpr int kCount = decltype(count)::value;
    const Stored* const w = weights + first * n;
    for (int64_t row = 0; row < layer.rows; ++row) {
      float* const own = sums + row * n + share.first_column;
      Floats x[kCount];
      for (int i = 0; i < kCount; ++i) x[i] = splat(layer.x[row * layer.k + first + i]);
      const auto add = [&](int64_t c, int lanes) ORTKV_LAMBDA {
        Floats sum = load_first(own + c, lanes);
        ORTKV_UNROLL
        for (int i = 0; i < kCount; ++i) sum += x[i] * load_first(w + i * n + c, lanes);
        store_first(own + c, sum, lanes);
      };
      for (int64_t c = 0; c < whole; c += kLanes) {
        if (width == n) prefetch_run(w + kCount * (n + c), kCount * kLanes);
        add(c, kLanes);
      }
      if (whole < width) add(whole, lanes_until(whole, width));
    }
  });
}

template <class Stored>
void linear_few_rows(const Linear& layer, const Share& share, float* sums) {
  (layer.transposed ? sum_by_columns<Stored> : sum_by_inputs<Stored>)(layer, share, sums);
}

}  // namespace
}  // namespace ortkv::cpu
