// Flash attention for too few query rows to fill a vector, as in decoding. Here the keys, and then
// the features of the values, lie across the lanes.
#pragma once

#include "cpu/simd/key_blocks.h"

namespace ortkv::cpu {
namespace {

class FewRows {
 public:
  static constexpr int kMostRows = kLanes / 2;

  explicit FewRows(const AttentionTile& tile)
      : tile_(tile),
        d_(round_up(tile.d)),
        dv_(round_up(tile.dv)),
        queries_(tile.scratch),
        scores_(queries_ + tile.rows * d_),
        sums_(scores_ + tile.rows * kKeyBlock) {}

  void run() {
    start();
    for (int64_t index = tile_.first_block; index < tile_.end_block; ++index) {
      const KeyBlock block = key_block(tile_, index);
      const BiasKind bias = classify_bias(tile_, block);
      if (can_skip(bias, peaks_, tile_.rows)) continue;
      if (block.keys.depth_stride == 1) {
        score_rows(block);
      } else {
        score_panel(block);
      }
      for (int r = 0; r < tile_.rows; ++r) weigh(block, r, bias != BiasKind::kZero);
      add_values(block);
    }
    for (int r = 0; r < tile_.rows; ++r) {
      finish_row(tile_, r, {peaks_[r], sum_of_lanes(totals_[r])}, sums_ + r * dv_, 1);
    }
  }

 private:
  static constexpr int kRowsAtOnce = kMostRows < 4 ? kMostRows : 4;

  static int64_t round_up(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

  void start() {
    for (int r = 0; r < tile_.rows; ++r) {
      for (int64_t f = 0; f < d_; f += kLanes) {
        const int count = static_cast<int>(smaller<int64_t>(kLanes, tile_.d - f));
        store(queries_ + r * d_ + f, load_first(tile_.queries[r] + f, count) * tile_.scale);
      }
      peaks_[r] = kNoPeak;
      totals_[r] = Floats{};
    }
    __builtin_memset(sums_, 0, sizeof(float) * tile_.rows * dv_);
  }

  // Keys that are transposed, and padded to a whole block.
  __attribute__((noinline)) void score_panel(const KeyBlock& block) {
    const Scalars queries{queries_, d_, 1};
    in_pieces<kRowsAtOnce>(0, tile_.rows, [&](auto size, int64_t first) ORTKV_LAMBDA {
      for (int j = 0; j < block.count; j += kPanel) {
        Tile<decltype(size)::value, kVectors> tile(queries, first, block.keys.data + j,
                                                   block.keys.depth_stride, tile_.d);
        float* scores = scores_ + first * kKeyBlock + j;
        tile.each([&](int r, int v) ORTKV_LAMBDA {
          store(scores + r * kKeyBlock + v * kLanes, tile.sums[r][v]);
        });
      }
    });
  }

  // Keys that are rows: a vector of products for each, then all their sums at once.
  __attribute__((noinline)) void score_rows(const KeyBlock& block) {
    const int64_t whole = tile_.d / kLanes * kLanes;
    const int rest = static_cast<int>(tile_.d - whole);
    for (int j = 0; j < block.count; j += kLanes) {
      for (int r = 0; r < tile_.rows; ++r) {
        const float* query = queries_ + r * d_;
        Floats products[kLanes];
        ORTKV_UNROLL
        for (int group = 0; group < kLanes; group += 4) {
          const float* keys[4];
          Floats sums[4] = {};
          ORTKV_UNROLL
          for (int i = 0; i < 4; ++i) {
            keys[i] =
                block.keys.data + smaller(j + group + i, block.count - 1) * block.keys.row_stride;
          }
          for (int64_t f = 0; f < whole; f += kLanes) {
            ORTKV_UNROLL
            for (int i = 0; i < 4; ++i) sums[i] += load(query + f) * load(keys[i] + f);
          }
          ORTKV_UNROLL
          for (int i = 0; i < 4; ++i) {
            if (rest) sums[i] += load(query + whole) * load_first(keys[i] + whole, rest);
            products[group + i] = sums[i];
          }
        }
        store(scores_ + r * kKeyBlock + j, sum_each(products));
      }
    }
  }

  // Turns row r's scores into weights against its new peak.
  void weigh(const KeyBlock& block, int r, bool biased) {
    float* const scores = scores_ + r * kKeyBlock;
    Floats peaks = splat(peaks_[r]), total = Floats{};
    for (int j = 0; j < block.count; j += kLanes) {
      const int count = smaller(kLanes, block.count - j);
      Floats score = load(scores + j);
      if (block.key_bias) score += load(block.key_bias + j);
      if (biased) {
        const float* bias = tile_.bias[r];
        score += tile_.bias_stride ? load_first(bias + block.column + j, count) : splat(*bias);
      }
      score = lane_numbers(kEachLane) < count ? score : splat(-kInfinity);
      store(scores + j, score);
      peaks = larger(score, peaks);
    }
    const float peak = largest_lane(peaks);
    for (int j = 0; j < block.count; j += kLanes) {
      const Floats weights = exp_nonpositive(load(scores + j) - peak);
      store(scores + j, weights);
      total += weights;
    }
    decay_[r] = exp_nonpositive(splat(peaks_[r] - peak));
    totals_[r] = totals_[r] * decay_[r] + total;
    peaks_[r] = peak;
  }

  __attribute__((noinline)) void add_values(const KeyBlock& block) {
    const Scalars weights{scores_, kKeyBlock, 1};
    const int64_t whole = tile_.dv / kLanes;
    const auto add = [&](int64_t r, int64_t vector, Floats sum) ORTKV_LAMBDA {
      float* at = sums_ + r * dv_ + vector * kLanes;
      store(at, load(at) * decay_[r] + sum);
    };
    in_pieces<kRowsAtOnce>(0, tile_.rows, [&](auto rows, int64_t row) ORTKV_LAMBDA {
      in_pieces<kVectors>(0, whole, [&](auto vectors, int64_t vector) ORTKV_LAMBDA {
        Tile<decltype(rows)::value, decltype(vectors)::value> tile(
            weights, row, block.values + vector * kLanes, block.value_stride, block.count);
        tile.each([&](int r, int v) ORTKV_LAMBDA { add(row + r, vector + v, tile.sums[r][v]); });
      });
      const int rest = static_cast<int>(tile_.dv % kLanes);
      if (rest == 0) return;
      Floats sums[decltype(rows)::value] = {};
      for (int j = 0; j < block.count; ++j) {
        const Floats value =
            load_first(block.values + j * block.value_stride + whole * kLanes, rest);
        ORTKV_UNROLL
        for (int r = 0; r < rows.value; ++r) sums[r] += scores_[(row + r) * kKeyBlock + j] * value;
      }
      for (int r = 0; r < rows.value; ++r) add(row + r, whole, sums[r]);
    });
  }

  const AttentionTile& tile_;
  const int64_t d_, dv_;  // Rounded up to whole vectors.
  float* const queries_;  // [rows, d_], scaled
  float* const scores_;   // [rows, kKeyBlock]
  float* const sums_;     // [rows, dv_]
  Floats totals_[kMostRows], decay_[kMostRows];
  float peaks_[kMostRows];
};

}  // namespace
}  // namespace ortkv::cpu
