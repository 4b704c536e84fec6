// Rounds the rows of a linear layer's input. One that is not finite gets a NaN scale or sum.
#pragma once

#include "cpu/integer_linear.h"
#include "cpu/simd/integers.h"

namespace ortkv::cpu {
namespace {

constexpr float kLeastLargest = 1e-30f;  // Keeps the inverse of a scale finite.

// For 16-bit weights: a row's 16-bit integers, and then its one scale.
struct WholeRow {
  static int64_t words(const IntegerLinear& layer) {
    return (layer.k + kLanes - 1) / kLanes * (kLanes / 2);
  }

  static int64_t size(const IntegerLinear& layer) { return words(layer) + kLanes / 2; }

  // A row's scale is found while the row before it is being rounded.
  static void round(const IntegerLinear& layer, int64_t first, int64_t end, float* to) {
    const int64_t k = layer.k;
    // Neither rows nor columns are longer than 2**15.5, so no sum of products leaves 32 bits.
    // Rounding may add half the root of k to a length.
    const float by_length = 1 / (46300 - __builtin_sqrtf(static_cast<float>(k)) / 2);
    float next = scale_of(layer.x + first * k, k, by_length);
    for (int64_t row = first; row < end; ++row, to += size(layer)) {
      const float* const x = layer.x + row * k;
      const float inverse = 1 / next;
      to[words(layer)] = next;
      if (row + 1 < end) next = scale_of(x + k, k, by_length);
      each(x, k, [&](int64_t i, Floats v) ORTKV_LAMBDA {
        prefetch(x + 3 * k + i);
        store_narrow<2>(to + i / 2, rounded(v * inverse));
      });
    }
  }

 private:
  template <class Visit>
  static ORTKV_INLINE void each(const float* x, int64_t k, Visit visit) {
    int64_t i = 0;
    for (; i + kLanes <= k; i += kLanes) visit(i, load(x + i));
    if (i < k) visit(i, load_first(x + i, lanes_until(i, k)));
  }

  static ORTKV_INLINE float scale_of(const float* x, int64_t k, float by_length) {
    Floats sizes = splat(kLeastLargest), squares = Floats{};
    each(x, k, [&](int64_t, Floats v) ORTKV_LAMBDA {
      sizes = larger(magnitude(v), sizes);
      squares += v * v;
    });
    const float largest = largest_lane(sizes);
    float unit = 1;
    if (!(largest > 1e-12f && largest < 1e12f)) {  // The squares may have left float's range.
      unit = largest, squares = Floats{};
      each(x, k, [&](int64_t, Floats v) ORTKV_LAMBDA { squares += (v / unit) * (v / unit); });
    }
    const float length = __builtin_sqrtf(sum_of_lanes(squares));
    return larger(largest * (1 / 32760.0f), length * by_length * unit);
  }
};

// A word of four bytes is multiplied as two pairs: its even bytes, and then its odd ones.
struct EvenThenOdd {
  static constexpr int lane(int i) { return (i & ~3) | (i & 1) << 1 | (i & 2) >> 1; }
};

// For weights in blocks. Each block of a row has its integers of Width bits, Group to a word, then
// its scale, and then the sum of its integers.
template <int Width, int Group>
struct BlockRow {
  static constexpr int kWords = kWeightBlock / Group, kScale = kWords, kSum = kWords + 1;
  static constexpr int kBlockSize = kWords + 2;

  static int64_t size(const IntegerLinear& layer) { return layer.block_count * kBlockSize; }

  static void round(const IntegerLinear& layer, int64_t first, int64_t end, float* to) {
    constexpr int kAtOnce = kLanes * kWeightBlock;
    for (int64_t row = first; row < end; ++row, to += size(layer)) {
      for (int64_t i = 0; i < layer.k; i += kAtOnce) {
        round_blocks(layer.x + row * layer.k + i, smaller<int64_t>(kAtOnce, layer.k - i),
                     to + i / kWeightBlock * kBlockSize);
      }
    }
  }

 private:
  // Up to kLanes blocks. Each step takes them all, so that none waits for another's result.
  static ORTKV_INLINE void round_blocks(const float* x, int64_t inputs, float* to) {
    constexpr float kTop = (1 << (Width - 1)) - 1;
    const int whole = static_cast<int>(inputs / kWeightBlock), rest = inputs % kWeightBlock;
    const int count = whole + (rest > 0);
    float padded[kWeightBlock] = {}, largest[kLanes] = {}, inverses[kLanes];
    if (rest) __builtin_memcpy(padded, x + whole * kWeightBlock, sizeof(float) * rest);
    const auto each = [&](int block, auto visit) ORTKV_LAMBDA {
      const float* const first = block < whole ? x + block * kWeightBlock : padded;
      ORTKV_UNROLL
      for (int i = 0; i < kWeightBlock; i += kLanes) visit(i, load(first + i));
    };
    for (int block = 0; block < count; ++block) {
      Floats sizes = splat(kLeastLargest);
      each(block, [&](int, Floats v) ORTKV_LAMBDA { sizes = larger(magnitude(v), sizes); });
      largest[block] = largest_lane(sizes);
      inverses[block] = kTop / largest[block];
    }
    for (int block = 0; block < count; ++block, to += kBlockSize) {
      Floats sums = Floats{};
      each(block, [&](int i, Floats v) ORTKV_LAMBDA {
        if constexpr (Group == 2) v = shuffle<EvenThenOdd>(v, v, kEachLane);
        const Ints integers = rounded(v * inverses[block]);
        store_narrow<Group>(to + i / Group, integers);
        sums += v * 0 + to_floats(integers);
      });
      to[kSum] = sum_of_lanes(sums);
      to[kScale] = largest[block] * (1 / kTop);
    }
  }
};

}  // namespace
}  // namespace ortkv::cpu
