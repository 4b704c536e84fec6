// What both attention kernels share: the walk over blocks of keys, and what a bias hides.
#pragma once

#include "cpu/attention.h"
#include "cpu/simd/tile.h"

namespace ortkv::cpu {
namespace {

// A softmax starts from the lowest finite peak, so that a score of -inf never meets inf - inf.
constexpr float kNoPeak = -FLT_MAX;
// Beside a score above this, one that is masked with the float minimum has a weight of exactly 0.
constexpr float kVisiblePeak = -1e30f;

// A block's place in the rows of AttentionTile::bias.
struct Columns {
  int64_t column;
  int count;
  bool split = false;  // Some rows see only a part of it: see AttentionTile::later.
};

struct BlockOfRun : Columns {
  const KeyRun& run;
  int64_t first;
};

ORTKV_INLINE BlockOfRun block_of_run(const AttentionTile& tile, int64_t index) {
  const int64_t in_first_run = (tile.runs[0].count + kKeyBlock - 1) / kKeyBlock;
  const bool second = index >= in_first_run;
  const KeyRun& run = tile.runs[second];
  const int64_t first = (second ? index - in_first_run : index) * kKeyBlock;
  const int count = static_cast<int>(smaller<int64_t>(kKeyBlock, run.count - first));
  return {{first + (second ? tile.runs[0].count : 0), count}, run, first};
}

struct KeyBlock : Columns {
  const float* keys;
  const float* values;
};

// For runs that are stored as floats.
ORTKV_INLINE KeyBlock key_block(const AttentionTile& tile, int64_t index) {
  const BlockOfRun block = block_of_run(tile, index);
  return {block, reinterpret_cast<const float*>(block.run.keys) + block.first * tile.d,
          reinterpret_cast<const float*>(block.run.values) + block.first * tile.dv};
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

BiasKind classify_bias(const AttentionTile& tile, const Columns& block, int first_row, int rows) {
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

// How many of a block's keys row r sees. For a tile that has `later`.
ORTKV_INLINE int seen_of(const AttentionTile& tile, const Columns& block, int r) {
  const int64_t seen = tile.seen[r] - block.column;
  return static_cast<int>(smaller<int64_t>(block.count, larger<int64_t>(seen, 0)));
}

// Fits a block to some rows, and says what its bias holds for them. Keys that none of the rows
// sees are dropped where they can be skipped, and otherwise take their later bias.
BiasKind fit_block(const AttentionTile& tile, Columns& block, int first_row, int rows,
                   const float* peaks) {
  const auto classify = [&](int64_t column, int count) {
    return classify_bias(tile, {column, count}, first_row, rows);
  };
  int fewest = block.count, most = 0;
  for (int r = first_row; tile.later && r < first_row + rows; ++r) {
    const int seen = seen_of(tile, block, r);
    fewest = smaller(seen, fewest), most = larger(seen, most);
  }
  if (fewest == block.count) return classify(block.column, block.count);
  if (most == 0) return classify(block.column += tile.later, block.count);
  const BiasKind before = classify(block.column, most);
  const BiasKind after = classify(block.column + tile.later + fewest, block.count - fewest);
  if (can_skip(after, peaks, rows)) block.count = most;
  if (fewest == block.count) return before;
  block.split = true;
  return before == BiasKind::kNan || after == BiasKind::kNan ? BiasKind::kNan : BiasKind::kMixed;
}

// Calls hide(r, j) for each of the block's keys that is not shown to one of these rows.
template <class Hide>
ORTKV_INLINE void each_replaced(const AttentionTile& tile, const Columns& block, int first_row,
                                int rows, Hide hide) {
  for (int r = 0; r < rows; ++r) {
    const bool* shown = tile.shown[first_row + r] + block.column * tile.shown_stride;
    const int seen = block.split ? seen_of(tile, block, first_row + r) : block.count;
    for (int j = 0; j < block.count; ++j) {
      if (!shown[j * tile.shown_stride + (j < seen ? 0 : tile.later)]) hide(r, j);
    }
  }
}

inline bool replaces_any(const AttentionTile& tile, const Columns& block, int first_row, int rows) {
  if (!tile.shown[0]) return false;
  if (block.split) return true;
  for (int r = first_row; r < first_row + rows; ++r) {
    if (r > first_row && tile.shown[r] == tile.shown[r - 1]) continue;
    const bool* shown = tile.shown[r] + block.column * tile.shown_stride;
    if (__builtin_memchr(shown, 0, tile.shown_stride ? block.count : 1)) return true;
  }
  return false;
}

// Turns each of `count` scores, in whole vectors, into cap * tanh(score / cap). Near zero the
// exponential's form would lose the digits that a large cap needs, so there it is the series.
inline void cap_scores(float* scores, int count, float cap) {
  const float inverse = 1 / cap;
  for (int j = 0; j < count; j += kLanes) {
    const Floats score = load(scores + j), x = score * inverse, square = x * x;
    const Floats series =
        ((square * (62.0f / 2835) - 17.0f / 315) * square + 2.0f / 15) * square - 1.0f / 3;
    const Floats small = exponential(smaller(x, -x) * 2.0f);
    const Floats far = (1.0f - small) / (1.0f + small) * (x < 0 ? splat(-cap) : splat(cap));
    store(scores + j, square < 0.0625f ? score + score * square * series : far);
  }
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
