// Rounds the rows of a linear layer's input. A scale is NaN if what it scales is not finite.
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

  // No sum of products leaves 32 bits, since neither rows nor columns are longer than 2**15.5.
  // Rounding may add half the root of k to a length.
  static float longest(int64_t k) { return 46300 - __builtin_sqrtf(static_cast<float>(k)) / 2; }

  static void round(const IntegerLinear& layer, int64_t first, int64_t end, float* to) {
    const int64_t k = layer.k, whole = k - k % kLanes;
    const float by_length = 1 / longest(k);
    for (int64_t row = first; row < end; ++row, to += size(layer)) {
      const float* const x = layer.x + row * k;
      const auto each = [&](auto visit) ORTKV_LAMBDA {
        for (int64_t i = 0; i < whole; i += kLanes) visit(i, load(x + i));
        if (whole < k) visit(whole, load_first(x + whole, lanes_until(whole, k)));
      };
      Floats sizes = splat(kLeastLargest), squares = Floats{};
      each([&](int64_t i, Floats v) ORTKV_LAMBDA {
        prefetch(x + 2 * k + i);
        sizes = larger(magnitude(v), sizes);
        squares += v * v;
      });
      const float largest = largest_lane(sizes);
      float unit = 1;
      if (!(largest > 1e-12f && largest < 1e12f)) {  // The squares may have left float's range.
        unit = largest, squares = Floats{};
        each([&](int64_t, Floats v) ORTKV_LAMBDA { squares += (v / unit) * (v / unit); });
      }
      const float scale = larger(largest * (1 / 32760.0f),
                                 __builtin_sqrtf(sum_of_lanes(squares)) * by_length * unit);
      const float inverse = 1 / scale;
      each([&](int64_t i, Floats v)
               ORTKV_LAMBDA { store_narrow<2>(to + i / 2, rounded(v * inverse)); });
      to[words(layer)] = scale;
    }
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
    for (int64_t row = first; row < end; ++row) {
      const float* const x = layer.x + row * layer.k;
      int64_t i = 0;
      for (; i + kWeightBlock <= layer.k; i += kWeightBlock, to += kBlockSize) round_block(x + i, to);
      if (i == layer.k) continue;
      float padded[kWeightBlock] = {};
      __builtin_memcpy(padded, x + i, sizeof(float) * (layer.k - i));
      round_block(padded, to);
      to += kBlockSize;
    }
  }

 private:
  static ORTKV_INLINE void round_block(const float* x, float* to) {
    constexpr float kTop = (1 << (Width - 1)) - 1;
    Floats sizes = splat(kLeastLargest), sum = Floats{};
    ORTKV_UNROLL
    for (int i = 0; i < kWeightBlock; i += kLanes) sizes = larger(magnitude(load(x + i)), sizes);
    const float largest = largest_lane(sizes), inverse = kTop / largest;
    ORTKV_UNROLL
    for (int i = 0; i < kWeightBlock; i += kLanes) {
      Floats v = load(x + i);
      if constexpr (Group == 2) v = shuffle<EvenThenOdd>(v, v, kEachLane);
      const Ints whole = rounded(v * inverse);
      store_narrow<Group>(to + i / Group, whole);
      sum += v * 0 + to_floats(whole);
    }
    to[kSum] = sum_of_lanes(sum);
    to[kScale] = largest * (1 / kTop) + to[kSum] * 0;
  }
};

}  // namespace
}  // namespace ortkv::cpu
