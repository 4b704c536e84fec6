// A convolution along one axis. Time lies across the lanes, so the weights are read as they are.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/tile.h"

namespace ortkv::cpu {
namespace {

// What `depth` weights, from `first` on, meet at `columns` times: [depth, Vectors * kLanes].
template <int Vectors>
ORTKV_INLINE void pack_taps(const Convolution& layer, int64_t time, int64_t columns, int64_t first,
                            int64_t depth, float* panel) {
  const int64_t taps = layer.taps, length = layer.length, dilation = layer.dilation;
  const float* channel = layer.x + first / taps * length + time;
  const int last_lanes = static_cast<int>(columns - (Vectors - 1) * kLanes);
  for (int64_t i = 0, tap = first % taps; i < depth; ++i, panel += Vectors * kLanes) {
    const float* at = channel + tap * dilation;
    ORTKV_UNROLL
    for (int v = 0; v < Vectors; ++v, at += kLanes) {
      store(panel + v * kLanes, v + 1 < Vectors ? load(at) : load_first(at, last_lanes));
    }
    if (++tap == taps) tap = 0, channel += length;
  }
}

template <int Rows, int Vectors>
__attribute__((noinline)) void convolve_tile(const Convolution& layer, int64_t row, int64_t time,
                                             int64_t columns, int64_t first, int64_t depth,
                                             const float* panel) {
  const Scalars weights{layer.weights + first, layer.depth, 1};
  const Tile<Rows, Vectors> tile(weights, row, panel, Vectors * kLanes, depth);
  const int last_lanes = static_cast<int>(columns - (Vectors - 1) * kLanes);
  const int64_t stride = layer.results;
  const float* const bias = layer.bias;
  float* const y = layer.y + row * stride + time;
  tile.each([&](int r, int v) ORTKV_LAMBDA {
    float* const at = y + r * stride + v * kLanes;
    const int lanes = v + 1 < Vectors ? kLanes : last_lanes;
    const Floats before = first ? load_first(at, lanes) : splat(bias ? bias[row + r] : 0.0f);
    store_first(at, before + tile.sums[r][v], lanes);
  });
}

// The region's rows are output channels, and its columns times.
void convolve(const Convolution& layer, const Region& region, float* panel) {
  const int64_t vectors = (region.end_column - region.first_column + kLanes - 1) / kLanes;
  in_pieces<kVectors>(0, vectors, [&](auto width, int64_t vector) {
    constexpr int kWidth = decltype(width)::value;
    const int64_t time = region.first_column + vector * kLanes;
    const int64_t columns = smaller<int64_t>(kWidth * kLanes, region.end_column - time);
    for (int64_t first = 0; first < layer.depth; first += kConvolutionDepth) {
      const int64_t depth = smaller<int64_t>(kConvolutionDepth, layer.depth - first);
      pack_taps<kWidth>(layer, time, columns, first, depth, panel);
      in_pieces<kTileRows<kWidth>>(region.first_row, region.end_row, [&](auto rows, int64_t row) {
        convolve_tile<decltype(rows)::value, kWidth>(layer, row, time, columns, first, depth, panel);
      });
    }
  });
}

}  // namespace
}  // namespace ortkv::cpu
