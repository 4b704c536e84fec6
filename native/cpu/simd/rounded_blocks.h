// Rounds a head's keys and values for attention in integers. Each key has a scale of its own, and
// so has each feature of a block's values.
#pragma once

#include "cpu/integer_attention.h"
#include "cpu/simd/integers.h"
#include "cpu/simd/key_blocks.h"

namespace ortkv::cpu {
namespace {

// Numbers are rounded alike on every processor, so that a measured error holds on all of them.
// Where bytes cannot be multiplied, they lie in 16 bits.
template <int Width>
struct Rounding {
  static constexpr int kGroup = Width == 8 && kHasByteProducts ? 4 : 2;
  // 16-bit vectors are scaled to this Euclidean length, so no sum of products leaves 32 bits.
  static constexpr float kLength = 32000;
  static constexpr float kTopWeight = Width == 8 ? 254.5f : 8190;

  static constexpr int64_t words(int64_t count) { return (count + kGroup - 1) / kGroup; }

  // What an integer's 1 stands for, in vectors whose entries each(visit) shows. NaN if not finite.
  template <class Each, class Combine>
  static ORTKV_INLINE Floats scale(Each each, Combine across) {
    Floats largest = splat(1e-30f), squares = Floats{};
    each([&](Floats x) ORTKV_LAMBDA { largest = larger(larger(x, -x), largest); });
    largest = across.largest(largest);
    if constexpr (Width == 8) {
      each([&](Floats x) ORTKV_LAMBDA { squares += x * 0; });
      return largest * (1 / 127.0f) + across.sum(squares);
    } else {
      const Floats unit = 1 / largest;
      each([&](Floats x) ORTKV_LAMBDA { squares += (x * unit) * (x * unit); });
      squares = larger(splat(1.0f), across.sum(squares));
      return largest * (square_root(squares) * (1 / kLength));
    }
  }
};

// For `scale`: each lane is a vector of its own, or all the lanes belong to one.
struct LanesApart {
  static Floats largest(Floats x) { return x; }
  static Floats sum(Floats x) { return x; }
};

struct LanesTogether {
  static Floats largest(Floats x) { return splat(largest_lane(x)); }
  static Floats sum(Floats x) { return splat(sum_of_lanes(x)); }
};

template <int Width>
struct RoundedBlock {
  using R = Rounding<Width>;

  static int64_t padded(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }

  static int64_t size(int64_t d, int64_t dv) {
    return kKeyBlock * (2 + R::words(padded(d))) + padded(dv) * (1 + R::words(kKeyBlock));
  }

  RoundedBlock(const AttentionTile& tile, const RoundedHead& head, int64_t index)
      : key_stride(R::words(padded(tile.d))),
        value_stride(padded(tile.dv)),
        key_scales(head.blocks + index * size(tile.d, tile.dv)),
        value_scales(key_scales + kKeyBlock),
        key_offsets(reinterpret_cast<Word*>(value_scales + value_stride)),
        keys(key_offsets + kKeyBlock),
        values(keys + kKeyBlock * key_stride) {}

  const int64_t key_stride, value_stride;
  float* const key_scales;    // [kKeyBlock]
  float* const value_scales;  // [value_stride]
  Word* const key_offsets;    // [kKeyBlock]: undoes the 128 that makes a query's bytes unsigned
  Word* const keys;           // [kKeyBlock, key_stride], with features in a word
  Word* const values;         // [kKeyBlock / kGroup, value_stride], with keys in a word
};

// Softmax ignores what all keys share, and passes on what all values share.
void find_means(const AttentionTile& tile, RoundedHead& head) {
  const float share = 1.0f / static_cast<float>(tile.runs[0].count + tile.runs[1].count);
  Floats total = Floats{};
  const auto average = [&](const float* KeyBlock::*rows, int64_t width, float* means) {
    __builtin_memset(means, 0, sizeof(float) * width);
    for (int64_t index = tile.first_block; index < tile.end_block; ++index) {
      const KeyBlock block = key_block(tile, index);
      const float* const first = block.*rows;
      for (int64_t f = 0; f < width; f += kLanes) {
        const int lanes = lanes_until(f, width);
        Floats sum = Floats{};
        for (int j = 0; j < block.count; ++j) {
          const Floats x = load_first(first + j * width + f, lanes);
          sum += x;
          total += x * x;  // Finite only if differences and their sums will be.
        }
        store_first(means + f, load_first(means + f, lanes) + sum * share, lanes);
      }
    }
  };
  average(&KeyBlock::keys, tile.d, head.means);
  average(&KeyBlock::values, tile.dv, head.means + tile.d);
  head.finite = sum_of_lanes(total) < kInfinity;
}

template <int Width>
void round_key(const float* key, const float* means, int64_t d, const RoundedBlock<Width>& to,
               int j) {
  using R = Rounding<Width>;
  typedef int8_t Bytes __attribute__((vector_size(kLanes), aligned(1), may_alias));
  typedef int16_t Shorts __attribute__((vector_size(2 * kLanes), aligned(1), may_alias));
  const auto each = [&](auto visit) ORTKV_LAMBDA {
    for (int64_t f = 0; f < d; f += kLanes) {
      const int lanes = lanes_until(f, d);
      visit(load_first(key + f, lanes) - load_first(means + f, lanes));
    }
  };
  const Floats scale = R::scale(each, LanesTogether()), inverse = 1 / scale;
  Word* at = to.keys + j * to.key_stride;
  Ints sum{};
  each([&](Floats x) ORTKV_LAMBDA {
    const Ints whole = rounded(x * inverse);
    if constexpr (R::kGroup == 4) {
      *reinterpret_cast<Bytes*>(at) = __builtin_convertvector(whole, Bytes);
      sum += whole;
    } else {
      *reinterpret_cast<Shorts*>(at) = __builtin_convertvector(whole, Shorts);
    }
    at += kLanes / R::kGroup;
  });
  to.key_scales[j] = scale[0];
  to.key_offsets[j] = R::kGroup == 4 ? -128 * static_cast<int>(sum_of_lanes(to_floats(sum))) : 0;
}

template <int Width>
void round_values(const KeyBlock& block, const float* means, int64_t dv,
                  const RoundedBlock<Width>& to) {
  using R = Rounding<Width>;
  for (int64_t f = 0; f < dv; f += kLanes) {
    const int lanes = lanes_until(f, dv);
    const Floats mean = load_first(means + f, lanes);
    const auto value = [&](int64_t j) ORTKV_LAMBDA {
      return j < block.count ? load_first(block.values + j * dv + f, lanes) - mean : Floats{};
    };
    const auto each = [&](auto visit) ORTKV_LAMBDA {
      for (int j = 0; j < block.count; ++j) visit(value(j));
    };
    const Floats scale = R::scale(each, LanesApart()), inverse = 1 / scale;
    store(to.value_scales + f, scale);
    for (int64_t word = 0; word < R::words(block.count); ++word) {
      const auto part =
          [&](int i) ORTKV_LAMBDA { return rounded(value(word * R::kGroup + i) * inverse); };
      store_words(to.values + word * to.value_stride + f, interleaved<R::kGroup, true>(part));
    }
  }
}

template <int Width>
void round_blocks(const AttentionTile& tile, const RoundedHead& head) {
  for (int64_t index = tile.first_block; index < tile.end_block; ++index) {
    const KeyBlock block = key_block(tile, index);
    const RoundedBlock<Width> to(tile, head, index);
    for (int j = 0; j < block.count; ++j) {
      round_key(block.keys + j * tile.d, head.means, tile.d, to, j);
    }
    round_values(block, head.means + tile.d, tile.dv, to);
  }
}

}  // namespace
}  // namespace ortkv::cpu
