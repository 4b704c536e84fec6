// Flash attention whose two products are in integers, with the query rows across the lanes.
// Compiled once for each instruction set, as the table ORTKV_TABLE(attention).
#include "cpu/simd/panel.h"
#include "cpu/simd/rounded_blocks.h"

namespace ortkv::cpu {
namespace {

// Rounding<Width>::kTopWeight * e**x for x <= 0, as exactly as that many bits can tell. The
// minimax polynomials for 2**f have relative errors of 1.7e-3 and 7.5e-5.
template <int Width>
ORTKV_INLINE Ints integer_weights(Floats x) {
  constexpr float kTop = Rounding<Width>::kTopWeight;
  const auto power = [](Floats f) ORTKV_LAMBDA {
    if constexpr (Width == 8) {
      return (f * (0.33718944f * kTop) + 0.65763628f * kTop) * f + 1.00172476f * kTop;
    } else {
      const Floats high = f * (0.07802452f * kTop) + 0.22606716f * kTop;
      return (high * f + 0.69583354f * kTop) * f + 0.99992522f * kTop;
    }
  };
  const Floats y = larger(x * 1.44269504f, splat(-30.0f));
#ifdef __AVX512DQ__
  const Floats f = _mm512_reduce_ps(y, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return rounded(_mm512_maskz_scalef_ps(0xffff, power(f), y));
#else
  const Ints whole = rounded(y - 0.5f);
  return rounded((Floats)((Bits)power(y - to_floats(whole)) + ((Bits)whole << 23)));
#endif
}

// A block's weights are rounded against that block's own largest, so small ones keep their digits.
template <int Width, int Vectors>
class IntegerPanel : public PanelRows<Vectors> {
 public:
  // False if a query is not finite.
  bool start(const AttentionTile& tile, int first_row) {
    Rows::start(tile, first_row);
    Floats scales = Floats{};
    for (int v = 0; v < Vectors; ++v) {
      float* const column = queries_ + v * kLanes;
      const auto each = [&](auto visit) ORTKV_LAMBDA {
        for (int64_t f = 0; f < tile.d; ++f) visit(load(column + f * kWidth));
      };
      scales += query_scales_[v] = R::scale(each, LanesApart());
      const Floats inverse = 1 / query_scales_[v];
      for (int64_t word = 0; word < R::words(tile.d); ++word) {
        const auto part = [&](int i) ORTKV_LAMBDA {
          const int64_t f = word * kGroup + i;
          const Floats feature = f < tile.d ? load(column + f * kWidth) : Floats{};
          return rounded(feature * inverse + (kGroup == 4 ? 128.0f : 0.0f));
        };
        store_words(column + word * kWidth, interleaved<kGroup, kGroup == 2>(part));
      }
    }
    return sum_of_lanes(scales) < kInfinity;
  }

  // False if the bias holds a NaN.
  bool add_block(KeyBlock block, const RoundedBlock<Width>& integers) {
    const BiasKind bias = fit_block(*tile_, block, first_row_, rows_, peaks_);
    if (bias == BiasKind::kNan) return false;
    if (can_skip(bias, peaks_, rows_)) return true;
    const bool by_key = bias != BiasKind::kZero && tile_->bias_by_key && !block.split;
    score(block, integers, by_key ? tile_->bias[0] + block.column : kNoBias);
    if (bias != BiasKind::kZero && !by_key) {
      Rows::add_row_bias(block);
      Rows::find_peaks(block, block_peaks_);
    }
    raise_peaks();
    weigh(block);
    add_values(block, integers);
    return true;
  }

  // False if a score was infinite.
  bool finish(const float* value_means) {
    Floats all = Floats{};
    for (int v = 0; v < Vectors; ++v) {
      const Floats totals = load(totals_ + v * kLanes);
      all += totals;
      for (int64_t f = 0; f < tile_->dv; ++f) {
        float* const at = sums_ + f * kWidth + v * kLanes;
        store(at, load(at) + totals * value_means[f]);
      }
    }
    Rows::write_outputs();
    return sum_of_lanes(all) < kInfinity;
  }

 private:
  using R = Rounding<Width>;
  using Rows = PanelRows<Vectors>;
  using Rows::first_row_, Rows::peaks_, Rows::queries_, Rows::rows_, Rows::scores_, Rows::sums_;
  using Rows::kWidth, Rows::tile_, Rows::totals_;
  static constexpr int kGroup = R::kGroup;
  static constexpr float kNoBias[kKeyBlock] = {};
  // How far a block's scores may pass the peaks before those are raised.
  static constexpr float kHeadroom = 14;

  __attribute__((noinline)) void score(const KeyBlock& block, const RoundedBlock<Width>& integers,
                                       const float* key_bias) {
    const int64_t stride = integers.key_stride, depth = R::words(tile_->d);
    const Word* const queries = reinterpret_cast<const Word*>(queries_);
    float* const scores = scores_;
    for (int v = 0; v < Vectors; ++v) block_peaks_[v] = splat(kNoPeak);
    in_pieces<kIntegerRows<Vectors>>(0, block.count, [&](auto size, int64_t first) ORTKV_LAMBDA {
      IntegerTile<kGroup, decltype(size)::value, Vectors> tile(
          [&](int j) ORTKV_LAMBDA { return kGroup == 4 ? integers.key_offsets[first + j] : 0; });
      tile.add(integers.keys + first * stride, stride, 1, queries, kWidth, depth);
      const float* const key_scales = integers.key_scales + first;
      ORTKV_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Floats query_scales = query_scales_[v];
        Floats peaks = block_peaks_[v];
        ORTKV_UNROLL
        for (int j = 0; j < size.value; ++j) {
          const Floats score =
              to_floats(tile.sums[j][v]) * key_scales[j] * query_scales + key_bias[first + j];
          store(scores + (first + j) * kWidth + v * kLanes, score);
          peaks = larger(score, peaks);
        }
        block_peaks_[v] = peaks;
      }
    });
  }

  // Any peak will do that keeps the sums in range, so this seldom has anything to do.
  void raise_peaks() {
    for (int v = 0; v < Vectors; ++v) {
      const Floats old = load(peaks_ + v * kLanes);
      const Floats excess = block_peaks_[v] - old;
      if (!(largest_lane(excess) > kHeadroom)) continue;
      const Floats peaks = excess > kHeadroom ? block_peaks_[v] : old;
      const Floats decay = exponential(old - peaks);
      store(peaks_ + v * kLanes, peaks);
      store(totals_ + v * kLanes, load(totals_ + v * kLanes) * decay);
      for (int64_t f = 0; f < tile_->dv; ++f) {
        float* const at = sums_ + f * kWidth + v * kLanes;
        store(at, load(at) * decay);
      }
    }
  }

  // Writes words of weights over the first scores.
  __attribute__((noinline)) void weigh(const KeyBlock& block) {
    float* const scores = scores_;
    const int64_t words = R::words(block.count);
    for (int64_t i = block.count * kWidth; i < words * kGroup * kWidth; ++i) scores[i] = -kInfinity;
    const Ints ones = interleaved<kGroup, false>([](int) ORTKV_LAMBDA { return splat(1); });
    for (int v = 0; v < Vectors; ++v) {
      float* const column = scores + v * kLanes;
      const Floats peaks = block_peaks_[v];
      Ints totals{};
      _Pragma("GCC unroll 2")
      for (int64_t word = 0; word < words; ++word) {
        const Ints weights = interleaved<kGroup, false>([&](int i) ORTKV_LAMBDA {
          return integer_weights<Width>(load(column + (word * kGroup + i) * kWidth) - peaks);
        });
        store_words(column + word * kWidth, weights);
        totals = add_products<kGroup>(totals, weights, ones);
      }
      shares_[v] = exponential(peaks - load(peaks_ + v * kLanes)) * (1 / R::kTopWeight);
      store(totals_ + v * kLanes, load(totals_ + v * kLanes) + to_floats(totals) * shares_[v]);
    }
  }

  __attribute__((noinline)) void add_values(const KeyBlock& block,
                                            const RoundedBlock<Width>& integers) {
    const Word* const weights = reinterpret_cast<const Word*>(scores_);
    float* const sums = sums_;
    in_pieces<kIntegerRows<Vectors>>(0, tile_->dv, [&](auto size, int64_t first) ORTKV_LAMBDA {
      IntegerTile<kGroup, decltype(size)::value, Vectors> tile([](int) ORTKV_LAMBDA { return 0; });
      tile.add(integers.values + first, 1, integers.value_stride, weights, kWidth,
               R::words(block.count));
      const float* const scales = integers.value_scales + first;
      tile.each([&](int f, int v) ORTKV_LAMBDA {
        float* const at = sums + (first + f) * kWidth + v * kLanes;
        store(at, to_floats(tile.sums[f][v]) * scales[f] * shares_[v] + load(at));
      });
    });
  }

  Floats query_scales_[Vectors], block_peaks_[Vectors];
  Floats shares_[Vectors];  // What a weight of 1 in this block counts for in the sums.
};

template <int Width, int Vectors = kVectors>
bool attend_in_integers(const AttentionTile& tile, const RoundedHead& head) {
  if constexpr (Vectors > 1) {
    if (tile.rows <= Vectors / 2 * kLanes) return attend_in_integers<Width, Vectors / 2>(tile, head);
  }
  IntegerPanel<Width, Vectors> panels[kMaxPanel / kPanel];
  const int count = (tile.rows + kPanel - 1) / kPanel;
  bool finite = true;
  for (int p = 0; p < count; ++p) finite &= panels[p].start(tile, p * kPanel);
  for (int64_t index = tile.first_block; finite && index < tile.end_block; ++index) {
    const KeyBlock block = key_block(tile, index);
    const RoundedBlock<Width> integers(tile, head, index);
    for (int p = 0; p < count; ++p) finite &= panels[p].add_block(block, integers);
  }
  for (int p = 0; finite && p < count; ++p) finite = panels[p].finish(head.means + tile.d);
  return finite;
}

template <int Width>
constexpr IntegerAttention kAttention{RoundedBlock<Width>::size, find_means, round_blocks<Width>,
                                      attend_in_integers<Width>};

}  // namespace

const IntegerAttentionKernels ORTKV_TABLE(attention){kAttention<8>, kAttention<16>};

}  // namespace ortkv::cpu
