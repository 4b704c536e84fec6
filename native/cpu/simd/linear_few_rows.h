// A linear layer on a few rows, as in decoding. Memory is the limit, so the weights are read once,
// as a few long streams. The processor follows those best unaided: prefetching cost a third on
// Zen 4.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/tile.h"
#include "cpu/simd/weights.h"

namespace ortkv::cpu {
namespace {

// Covers the stored rows [first, end) with visit(Constant<count>, row, distance between them).
template <class Visit>
ORTKV_INLINE void in_streams(int64_t first, int64_t end, Visit visit) {
  constexpr int kStreams = 4;
  const int64_t length = (end - first) / kStreams;
  for (int64_t i = 0; i < length; ++i) visit(Constant<kStreams>(), first + i, length);
  for (int64_t row = first + kStreams * length; row < end; ++row) visit(Constant<1>(), row, 0);
}

// For weights [n, k]: a dot product for each column.
template <class Stored>
void sum_by_columns(const Linear& layer, const Share& share, float* sums) {
  const int64_t k = layer.k, whole = k - k % kLanes;
  in_streams(share.first_column, share.end_column, [&](auto count, int64_t column, int64_t apart) {
    const Stored* const w = static_cast<const Stored*>(layer.weights) + column * k;
    in_pieces<2>(0, layer.rows, [&](auto rows, int64_t row) ORTKV_LAMBDA {
      Tile<decltype(rows)::value, decltype(count)::value> tile;
      const auto add = [&](int64_t i, auto read) ORTKV_LAMBDA {
        tile.each([&](int r, int j) ORTKV_LAMBDA {
          tile.sums[r][j] += read(layer.x + (row + r) * k + i) * read(w + j * apart * k + i);
        });
      };
      for (int64_t i = 0; i < whole; i += kLanes) {
        add(i, [](auto* at) ORTKV_LAMBDA { return load(at); });
      }
      if (whole < k) {
        add(whole, [&](auto* at) ORTKV_LAMBDA { return load_first(at, lanes_until(whole, k)); });
      }
      tile.each([&](int r, int j) ORTKV_LAMBDA {
        sums[(row + r) * layer.n + column + j * apart] = sum_of_lanes(tile.sums[r][j]);
      });
    });
  });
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
  in_streams(share.first_input, share.end_input, [&](auto count, int64_t first, int64_t apart) {
    constexpr int kCount = decltype(count)::value;
    const Stored* const w = weights + first * n;
    for (int64_t row = 0; row < layer.rows; ++row) {
      float* const own = sums + row * n + share.first_column;
      Floats x[kCount];
      for (int i = 0; i < kCount; ++i) x[i] = splat(layer.x[row * layer.k + first + i * apart]);
      const auto add = [&](int64_t c, int lanes) ORTKV_LAMBDA {
        Floats sum = load_first(own + c, lanes);
        ORTKV_UNROLL
        for (int i = 0; i < kCount; ++i) sum += x[i] * load_first(w + i * apart * n + c, lanes);
        store_first(own + c, sum, lanes);
      };
      for (int64_t c = 0; c < whole; c += kLanes) add(c, kLanes);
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
