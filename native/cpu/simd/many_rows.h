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
      score(block);
      if (block.key_bias) add_key_bias(block);
      if (bias != BiasKind::kZero) add_row_bias(block);
      weigh(block);
      add_values(block);
    }
    for (int r = 0; r < tile_.rows; ++r) {
      finish_row(tile_, r, {peaks_[r], totals_[r]}, sums_ + r, kWidth);
    }
  }

 private:
  static constexpr int kWidth = Vectors * kLanes;

  void start() {
    const int64_t d = tile_.d;
    const float scale = tile_.scale;
    for (int r = 0; r < kWidth; ++r) {
      const float* query = tile_.queries[smaller(r, tile_.rows - 1)];
      for (int64_t f = 0; f < d; ++f) queries_[f * kWidth + r] = query[f] * scale;
      peaks_[r] = kNoPeak;
      totals_[r] = 0;
    }
    __builtin_memset(sums_, 0, sizeof(float) * tile_.dv * kWidth);
  }

  __attribute__((noinline)) void score(const KeyBlock& block) {
    in_pieces<kTileRows<Vectors>>(0, block.count, [&](auto size, int64_t first) ORTKV_LAMBDA {
      Tile<decltype(size)::value, Vectors> tile(block.keys, first, queries_, kWidth, tile_.d);
      float* scores = scores_ + first * kWidth;
      tile.each([&](int j, int v)
                    ORTKV_LAMBDA { store(scores + j * kWidth + v * kLanes, tile.sums[j][v]); });
    });
  }

  void add_key_bias(const KeyBlock& block) {
    for (int j = 0; j < block.count; ++j) {
      const float bias = block.key_bias[j];
      for (int v = 0; v < Vectors; ++v) {
        float* scores = scores_ + j * kWidth + v * kLanes;
        store(scores, load(scores) + bias);
      }
    }
  }

  void add_row_bias(const KeyBlock& block) {
    const int64_t stride = tile_.bias_stride;
    for (int r = 0; r < tile_.rows; ++r) {
      const float* bias = tile_.bias[r] + block.column * stride;
      for (int j = 0; j < block.count; ++j) scores_[j * kWidth + r] += bias[j * stride];
    }
  }

  // Turns the scores into weights against the new peaks.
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
        const Floats weights = exp_nonpositive(load(at) - peaks[v]);
        store(at, weights);
        totals[v] += weights;
      }
    }
    for (int v = 0; v < Vectors; ++v) {
      decay_[v] = exp_nonpositive(load(peaks_ + v * kLanes) - peaks[v]);
      store(peaks_ + v * kLanes, peaks[v]);
      store(totals_ + v * kLanes, load(totals_ + v * kLanes) * decay_[v] + totals[v]);
    }
  }

  __attribute__((noinline)) void add_values(const KeyBlock& block) {
    const Scalars features{block.values, 1, block.value_stride};
    in_pieces<kTileRows<Vectors>>(0, tile_.dv, [&](auto size, int64_t first) ORTKV_LAMBDA {
      Tile<decltype(size)::value, Vectors> tile(features, first, scores_, kWidth, block.count);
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
