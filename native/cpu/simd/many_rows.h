// Flash attention in float32, with the query rows across the lanes.
#pragma once

#include "cpu/simd/panel.h"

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

template <int Vectors>
class Panel : public PanelRows<Vectors> {
 public:
  void start(const AttentionTile& tile, int first_row) {
    Rows::start(tile, first_row);
    has_peaks_ = false;
  }

  // Turns the block's scores into weights, unless its bias hides it from every row.
  void weigh_block(KeyBlock block) {
    const BiasKind bias = fit_block(*tile_, block, first_row_, rows_, peaks_);
    weighed_ = block.count;
    if ((skips_ = can_skip(bias, peaks_, rows_))) return;
    const bool replaces = replaces_any(*tile_, block, first_row_, rows_);
    const bool edits = replaces || tile_->cap != 0;  // The scores change before their bias.
    const bool by_key = bias != BiasKind::kZero && tile_->bias_by_key && !edits && !block.split;
    const bool by_row = bias != BiasKind::kZero && !by_key;
    key_bias_ = by_key ? tile_->bias[0] + block.column : nullptr;
    if (by_row || edits || !has_peaks_ || !weigh_against_old_peaks(block)) {
      score(block);
      if (tile_->cap != 0) cap_scores(scores_, block.count * kWidth, tile_->cap);
      if (replaces) {
        each_replaced(*tile_, block, first_row_, rows_,
                      [&](int r, int j) { scores_[j * kWidth + r] = 0; });
      }
      if (by_row) Rows::add_row_bias(block);
      weigh(block);
    }
  }

  __attribute__((noinline)) void add_values(const KeyBlock& block, Lookahead& ahead) {
    if (skips_) return;
    const Scalars features{block.values, 1, tile_->dv};
    in_pieces<kTileRows<Vectors>>(0, tile_->dv, [&](auto size, int64_t first) ORTKV_LAMBDA {
      Tile<decltype(size)::value, Vectors> tile(features, first, scores_, kWidth, weighed_,
                                                ahead.next_run());
      float* sums = sums_ + first * kWidth;
      tile.each([&](int f, int v) ORTKV_LAMBDA {
        float* at = sums + f * kWidth + v * kLanes;
        store(at, load(at) * decay_[v] + tile.sums[f][v]);
      });
    });
  }

 private:
  using Rows = PanelRows<Vectors>;
  using Rows::first_row_, Rows::peaks_, Rows::queries_, Rows::rows_, Rows::scores_, Rows::sums_;
  using Rows::kWidth, Rows::tile_, Rows::totals_;
  // How far a block's weights may outgrow the peaks before those are raised.
  static constexpr float kHeadroom = 1 << 20;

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

  // Raises the peaks, and turns the scores into weights against them.
  __attribute__((noinline)) void weigh(const KeyBlock& block) {
    float* const scores = scores_;
    Floats peaks[Vectors], totals[Vectors] = {};
    Rows::find_peaks(block, peaks);
    for (int v = 0; v < Vectors; ++v) peaks[v] = larger(peaks[v], load(peaks_ + v * kLanes));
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
  const float* key_bias_;  // Of the current block, if all the rows share it.
  int weighed_;            // Of its keys.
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
