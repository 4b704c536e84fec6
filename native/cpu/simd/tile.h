// The register tile that every matrix product here is made of.
#pragma once

#include "cpu/simd/vector.h"

namespace ortkv::cpu {
namespace {

// A matrix whose elements are broadcast one at a time, so that any layout will do.
struct Scalars {
  const float* data;
  int64_t row_stride, depth_stride;
};

struct Nothing {
  void operator()(int64_t) const {}
};

template <int Rows, int Vectors>
struct Tile {
  Floats sums[Rows][Vectors];

  ORTKV_INLINE Tile() {
    each([&](int r, int v) ORTKV_LAMBDA { sums[r][v] = Floats{}; });
  }

  // sums[r] = the sum over k of a[first_row + r, k] * b[k], where b's rows are `b_stride` apart.
  // meanwhile(k) runs at each step, which is the place to prefetch.
  template <class Meanwhile = Nothing>
  ORTKV_INLINE Tile(Scalars a, int64_t first_row, const float* b, int64_t b_stride, int64_t depth,
                    Meanwhile meanwhile = {})
      : Tile() {
    const float* rows = a.data + first_row * a.row_stride;
    _Pragma("GCC unroll 2")
    for (int64_t k = 0; k < depth; ++k) {
      meanwhile(k);
      Floats vectors[Vectors];
      ORTKV_UNROLL
      for (int v = 0; v < Vectors; ++v) vectors[v] = load(b + k * b_stride + v * kLanes);
      ORTKV_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Floats scalar = splat(rows[r * a.row_stride + k * a.depth_stride]);
        ORTKV_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] += scalar * vectors[v];
      }
    }
  }

  template <class Visit>
  static ORTKV_INLINE void each(Visit visit) {
    ORTKV_UNROLL
    for (int r = 0; r < Rows; ++r) {
      ORTKV_UNROLL
      for (int v = 0; v < Vectors; ++v) visit(r, v);
    }
  }
};

template <int Value>
struct Constant {
  static constexpr int value = Value;
};

// Covers [first, end) with visit(Constant<size>, start): pieces of `Size`, then smaller ones.
template <int Size, class Visit>
ORTKV_INLINE void in_pieces(int64_t first, int64_t end, Visit visit) {
  for (; first + Size <= end; first += Size) visit(Constant<Size>(), first);
  if constexpr (Size > 1) in_pieces<(Size > 4 ? 4 : Size - 1)>(first, end, visit);
}

// A narrower tile is taller, to have enough independent sums to hide the multiply-add's latency.
template <int Vectors>
constexpr int kTileRows = Vectors == kVectors ? 6 : 8;

}  // namespace
}  // namespace ortkv::cpu
