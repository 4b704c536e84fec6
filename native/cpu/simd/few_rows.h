// Flash attention for too few query rows to fill a vector, as in decoding. Here the keys, and then
// the features of the values, lie across the lanes.
#pragma once

#include "cpu/simd/key_blocks.h"
#include "cpu/simd/stored_rows.h"

namespace ortkv::cpu {
namespace {

class FewRows {
 public:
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
      BlockOfRun block = block_of_run(tile_, index);
      const BiasKind bias = fit_block(tile_, block, 0, tile_.rows, peaks_);
      if (can_skip(bias, peaks_, tile_.rows)) continue;
      const bool biased = bias != BiasKind::kZero;
      if (block.run.storage == Storage::kFloats) add_block<float>(block, biased);
      if (block.run.storage == Storage::kHalves) add_block<Half>(block, biased);
      if (block.run.storage == Storage::kBytes) add_block<Byte>(block, biased);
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

  // Wider rows stream faster into the second-level cache alone.
  template <class Stored>
  static ORTKV_INLINE void fetch(const Stored* at) {
    sizeof(Stored) == 1 ? prefetch(at) : prefetch_far(at);
  }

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

  // The values are fetched while the keys are read, and the next keys while the values are.
  template <class Stored>
  void add_block(const BlockOfRun& block, bool biased) {
    const KeyRun& run = block.run;
    const auto keys = StoredRows<Stored>{run.keys, tile_.d, run.count}.from(block.first);
    const auto values = StoredRows<Stored>{run.values, tile_.dv, run.count}.from(block.first);
    score(keys, block.count, values);
    for (int r = 0; tile_.cap != 0 && r < tile_.rows; ++r) {
      cap_scores(scores_ + r * kKeyBlock, block.count, tile_.cap);
    }
    if (replaces_any(tile_, block, 0, tile_.rows)) {
      each_replaced(tile_, block, 0, tile_.rows,
                    [&](int r, int j) { scores_[r * kKeyBlock + j] = 0; });
    }
    for (int r = 0; r < tile_.rows; ++r) weigh(block, r, biased);
    for (int j = 0; values.kScaled && j < block.count; j += kLanes) {
      const Floats scales = values.scales(j, lanes_until(j, block.count));
      for (int r = 0; r < tile_.rows; ++r) {
        store(scores_ + r * kKeyBlock + j, load(scores_ + r * kKeyBlock + j) * scales);
      }
    }
    add_values(values, block.count, keys.from(block.count));
  }

  // A vector of products for each key, then all their sums at once.
  template <class Stored>
  __attribute__((noinline)) void score(StoredRows<Stored> keys, int count,
                                       StoredRows<Stored> ahead) {
    for (int j = 0; j < count; j += kLanes) {
      const Floats scales = keys.scales(j, lanes_until(j, count));
      in_pieces<kRowsAtOnce>(0, tile_.rows, [&](auto size, int64_t first) ORTKV_LAMBDA {
        constexpr int kRows = decltype(size)::value;
        Floats fours[kRows][kLanes / 4];
        for (int four = 0; four < kLanes / 4; ++four) {
          Floats products[kRows][4] = {};
          const int key = j + 4 * four;
          if (key < count) multiply_four_keys(keys, key, count, ahead, first, products);
          ORTKV_UNROLL
          for (int r = 0; r < kRows; ++r) fours[r][four] = sum_each<4>(products[r]);
        }
        ORTKV_UNROLL
        for (int r = 0; r < kRows; ++r) {
          store(scores_ + (first + r) * kKeyBlock + j, sum_each<kLanes / 4>(fours[r]) * scales);
        }
      });
    }
  }

  template <class Stored, int Rows>
  ORTKV_INLINE void multiply_four_keys(StoredRows<Stored> keys, int first, int count,
                                       StoredRows<Stored> ahead, int64_t row,
                                       Floats (&products)[Rows][4]) const {
    const float* const queries = queries_ + row * d_;
    const Stored* four[4];
    ORTKV_UNROLL
    for (int i = 0; i < 4; ++i) four[i] = keys[smaller(first + i, count - 1)];
    const auto add = [&](int64_t f, auto read) ORTKV_LAMBDA {
      ORTKV_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Floats key = read(four[i] + f);
        if (i * kLanes * sizeof(Stored) % 64 == 0) fetch(ahead[first] + 4 * f + i * kLanes);
        ORTKV_UNROLL
        for (int r = 0; r < Rows; ++r) products[r][i] += load(queries + r * d_ + f) * key;
      }
    };
    const int rest = static_cast<int>(keys.width % kLanes);
    const int64_t whole = keys.width - rest;
    for (int64_t f = 0; f < whole; f += kLanes) add(f, [](const Stored* at) { return load(at); });
    if (rest) add(whole, [&](const Stored* at) { return keys.load_part(at, rest); });
  }

  // Turns row r's scores into weights against its new peak.
  void weigh(const Columns& block, int r, bool biased) {
    float* const scores = scores_ + r * kKeyBlock;
    Floats peaks = splat(peaks_[r]), total = Floats{};
    for (int j = 0; j < block.count; j += kLanes) {
      const int count = lanes_until(j, block.count);
      Floats score = load(scores + j);
      if (block.split) {
        const float* bias = tile_.bias[r] + block.column + j;
        const Ints sees = lane_numbers(kEachLane) < seen_of(tile_, block, r) - j;
        score += sees ? load_first(bias, count) : load_first(bias + tile_.later, count);
      } else if (biased) {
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

  template <class Stored>
  __attribute__((noinline)) void add_values(StoredRows<Stored> values, int count,
                                            StoredRows<Stored> ahead) {
    const int rest = static_cast<int>(values.width % kLanes);
    const int64_t whole = values.width / kLanes;
    in_pieces<kRowsAtOnce>(0, tile_.rows, [&](auto rows, int64_t row) ORTKV_LAMBDA {
      const auto add = [&](auto vectors, int64_t vector, auto read) ORTKV_LAMBDA {
        constexpr int kRows = decltype(rows)::value, kCount = decltype(vectors)::value;
        const float* const weights = scores_ + row * kKeyBlock;
        Tile<kRows, kCount> tile;
        for (int j = 0; j < count; ++j) {
          ORTKV_UNROLL
          for (int v = 0; v < kCount; ++v) {
            const int64_t f = (vector + v) * kLanes;
            if (v * kLanes * sizeof(Stored) % 64 == 0) fetch(ahead[j] + f);
            const Floats value = read(values[j] + f);
            ORTKV_UNROLL
            for (int r = 0; r < kRows; ++r) tile.sums[r][v] += weights[r * kKeyBlock + j] * value;
          }
        }
        tile.each([&](int r, int v) ORTKV_LAMBDA {
          float* const at = sums_ + (row + r) * dv_ + (vector + v) * kLanes;
          store(at, load(at) * decay_[row + r] + tile.sums[r][v]);
        });
      };
      in_pieces<kVectors>(0, whole, [&](auto vectors, int64_t vector) ORTKV_LAMBDA {
        add(vectors, vector, [](const Stored* at) { return load(at); });
      });
      if (rest == 0) return;
      add(Constant<1>(), whole, [&](const Stored* at) { return values.load_part(at, rest); });
    });
  }

  const AttentionTile& tile_;
  const int64_t d_, dv_;  // Rounded up to whole vectors.
  float* const queries_;  // [rows, d_], scaled
  float* const scores_;   // [rows, kKeyBlock]
  float* const sums_;     // [rows, dv_]
  Floats totals_[kMostNarrowRows], decay_[kMostNarrowRows];
  float peaks_[kMostNarrowRows];
};

}  // namespace
}  // namespace ortkv::cpu
