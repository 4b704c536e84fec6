// A linear layer on many rows. Each task packs the weights that it needs as it goes, so there is
// no second copy of them.
#pragma once

#include "cpu/simd/epilogue.h"
#include "cpu/simd/tile.h"
#include "cpu/simd/weights.h"

namespace ortkv::cpu {
namespace {

// Copies `depth` inputs' weights for a region's columns into zero-padded panels [depth, kPanel].
template <class Stored>
void pack(const Linear& layer, const Region& region, int64_t first, int64_t depth, float* panels) {
  const Stored* const weights = static_cast<const Stored*>(layer.weights);
  const int64_t k = layer.k, n = layer.n, start = region.first_column;
  const int64_t columns = region.end_column - start;
  const auto place = [&](int64_t i, int64_t c) ORTKV_LAMBDA {
    return panels + (c / kPanel * depth + i) * kPanel + c % kPanel;
  };
  if (columns % kPanel) {
    __builtin_memset(place(0, columns / kPanel * kPanel), 0, sizeof(float) * depth * kPanel);
  }
  if (!layer.transposed) {
    for (int64_t i = 0; i < depth; ++i) {
      const Stored* row = weights + (first + i) * n + start;
      ORTKV_UNROLL
      for (int c = 0; c < kLinearColumns; c += kLanes) {
        if (c * sizeof(Stored) % 64 == 0) prefetch(row + 8 * n + c);
        if (c < columns) store(place(i, c), load_first(row + c, lanes_until(c, columns)));
      }
    }
    return;
  }
  for (int64_t c = 0; c < columns; c += kLanes) {
    for (int64_t i = 0; i < depth; i += kLanes) {
      const int lanes = lanes_until(i, depth);
      Floats square[kLanes];
      ORTKV_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        const Stored* at = weights + (start + smaller(c + j, columns - 1)) * k + first + i;
        prefetch(at + kLanes * k);
        square[j] = load_first(at, lanes);
      }
      transpose(square);
      ORTKV_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        if (j < lanes) store(place(i + j, c), square[j]);
      }
    }
  }
}

template <int Rows>
__attribute__((noinline)) void multiply_tile(Scalars x, const float* panel, int64_t depth,
                                             bool adds, float* sums) {
  Tile<Rows, kVectors> tile(x, 0, panel, kPanel, depth);
  if (adds) {
    tile.each([&](int r, int v) ORTKV_LAMBDA {
      tile.sums[r][v] += load(sums + r * kLinearColumns + v * kLanes);
    });
  }
  tile.each([&](int r, int v)
                ORTKV_LAMBDA { store(sums + r * kLinearColumns + v * kLanes, tile.sums[r][v]); });
}

template <class Stored>
void linear_many_rows(const Linear& layer, const Region& region, float* scratch) {
  float* const panels = scratch;
  float* const sums = scratch + kLinearDepth * kLinearColumns;
  static_assert(kLinearDepth % kLanes == 0, "or rounding a step up could leave the last one empty");
  const int64_t steps = larger<int64_t>(1, (layer.k + kLinearDepth - 1) / kLinearDepth);
  const int64_t step = (layer.k + steps * kLanes - 1) / (steps * kLanes) * kLanes;
  for (int64_t index = 0; index < steps; ++index) {
    const int64_t first = index * step, depth = smaller(step, layer.k - first);
    const bool last = index + 1 == steps;
    pack<Stored>(layer, region, first, depth, panels);
    in_pieces<kTileRows<kVectors>>(region.first_row, region.end_row, [&](auto rows, int64_t row) {
      const Region strip{row, row + rows.value, region.first_column, region.end_column};
      const Scalars x{layer.x + row * layer.k + first, layer.k, 1};
      // With one step, every strip can use the same few lines of sums.
      float* const own = sums + (steps > 1 ? row - region.first_row : 0) * kLinearColumns;
      if (last) fetch_epilogue(layer, strip);
      for (int64_t c = 0; c < region.end_column - region.first_column; c += kPanel) {
        multiply_tile<decltype(rows)::value>(x, panels + c * depth, depth, index > 0, own + c);
      }
      if (last) finish_linear(layer, strip, own, kLinearColumns);
    });
  }
}

}  // namespace
}  // namespace ortkv::cpu
