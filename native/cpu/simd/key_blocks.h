// What both attention kernels share: the walk over blocks of keys, and what a bias hides.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/tile.h"

namespace ortkv::cpu {
namespace {

// A softmax starts from the lowest finite peak, so that a score of -inf never meets inf - inf.
constexpr float kNoPeak = -FLT_MAX;
// Beside a score above this, one that is masked with the float minimum has a weight of exactly 0.
constexpr float kVisiblePeak = -1e30f;

struct KeyBlock {
  const float* keys;
  const float* values;
  int64_t column;  // Of the first key, in the rows of AttentionTile::bias.
  int count;
};

ORTKV_INLINE KeyBlock key_block(const AttentionTile& tile, int64_t index) {
  const int64_t in_first_run = (tile.runs[0].count + kKeyBlock - 1) / kKeyBlock;
  const bool second = index >= in_first_run;
  const KeyRun& run = tile.runs[second];
  const int64_t first = (second ? index - in_first_run : index) * kKeyBlock;
  return {run.keys + first * tile.d, run.values + first * tile.dv,
          first + (second ? tile.runs[0].count : 0),
          static_cast<int>(smaller<int64_t>(kKeyBlock, run.count - first))};
}

// The block to prefetch.
ORTKV_INLINE KeyBlock upcoming(const AttentionTile& tile, int64_t index) {
  return key_block(tile, smaller(index + 1, tile.end_block - 1));
}

enum class BiasKind {
  kZero,      // Nothing to add.
  kInfinite,  // All -inf.
  kLowest,    // All -inf or the float minimum.
  kMixed,
  kNan,       // Some of it.
};

BiasKind classify_bias(const AttentionTile& tile, const KeyBlock& block, int first_row, int rows) {
  if (!tile.bias[0]) return BiasKind::kZero;
  const int count = tile.bias_stride ? block.count : 1;
  Floats lowest = splat(kInfinity), highest = splat(-kInfinity), nan = Floats{};
  const auto see = [&](Floats bias) ORTKV_LAMBDA {
    lowest = smaller(bias, lowest);
    highest = larger(bias, highest);
    nan = bias != bias ? bias : nan;
  };
  for (int r = first_row; r < first_row + (tile.bias_by_key ? 1 : rows); ++r) {
    if (r > first_row && tile.bias[r] == tile.bias[r - 1]) continue;
    const float* bias = tile.bias[r] + block.column * tile.bias_stride;
    int j = 0;
    for (; j + kLanes <= count; j += kLanes) see(load(bias + j));
    for (; j < count; ++j) see(splat(bias[j]));
  }
  if (sum_of_lanes(nan) != 0) return BiasKind::kNan;
  const float most = largest_lane(highest), least = -largest_lane(-lowest);
  if (most == -kInfinity) return BiasKind::kInfinite;
  if (most == -FLT_MAX) return BiasKind::kLowest;
  return most == 0 && least == 0 ? BiasKind::kZero : BiasKind::kMixed;
}

// The float minimum hides keys only from rows that have seen another. Otherwise they share weight.
ORTKV_INLINE bool can_skip(BiasKind kind, const float* peaks, int rows) {
  if (kind != BiasKind::kLowest) return kind == BiasKind::kInfinite;
  for (int r = 0; r < rows; ++r) {
    if (!(peaks[r] > kVisiblePeak)) return false;
  }
  return true;
}

// Calls hide(r, j) for each of the block's keys that is not shown to one of these rows.
template <class Hide>
ORTKV_INLINE void each_replaced(const AttentionTile& tile, const KeyBlock& block, int first_row,
                                int rows, Hide hide) {
  for (int r = 0; r < rows; ++r) {
    const bool* shown = tile.shown[first_row + r] + block.column * tile.shown_stride;
    for (int j = 0; j < block.count; ++j) {
      if (!shown[j * tile.shown_stride]) hide(r, j);
    }
  }
}

inline bool replaces_any(const AttentionTile& tile, const KeyBlock& block, int first_row,
                         int rows) {
  if (!tile.shown[0]) return false;
  for (int r = first_row; r < first_row + rows; ++r) {
    if (r > first_row && tile.shown[r] == tile.shown[r - 1]) continue;
    const bool* shown = tile.shown[r] + block.column * tile.shown_stride;
    if (__builtin_memchr(shown, 0, tile.shown_stride ? block.count : 1)) return true;
  }
  return false;
}

// Writes the features of row r from `first` on, given their weighted sums.
ORTKV_INLINE void finish(const AttentionTile& tile, int r, Softmax state, int64_t first,
                         Floats sums) {
  if (tile.partial) {
    tile.partial[r] = state;
  } else {
    sums = gives_zeros(tile.blind, state.total) ? Floats{} : sums * (1 / state.total);
  }
  store_first(tile.outputs[r] + first, sums, lanes_until(first, tile.dv));
}

}  // namespace
}  // namespace ortkv::cpu
