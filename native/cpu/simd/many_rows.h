// Flash attention with the query rows across the lanes. Keys and values are broadcast, so their
// widths waste no lanes, and the softmax needs no reduction across lanes.
#pragma once

#include "cpu/simd/key_blocks.h"

namespace ortkv::cpu {
namespace {

// Fetches a block's keys and then its values, a little with each step of a register tile.
class Lookahead {
 public:
  Lookahead(const AttentionTile& tile, const KeyBlock& block)
      : at_(block.keys),
        end_(block.keys + block.count * tile.d),
        values_(block.values),
        values_end_(block.values + block.count * tile.dv) {}

  ORTKV_INLINE auto next_run() {
    if (at_ >= end_ && end_ != values_end_) at_ = values_, end_ = values_end_;
    const float* const run = at_ < end_ ? at_ : values_;
    at_ += kKeyBlock * kStep;
    return [run](int64_t j) ORTKV_LAMBDA { prefetch_far(run + j * kStep); };
  }

 private:
  static constexpr int kStep = kLineFloats * kPanel / kMaxPanel;
  const float *at_, *end_, *const values_, *const values_end_;
};

// One panel of a tile's rows.
template <int Vectors>
class Panel {
 public:
  void start(const AttentionTile& tile, int first_row) {
    tile_ = &tile;
    first_row_ = first_row;
    rows_ = smaller(kWidth, tile.rows - first_row);
    queries_ = tile.scratch + (tile.d + tile.dv + kKeyBlock) * first_row;
    scores_ = queries_ + tile.d * kWidth;
    sums_ = scores_ + kKeyBlock * kWidth;
    read_columns(tile.queries, 0, tile.d, [&](int64_t f, int r, Floats feature) {
      store(queries_ + f * kWidth + r, feature * tile.scale);
    });
    for (int r = 0; r < kWidth; ++r) peaks_[r] = kNoPeak, totals_[r] = 0;
    __builtin_memset(sums_, 0, sizeof(float) * tile.dv * kWidth);
    has_peaks_ = false;
  }

  // Turns the block's scores into weights, unless its bias hides it from every row.
  void weigh_block(const KeyBlock& block) {
    const BiasKind bias = classify_bias(*tile_, block, first_row_, rows_);
    if ((skips_ = can_skip(bias, peaks_, rows_))) return;
    const bool replaces = replaces_any(*tile_, block, first_row_, rows_);
    const bool by_key = bias != BiasKind::kZero && tile_->bias_by_key && !replaces;
    const bool by_row = bias != BiasKind::kZero && !by_key;
    key_bias_ = by_key ? tile_->bias[0] + block.column : nullptr;
    if (by_row || replaces || !has_peaks_ || !weigh_against_old_peaks(block)) {
      score(block);
      if (replaces) {
        each_replaced(*tile_, block, first_row_, rows_,
                      [&](int r, int j) { scores_[j * kWidth + r] = 0; });
      }
      if (by_row) add_row_bias(block);
      weigh(block);
    }
  }

  __attribute__((noinline)) void add_values(const KeyBlock& block, Lookahead& ahead) {
    if (skips_) return;
    const Scalars features{block.values, 1, tile_->dv};
    in_pieces<kTileRows<Vectors>>(0, tile_->dv, [&](auto size, int64_t first) ORTKV_LAMBDA {
      Tile<decltype(size)::value, Vectors> tile(features, first, scores_, kWidth, block.count,
                                                ahead.next_run());
      float* sums = sums_ + first * kWidth;
      tile.each([&](int f, int v) ORTKV_LAMBDA {
        float* at = sums + f * kWidth + v * kLanes;
        store(at, load(at) * decay_[v] + tile.sums[f][v]);
      });
    });
  }

  void write_outputs() const {
    for (int row = 0; row < rows_; row += kLanes) {
      for (int64_t f = 0; f < tile_->dv; f += kLanes) {
        Floats square[kLanes];
        ORTKV_UNROLL
        for (int i = 0; i < kLanes; ++i)
          square[i] = load(sums_ + smaller(f + i, tile_->dv - 1) * kWidth + row);
        transpose(square);
        for (int r = row; r < smaller(row + kLanes, rows_); ++r) {
          finish(*tile_, first_row_ + r, {peaks_[r], totals_[r]}, f, square[r - row]);
        }
      }
    }
  }

 private:
  static constexpr int kWidth = Vectors * kLanes;
  // How far a block's weights may outgrow the peaks before those are raised.
  static constexpr float kHeadroom = 1 << 20;

  // Calls visit(i, r, vector) with element i of the rows from r on, for every i below `count`.
  // Lanes past the last row repeat it.
  template <class Visit>
  ORTKV_INLINE void read_columns(const float* const* rows, int64_t offset, int64_t count,
                                 Visit visit) const {
    const auto row = [&](int r) ORTKV_LAMBDA { return rows[first_row_ + smaller(r, rows_ - 1)]; };
    for (int r = 0; r < kWidth; r += kLanes) {
      for (int64_t first = 0; first < count; first += kLanes) {
        const int lanes = lanes_until(first, count);
        Floats square[kLanes];
        ORTKV_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          square[i] = load_first(row(r + i) + offset + first, lanes);
        }
        transpose(square);
        for (int i = 0; i < lanes; ++i) visit(first + i, r, square[i]);
      }
    }
  }

  // Stores transform(v, vector of scores) for the block, with the keys' own bias added.
  template <class Transform>
  ORTKV_INLINE void store_scores(const KeyBlock& block, Transform transform) {
    const Scalars keys{block.keys, tile_->d, 1};
    const float* const key_bias = key_bias_;
    in_pieces<kTileRows<Vectors>>(0, block.count, [&](auto size, int64_t first) ORTKV_LAMBDA {
      Tile<decltype(size)::value, Vectors> tile(keys, first, queries_, kWidth, tile_->d);
      if (key_bias) {
        tile.each([&](int j, int v) ORTKV_LAMBDA { tile.sums[j][v] += key_bias[first + j]; });
      }
      float* scores = scores_ + first * kWidth;
      tile.each([&](int j, int v) ORTKV_LAMBDA {
        store(scores + j * kWidth + v * kLanes, transform(v, tile.sums[j][v]));
      });
    });
  }

  // Any peak will do that keeps the weights in range, and after the first block the old ones
  // nearly always do. Then scores become weights while still in registers.
  __attribute__((noinline)) bool weigh_against_old_peaks(const KeyBlock& block) {
    Floats totals[Vectors] = {}, highest = {};
    store_scores(block, [&](int v, Floats scores) ORTKV_LAMBDA {
      const Floats weights = exponential(scores - load(peaks_ + v * kLanes));
      totals[v] += weights;
      return weights;
    });
    for (int v = 0; v < Vectors; ++v) highest = larger(totals[v], highest);
    if (largest_lane(highest) > kHeadroom) return false;
    for (int v = 0; v < Vectors; ++v) {
      decay_[v] = splat(1.0f);
      store(totals_ + v * kLanes, load(totals_ + v * kLanes) + totals[v]);
    }
    return true;
  }

  __attribute__((noinline)) void score(const KeyBlock& block) {
    store_scores(block, [](int, Floats scores) { return scores; });
  }

  void add_row_bias(const KeyBlock& block) {
    const auto add = [&](int64_t j, int r, Floats bias) {
      store(scores_ + j * kWidth + r, load(scores_ + j * kWidth + r) + bias);
    };
    if (tile_->bias_stride) return read_columns(tile_->bias, block.column, block.count, add);
    read_columns(tile_->bias, 0, 1, [&](int64_t, int r, Floats bias) {
      for (int j = 0; j < block.count; ++j) add(j, r, bias);
    });
  }

  // Raises the peaks, and turns the scores into weights against them.
  __attribute__((noinline)) void weigh(const KeyBlock& block) {
    float* const scores = scores_;
    Floats peaks[Vectors], totals[Vectors] = {};
    for (int v = 0; v < Vectors; ++v) peaks[v] = load(peaks_ + v * kLanes);
    for (int j = 0; j < block.count; ++j) {
      ORTKV_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        peaks[v] = larger(load(scores + j * kWidth + v * kLanes), peaks[v]);
      }
    }
    for (int j = 0; j < block.count; ++j) {
      ORTKV_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* at = scores + j * kWidth + v * kLanes;
        const Floats weights = exponential(load(at) - peaks[v]);
        store(at, weights);
        totals[v] += weights;
      }
    }
    for (int v = 0; v < Vectors; ++v) {
      decay_[v] = exponential(load(peaks_ + v * kLanes) - peaks[v]);
      store(peaks_ + v * kLanes, peaks[v]);
      store(totals_ + v * kLanes, load(totals_ + v * kLanes) * decay_[v] + totals[v]);
    }
    has_peaks_ = true;
  }

  Floats decay_[Vectors];  // What the last block's higher peaks leave of the earlier weights.
  float peaks_[kWidth], totals_[kWidth];
  const AttentionTile* tile_;
  float* queries_;         // [d, kWidth], scaled
  float* scores_;          // [kKeyBlock, kWidth]
  float* sums_;            // [dv, kWidth]
  const float* key_bias_;  // Of the current block, if all the rows share it.
  int first_row_, rows_;
  bool has_peaks_, skips_;
};

// The panels take each block in turn, so only the first of them waits for it to arrive.
template <int Vectors = kVectors>
void attend_many_rows(const AttentionTile& tile) {
  if constexpr (Vectors > 1) {
    if (tile.rows <= (Vectors - 1) * kLanes) return attend_many_rows<Vectors - 1>(tile);
  }
  Panel<Vectors> panels[kMaxPanel / kPanel];
  const int count = (tile.rows + kPanel - 1) / kPanel;
  for (int p = 0; p < count; ++p) panels[p].start(tile, p * kPanel);
  for (int64_t index = tile.first_block; index < tile.end_block; ++index) {
    const KeyBlock block = key_block(tile, index);
    for (int p = 0; p < count; ++p) panels[p].weigh_block(block);
    for (int r = 0; index + 1 == tile.end_block && r < tile.rows; ++r) {
      for (int64_t f = 0; f < tile.dv; f += kLineFloats) prefetch(tile.outputs[r] + f);
    }
    Lookahead ahead(tile, upcoming(tile, index));
    for (int p = 0; p < count; ++p) panels[p].add_values(block, ahead);
  }
  for (int p = 0; p < count; ++p) panels[p].write_outputs();
}

}  // namespace
}  // namespace ortkv::cpu
