// Flash attention with the query rows across the lanes. Keys and values are broadcast, so their
// widths waste no lanes, and the softmax needs no reduction across lanes.
#pragma once

#include "cpu/simd/key_blocks.h"

namespace ortkv::cpu {
namespace {

template <int Vectors>
class ManyRows {
 public:
  explicit ManyRows(const AttentionTile& tile)
      : tile_(tile),
        queries_(tile.scratch),
        scores_(queries_ + tile.d * kWidth),
        sums_(scores_ + kKeyBlock * kWidth) {}

  void run() {
    start();
    for (int64_t index = tile_.first_block; index < tile_.end_block; ++index) {
      const KeyBlock block = key_block(tile_, index);
      const BiasKind bias = classify_bias(tile_, block);
      if (can_skip(bias, peaks_, tile_.rows)) continue;
      if (index + 1 == tile_.end_block) fetch_outputs();
      const bool by_key = bias != BiasKind::kZero && tile_.bias_by_key;
      const bool by_row = bias != BiasKind::kZero && !by_key;
      key_bias_ = by_key ? tile_.bias[0] + block.column : nullptr;
      if (by_row || !has_peaks_ || !weigh_against_old_peaks(block)) {
        score(block);
        if (by_row) add_row_bias(block);
        weigh(block);
      }
      add_values(block, upcoming(tile_, index));
    }
    write_outputs();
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
    for (int r = 0; r < kWidth; r += kLanes) {
      for (int64_t first = 0; first < count; first += kLanes) {
        const int lanes = lanes_until(first, count);
        Floats square[kLanes];
        ORTKV_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          square[i] = load_first(rows[smaller(r + i, tile_.rows - 1)] + offset + first, lanes);
        }
        transpose(square);
        for (int i = 0; i < lanes; ++i) visit(first + i, r, square[i]);
      }
    }
  }

  void start() {
    read_columns(tile_.queries, 0, tile_.d, [&](int64_t f, int r, Floats feature) {
      store(queries_ + f * kWidth + r, feature * tile_.scale);
    });
    for (int r = 0; r < kWidth; ++r) peaks_[r] = kNoPeak, totals_[r] = 0;
    __builtin_memset(sums_, 0, sizeof(float) * tile_.dv * kWidth);
  }

  void fetch_outputs() const {
    for (int r = 0; r < tile_.rows; ++r) {
      for (int64_t f = 0; f < tile_.dv; f += kLineFloats) prefetch(tile_.outputs[r] + f);
    }
  }

  void write_outputs() const {
    for (int row = 0; row < tile_.rows; row += kLanes) {
      for (int64_t f = 0; f < tile_.dv; f += kLanes) {
        Floats square[kLanes];
        ORTKV_UNROLL
        for (int i = 0; i < kLanes; ++i)
          square[i] = load(sums_ + smaller(f + i, tile_.dv - 1) * kWidth + row);
        transpose(square);
        for (int r = row; r < smaller(row + kLanes, tile_.rows); ++r) {
          finish(tile_, r, {peaks_[r], totals_[r]}, f, square[r - row]);
        }
      }
    }
  }

  // Stores transform(v, vector of scores) for the block, with the keys' own bias added.
  template <class Transform>
  ORTKV_INLINE void store_scores(const KeyBlock& block, Transform transform) {
    const Scalars keys{block.keys, tile_.d, 1};
    const float* const key_bias = key_bias_;
    in_pieces<kTileRows<Vectors>>(0, block.count, [&](auto size, int64_t first) ORTKV_LAMBDA {
      Tile<decltype(size)::value, Vectors> tile(keys, first, queries_, kWidth, tile_.d);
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
    if (tile_.bias_stride) return read_columns(tile_.bias, block.column, block.count, add);
    read_columns(tile_.bias, 0, 1, [&](int64_t, int r, Floats bias) {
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

  // Each tile also fetches one line of every row of the next keys, or else of the next values.
  __attribute__((noinline)) void add_values(const KeyBlock& block, const KeyBlock& next) {
    const Scalars features{block.values, 1, tile_.dv};
    int64_t key_floats = 0, value_floats = 0;
    in_pieces<kTileRows<Vectors>>(0, tile_.dv, [&](auto size, int64_t first) ORTKV_LAMBDA {
      const bool keys = key_floats < tile_.d;
      const float* ahead =
          keys ? next.keys + key_floats : next.values + smaller(value_floats, tile_.dv - 1);
      const int64_t stride = keys ? tile_.d : value_floats < tile_.dv ? tile_.dv : 0;
      (keys ? key_floats : value_floats) += kLineFloats;
      Tile<decltype(size)::value, Vectors> tile(features, first, scores_, kWidth, block.count,
                                                [&](int64_t j)
                                                    ORTKV_LAMBDA { prefetch(ahead + j * stride); });
      float* sums = sums_ + first * kWidth;
      tile.each([&](int f, int v) ORTKV_LAMBDA {
        float* at = sums + f * kWidth + v * kLanes;
        store(at, load(at) * decay_[v] + tile.sums[f][v]);
      });
    });
  }

  const AttentionTile& tile_;
  float* const queries_;   // [d, kWidth], scaled
  float* const scores_;    // [kKeyBlock, kWidth]
  float* const sums_;      // [dv, kWidth]
  Floats decay_[Vectors];  // What the last block's higher peaks leave of the earlier weights.
  float peaks_[kWidth], totals_[kWidth];
  const float* key_bias_ = nullptr;  // Of the current block, if all the rows share it.
  bool has_peaks_ = false;
};

template <int Vectors = kVectors>
void attend_many_rows(const AttentionTile& tile) {
  if constexpr (Vectors > 1) {
    if (tile.rows <= (Vectors - 1) * kLanes) return attend_many_rows<Vectors - 1>(tile);
  }
  ManyRows<Vectors>(tile).run();
}

}  // namespace
}  // namespace ortkv::cpu
