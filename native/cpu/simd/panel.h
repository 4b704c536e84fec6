// Query rows across the lanes. Keys and values are broadcast against them, so their widths waste no
// lanes, and the softmax needs no reduction across lanes.
#pragma once

#include "cpu/simd/key_blocks.h"

namespace ortkv::cpu {
namespace {

// One panel of a tile's rows: their queries, a block's scores, and their softmax so far.
template <int Vectors>
class PanelRows {
 public:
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

 protected:
  static constexpr int kWidth = Vectors * kLanes;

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
  }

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

  void add_row_bias(const KeyBlock& block) {
    const auto add = [&](int64_t j, int r, Floats bias) {
      store(scores_ + j * kWidth + r, load(scores_ + j * kWidth + r) + bias);
    };
    if (block.split) return add_split_bias(block, add);
    if (tile_->bias_stride) return read_columns(tile_->bias, block.column, block.count, add);
    read_columns(tile_->bias, 0, 1, [&](int64_t, int r, Floats bias) {
      for (int j = 0; j < block.count; ++j) add(j, r, bias);
    });
  }

  template <class Add>
  void add_split_bias(const KeyBlock& block, Add add) const {
    int32_t seen[kWidth];
    for (int r = 0; r < kWidth; ++r) {
      seen[r] = seen_of(*tile_, block, first_row_ + smaller(r, rows_ - 1));
    }
    const auto sees = [&](int64_t j, int r) { return static_cast<int32_t>(j) < load(seen + r); };
    if (tile_->bias_by_key) {
      const float* const bias = tile_->bias[0] + block.column;
      for (int j = 0; j < block.count; ++j) {
        const Floats before = splat(bias[j]), after = splat(bias[tile_->later + j]);
        for (int r = 0; r < kWidth; r += kLanes) add(j, r, sees(j, r) ? before : after);
      }
      return;
    }
    for (int side = 0; side < 2; ++side) {
      read_columns(tile_->bias, block.column + side * tile_->later, block.count,
                   [&](int64_t j, int r, Floats bias) {
                     add(j, r, (sees(j, r) ^ -side) ? bias : Floats{});
                   });
    }
  }

  ORTKV_INLINE void find_peaks(const KeyBlock& block, Floats (&peaks)[Vectors]) const {
    const float* const scores = scores_;
    for (int v = 0; v < Vectors; ++v) peaks[v] = splat(kNoPeak);
    for (int j = 0; j < block.count; ++j) {
      ORTKV_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        peaks[v] = larger(load(scores + j * kWidth + v * kLanes), peaks[v]);
      }
    }
  }

  float peaks_[kWidth], totals_[kWidth];
  const AttentionTile* tile_;
  float* queries_;         // [d, kWidth], scaled
  float* scores_;          // [kKeyBlock, kWidth]
  float* sums_;            // [dv, kWidth]
  int first_row_, rows_;
};

}  // namespace
}  // namespace ortkv::cpu
