#include "cpu/point_tree.h"

#include <limits>
#include <vector>

namespace ortkv::cpu {
namespace {

constexpr int64_t kSamples = 32;
constexpr size_t kEnoughTasks = 32;
constexpr double kCostPerLevel = 40 * Workers::kElementCost;

Box box_of(const Point& p) {
  Box box{{}, {}, p.id};
  std::copy_n(p.at, kAxes, box.low);
  std::copy_n(p.at, kAxes, box.high);
  return box;
}

Box joined(Box a, const Box& b) {
  for (int axis = 0; axis < kAxes; ++axis) {
    a.low[axis] = std::min(a.low[axis], b.low[axis]);
    a.high[axis] = std::max(a.high[axis], b.high[axis]);
  }
  a.first_id = std::min(a.first_id, b.first_id);
  return a;
}

// The points of some leaves, still to be put in order.
struct Part {
  std::vector<Point>* points;
  Span span;

  Part half(int side) const { return {points, span.half(side)}; }

  // At the median of the axis along which a sample spreads furthest.
  void split() const {
    Point* first = points->data() + span.begin * Leaf::kSize;
    const int64_t end = std::min<int64_t>(span.end * Leaf::kSize, points->size());
    const int64_t count = end - span.begin * Leaf::kSize;
    Box box = box_of(*first);
    for (int64_t i = 0; i < count; i += std::max<int64_t>(count / kSamples, 1)) {
      box = joined(box, box_of(first[i]));
    }
    int widest = 0;
    for (int axis = 1; axis < kAxes; ++axis) {
      if (box.high[axis] - box.low[axis] > box.high[widest] - box.low[widest]) widest = axis;
    }
    std::nth_element(
        first, first + span.half(0).size() * Leaf::kSize, first + count,
        [widest](const Point& a, const Point& b) { return a.at[widest] < b.at[widest]; });
  }

  void split_fully() const {
    if (span.size() < 2) return;
    split();
    half(0).split_fully();
    half(1).split_fully();
  }
};

}  // namespace

Box PointTree::fill(Span span, const Point* ordered) const {
  if (span.size() > 1) {
    Box* boxes = slots()[span.middle()].halves;
    for (int side : {0, 1}) boxes[side] = fill(span.half(side), ordered);
    return joined(boxes[0], boxes[1]);
  }
  constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
  const int64_t start = span.begin * Leaf::kSize;
  Leaf& own = slots()[span.begin].leaf;
  Box box = box_of(ordered[start]);
  for (int place = 0; place < Leaf::kSize; ++place) {
    const bool spare = start + place >= size();
    const Point point = spare ? Point{{kNaN}, 0} : ordered[start + place];
    for (int axis = 0; axis < kAxes; ++axis) own.at[axis][place] = point.at[axis];
    own.ids[place] = point.id;
    if (!spare) box = joined(box, box_of(point));
  }
  return box;
}

void PointTree::build(const Points& points, int32_t* memory, const Workers& workers) {
  const double level = kCostPerLevel * points.batch * points.count;
  std::fill_n(memory, points.batch * words(points.count), 0);
  std::vector<std::vector<Point>> finite(points.batch);
  std::vector<Part> parts(points.batch);
  workers.run(points.batch, level, [&](int64_t entry) {
    finite[entry].reserve(points.count);
    for (int64_t row = 0; row < points.count; ++row) {
      if (const Point p = points.get(entry, row); p.is_finite()) finite[entry].push_back(p);
    }
    const PointTree tree(memory, points.count, entry);
    tree.memory_[0] = static_cast<int32_t>(finite[entry].size());
    parts[entry] = {&finite[entry], tree.all()};
  });

  // The top levels go one at a time, until there are subtrees enough for all threads.
  while (!parts.empty() && parts.size() < kEnoughTasks) {
    std::vector<Part> halves;
    for (const Part& part : parts) {
      if (part.span.size() > 1) halves.insert(halves.end(), {part.half(0), part.half(1)});
    }
    workers.run(parts.size(), level, [&](int64_t i) {
      if (parts[i].span.size() > 1) parts[i].split();
    });
    parts = std::move(halves);
  }
  workers.run(parts.size(), 8 * level, [&](int64_t i) { parts[i].split_fully(); });

  workers.run(points.batch, level, [&](int64_t entry) {
    const PointTree tree(memory, points.count, entry);
    if (tree.size()) tree.fill(tree.all(), finite[entry].data());
  });
}

}  // namespace ortkv::cpu
