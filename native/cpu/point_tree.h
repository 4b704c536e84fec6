// A k-d tree over points of up to four coordinates, in plain memory that a tensor can hold.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "cpu/workers.h"

namespace ortkv::cpu {

constexpr int kAxes = 4;

// Missing coordinates are zero, which changes no distance.
struct Point {
  float at[kAxes];
  uint32_t id;

  bool is_finite() const {
    return std::all_of(at, at + kAxes, [](float x) { return std::isfinite(x); });
  }
};

// A tensor of [batch, count, width].
struct Points {
  const float* data;
  int64_t batch, count, width;

  Point get(int64_t entry, int64_t row) const {
    Point point{{}, static_cast<uint32_t>(row)};
    const float* own = data + ((batch == 1 ? 0 : entry) * count + row) * width;
    for (int64_t axis = 0; axis < width; ++axis) point.at[axis] = own[axis];
    if (width == 4) std::swap(point.at[1], point.at[2]);  // ReduceSum pairs them crosswise.
    return point;
  }
};

// Rounds as ONNX Runtime's Mul and ReduceSum do, given -ffp-contract=off.
template <class Gap>
float squared_length(const Gap& gap) {
  const float a = gap(0), b = gap(1), c = gap(2), d = gap(3);
  return (a * a + b * b) + (c * c + d * d);
}

struct Box {
  float low[kAxes], high[kAxes];
  uint32_t first_id;

  // Rounding never reverses an order, so this is at most any of its points' rounded distances.
  float squared_distance(const Point& to) const {
    return squared_length([&](int axis) {
      return to.at[axis] - std::min(std::max(to.at[axis], low[axis]), high[axis]);
    });
  }
};

// Spare places hold NaN.
struct Leaf {
  static constexpr int kSize = 16;
  float at[kAxes][kSize];
  uint32_t ids[kSize];
};

// A run of leaves. It is halved until one is left, so the tree needs no pointers.
struct Span {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  int64_t middle() const { return (begin + end) / 2; }
  Span half(int side) const { return side ? Span{middle(), end} : Span{begin, middle()}; }
};

// Cache files hold these bytes: rename the operators if the layout changes.
class PointTree {
 public:
  // Of one batch entry's tree, in units of int32.
  static int64_t words(int64_t count) {
    return 1 + ceil_div(count, Leaf::kSize) * static_cast<int64_t>(sizeof(Slot) / sizeof(int32_t));
  }
  // Writes a tree for each batch entry, one after the other. Only finite points enter them.
  static void build(const Points& points, int32_t* memory, const Workers& workers);

  PointTree(int32_t* memory, int64_t count, int64_t entry)
      : memory_(memory + entry * words(count)) {}
  int64_t size() const { return memory_[0]; }
  Span all() const { return {0, ceil_div(size(), Leaf::kSize)}; }
  const Leaf& leaf(Span span) const { return slots()[span.begin].leaf; }
  const Box* halves(Span span) const { return slots()[span.middle()].halves; }

 private:
  struct Slot {
    Box halves[2];  // Of the span whose second half starts with this leaf.
    Leaf leaf;
  };
  Slot* slots() const { return reinterpret_cast<Slot*>(memory_ + 1); }
  Box fill(Span span, const Point* ordered) const;

  int32_t* memory_;
};

}  // namespace ortkv::cpu
