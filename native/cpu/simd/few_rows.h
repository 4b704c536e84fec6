// Flash attention for too few query rows to fill a vector, as in decoding. Here the keys, and then
// the features of the values, lie across the lanes.
#pragma once

#include "cpu/simd/key_blocks.h"

namespace ortkv::cpu {
namespace {

class FewRows {
 public:
  static constexpr int kMostRows = kLanes * 3 / 4;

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
      const BiasKind bias = classify_bias(tile_, block, 0, tile_.rows);
      if (can_skip(bias, peaks_, tile_.rows)) continue;
      score(block);
      if (replaces_any(tile_, block, 0, tile_.rows)) {
        each_replaced(tile_, block, 0, tile_.rows,
                      [&](int r, int j) { scores_[r * kKeyBlock + j] = 0; });
      }
      for (int r = 0; r < tile_.rows; ++r) weigh(block, r, bias != BiasKind::kZero);
      add_values(block, upcoming(tile_, index));
    }
    for (int r = 0; r < tile_.rows; ++r) {
      const Softmax state{peaks_[r], sum_of_lanes(totals_[r])};
      for (int64_t f = 0; f < dv_; f += kLanes)
        finish(tile_, r, state, f, load(sums_ + r * dv_ + f));
    }
  }

 private:
  static constexpr int kRowsAtOnce = kLanes == 16 ? 4 : 3;

  static int64_t round_up(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

  void start() {
    for (int r = 0; r < tile_.rows; ++r) {
      for (int64_t f = 0; f < d_; f += kLanes) {
        const int count = lanes_until(f, tile_.d);
        store(queries_ + r * d_ + f, load_first(tile_.queries[r] + f, count) * tile_.scale);
      }
      peaks_[r] = kNoPeak;
      totals_[r] = Floats{};
    }
    __builtin_memset(sums_, 0, sizeof(float) * tile_.rows * dv_);
  }

  // A vector of products for each key, then all their sums at once.
  __attribute__((noinline)) void score(const KeyBlock& block) {
    in_pieces<kRowsAtOnce>(0, tile_.rows, [&](auto size, int64_t first) ORTKV_LAMBDA {
      constexpr int kRows = decltype(size)::value;
      for (int j = 0; j < block.count; j += kLanes) {
        Floats fours[kRows][kLanes / 4];
        for (int four = 0; four < kLanes / 4; ++four) {
          Floats products[kRows][4] = {};
          multiply_four_keys(block, j + 4 * four, queries_ + first * d_, products);
          ORTKV_UNROLL
          for (int r = 0; r < kRows; ++r) fours[r][four] = sum_each<4>(products[r]);
        }
        ORTKV_UNROLL
        for (int r = 0; r < kRows; ++r) {
          store(scores_ + (first + r) * kKeyBlock + j, sum_each<kLanes / 4>(fours[r]));
        }
      }
    });
  }

  // Also fetches those keys' values.
  template <int Rows>
  ORTKV_INLINE void multiply_four_keys(const KeyBlock& block, int first, const float* queries,
                                       Floats (&products)[Rows][4]) const {
    const auto add = [&](int64_t f, auto read) ORTKV_LAMBDA {
      ORTKV_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int j = smaller(first + i, block.count - 1);
        const Floats key = read(block.keys + j * tile_.d + f);
        prefetch(block.values + j * tile_.dv + f);
        ORTKV_UNROLL
        for (int r = 0; r < Rows; ++r) products[r][i] += load(queries + r * d_ + f) * key;
      }
    };
    const int rest = static_cast<int>(tile_.d % kLanes);
    const int64_t whole = tile_.d - rest;
    for (int64_t f = 0; f < whole; f += kLanes) add(f, [](const float* at) { return load(at); });
    if (rest) add(whole, [&](const float* at) { return load_first(at, rest); });
  }

  // Turns row r's scores into weights against its new peak.
  void weigh(const KeyBlock& block, int r, bool biased) {
    float* const scores = scores_ + r * kKeyBlock;
    Floats peaks = splat(peaks_[r]), total = Floats{};
    for (int j = 0; j < block.count; j += kLanes) {
      const int count = lanes_until(j, block.count);
      Floats score = load(scores + j);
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
      const Floats weights = exponential(load(scores + j) - peak);
      store(scores + j, weights);
      total += weights;
    }
    decay_[r] = exponential(splat(peaks_[r] - peak));
    totals_[r] = totals_[r] * decay_[r] + total;
    peaks_[r] = peak;
  }

  __attribute__((noinline)) void add_values(const KeyBlock& block, const KeyBlock& next) {
    const Scalars weights{scores_, kKeyBlock, 1};
    const int64_t whole = tile_.dv / kLanes;
    const auto add = [&](int64_t r, int64_t vector, Floats sum) ORTKV_LAMBDA {
      float* at = sums_ + r * dv_ + vector * kLanes;
      store(at, load(at) * decay_[r] + sum);
    };
    in_pieces<kRowsAtOnce>(0, tile_.rows, [&](auto rows, int64_t row) ORTKV_LAMBDA {
      in_pieces<kVectors>(0, whole, [&](auto vectors, int64_t vector) ORTKV_LAMBDA {
        constexpr int kCount = decltype(vectors)::value;
        const float* ahead = next.keys + vector * kLanes;
        Tile<decltype(rows)::value, kCount> tile(
            weights, row, block.values + vector * kLanes, tile_.dv, block.count,
            [&](int64_t j) ORTKV_LAMBDA {
              ORTKV_UNROLL
              for (int f = 0; f < kCount * kLanes; f += kLineFloats)
                prefetch(ahead + j * tile_.d + f);
            });
        tile.each([&](int r, int v) ORTKV_LAMBDA { add(row + r, vector + v, tile.sums[r][v]); });
      });
      const int rest = static_cast<int>(tile_.dv % kLanes);
      if (rest == 0) return;
      Floats sums[decltype(rows)::value] = {};
      for (int j = 0; j < block.count; ++j) {
        const Floats value = load_first(block.values + j * tile_.dv + whole * kLanes, rest);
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
