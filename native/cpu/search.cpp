// SpatialIndex, Nearest and FirstWithin: neighbour searches with no distance matrix.
#include <cstring>
#include <limits>
#include <vector>

#include "cpu/operators.h"
#include "cpu/point_tree.h"

namespace ortkv::cpu {
namespace {

using ort::Element;
using ort::Presence;
using ort::Tensor;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kCentresPerTask = 64;
constexpr int64_t kCentresWorthATree = 32;
constexpr double kCostPerNeighbour = 300 * Workers::kElementCost;

// A candidate's rank in the upper half, and its position, which breaks ties, in the lower.
using Key = uint64_t;
constexpr Key kRejected = ~Key{0};
Key key_of(uint32_t rank, uint32_t id) { return Key{rank} << 32 | id; }
uint32_t id_of(Key key) { return static_cast<uint32_t>(key); }

// The k least keys that it is offered, for k of 1 or more.
class Best {
 public:
  explicit Best(int64_t k) : k_(k) { keys_.reserve(k); }
  void clear() {
    keys_.clear();
    bar_ = kRejected;
  }
  // Only a key below this can enter.
  Key bar() const { return bar_; }

  void offer(Key key) {
    if (key >= bar_) return;
    if (is_heap() && is_full()) std::pop_heap(keys_.begin(), keys_.end());
    if (!is_full()) keys_.push_back(key);
    Key* place = &keys_.back();
    for (; !is_heap() && place != keys_.data() && place[-1] > key; --place) *place = place[-1];
    *place = key;
    if (is_heap()) std::push_heap(keys_.begin(), keys_.end());
    if (is_full()) bar_ = is_heap() ? keys_.front() : keys_.back();
  }

  const std::vector<Key>& sorted() {
    if (is_heap()) std::sort(keys_.begin(), keys_.end());
    return keys_;
  }

 private:
  bool is_heap() const { return k_ > 128; }  // Fewer are kept in order.
  bool is_full() const { return keys_.size() == k_; }

  size_t k_;
  std::vector<Key> keys_;
  Key bar_ = kRejected;
};

// The largest square that can give this distance, or a little more.
float square_limit(float distance, bool root) {
  return root ? distance * distance * 1.000001f + std::numeric_limits<float>::min() : distance;
}

// The operator that the search stands for. They differ in where they rank NaN.
enum class Form { kTopK, kNegatedTopK, kArgMin, kReduceMin };

struct NearestOrder {
  static constexpr uint32_t kNaNFirst = 0, kNaNLast = 0x7f800002;  // Around the ranks of numbers.
  Form form;
  bool root;

  Key key(float square, uint32_t id) const {
    if (std::isnan(square)) {
      const bool first = form == Form::kNegatedTopK || (form != Form::kTopK && id == 0);
      return key_of(first ? kNaNFirst : kNaNLast, id);
    }
    const float value = root ? std::sqrt(square) : square;
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return key_of(bits + 1, id);
  }
  static float distance(Key key) {
    const uint32_t bits = static_cast<uint32_t>(key >> 32) - 1;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return std::isnan(value) ? std::numeric_limits<float>::quiet_NaN() : value;
  }
  float limit(Key bar) const {
    const float value = distance(bar);
    return std::isnan(value) ? kInfinity : square_limit(value, root);
  }
};

struct RadiusOrder {
  float radius;
  bool root, strict;
  bool negated;  // The test is written as "not outside", which NaN passes.

  Key key(float square, uint32_t id) const {
    const float d = root ? std::sqrt(square) : square;
    const bool inside =
        negated ? !(strict ? d >= radius : d > radius) : (strict ? d < radius : d <= radius);
    return inside ? key_of(0, id) : kRejected;
  }
  float limit(Key) const { return std::isnan(radius) ? kInfinity : square_limit(radius, root); }
};

// One centre's search.
template <class Order>
struct Walk {
  const Order& order;
  Point centre;
  Best& best;

  void offer(const Point& p) const {
    const float square = squared_length([&](int axis) { return centre.at[axis] - p.at[axis]; });
    best.offer(order.key(square, p.id));
  }

  void visit(const Leaf& leaf) const {
    const float limit = order.limit(best.bar());
    float squares[Leaf::kSize];
    for (int i = 0; i < Leaf::kSize; ++i) {
      squares[i] = squared_length([&](int axis) { return centre.at[axis] - leaf.at[axis][i]; });
    }
    int near[Leaf::kSize], count = 0;
    for (int i = 0; i < Leaf::kSize; ++i) {  // With no branch to mispredict.
      near[count] = i;
      count += squares[i] <= limit;
    }
    for (int i = 0; i < count; ++i) best.offer(order.key(squares[near[i]], leaf.ids[near[i]]));
  }

  // A box's key is at most any of its points', so ties are pruned too.
  void visit(const PointTree& tree, Span span) const {
    if (span.size() == 1) return visit(tree.leaf(span));
    const Box* boxes = tree.halves(span);
    const Key keys[] = {order.key(boxes[0].squared_distance(centre), boxes[0].first_id),
                        order.key(boxes[1].squared_distance(centre), boxes[1].first_id)};
    const int first = keys[1] < keys[0];
    for (int side : {first, 1 - first}) {
      if (keys[side] < best.bar()) visit(tree, span.half(side));
    }
  }
};

Points points_of(const Tensor& x) {
  x.require(x.rank == 3 && x.shape[2] >= 1 && x.shape[2] <= kAxes && x.shape[1] <= INT32_MAX,
            "[B, rows, D], with D from 1 to 4 and fewer than 2^31 rows");
  return {x.data<float>(), x.shape[0], x.shape[1], x.shape[2]};
}

// The operands that both searches share.
struct Search {
  Points centres, points;
  int64_t batch, k;
  Workers workers;

  explicit Search(const ort::Call& call)
      : centres(points_of(call.input(0))),
        points(points_of(call.input(1))),
        batch(centres.batch == 1 ? points.batch : centres.batch),
        k(call.input(2).scalar<int64_t>()),
        workers(call.context()) {
    call.input(1).require(
        points.width == centres.width && (points.batch == 1 || points.batch == batch),
        "[B or 1, N, D], like Centres");
  }

  void require_enough_points() const {
    if (k >= 0 && k <= points.count) return;
    throw std::invalid_argument("cannot take " + std::to_string(k) + " neighbours from " +
                                std::to_string(points.count) + " points");
  }

  // Calls `write(offset, keys)` for each centre, with its offset in an output of [B, Q, K].
  template <class Order, class Write>
  void run(const Tensor& index, const Order& order, const Write& write) const {
    if (batch * centres.count * k == 0) return;
    std::vector<int32_t> own;
    int32_t* trees = trees_from(index, own);
    std::vector<std::vector<Point>> others(points.batch);
    for (int64_t entry = 0; trees && entry < points.batch; ++entry) {
      const int64_t finite = PointTree(trees, points.count, entry).size();
      index.require(finite >= 0 && finite <= points.count, "what SpatialIndex gives for Points");
      if (finite < points.count) others[entry] = not_finite(entry);
    }

    const int64_t rows = batch * centres.count;
    const auto search_rows = [&](int64_t task) {
      Best best(k);
      const int64_t size = trees ? kCentresPerTask : 1;
      for (int64_t row = task * size; row < std::min(rows, (task + 1) * size); ++row) {
        const int64_t entry = points.batch == 1 ? 0 : row / centres.count;
        const Walk<Order> walk{order, centres.get(row / centres.count, row % centres.count), best};
        best.clear();
        if (trees && walk.centre.is_finite()) {
          const PointTree tree(trees, points.count, entry);
          if (tree.size()) walk.visit(tree, tree.all());
          for (const Point& point : others[entry]) walk.offer(point);
        } else {
          for (int64_t i = 0; i < points.count; ++i) walk.offer(points.get(entry, i));
        }
        write(row * k, best.sorted());
      }
    };
    const double each = trees ? kCostPerNeighbour * k : 10 * Workers::kElementCost * points.count;
    workers.run(trees ? ceil_div(rows, kCentresPerTask) : rows, each * rows, search_rows);
  }

 private:
  // SpatialIndex's function gives an empty index. Null means that a plain scan is cheaper.
  int32_t* trees_from(const Tensor& index, std::vector<int32_t>& own) const {
    const int64_t words = points.batch * PointTree::words(points.count);
    if (index.value && index.size()) {
      index.require(index.has_shape({words}), "what SpatialIndex gives for Points");
      return index.data<int32_t>();
    }
    if (batch * centres.count < kCentresWorthATree * points.batch) return nullptr;
    own.resize(words);
    PointTree::build(points, own.data(), workers);
    return own.data();
  }

  // From a finite centre each is at NaN or at infinity, so only the first k of either can count.
  std::vector<Point> not_finite(int64_t entry) const {
    std::vector<Point> found;
    int64_t counts[2] = {0, 0};
    for (int64_t row = 0; row < points.count; ++row) {
      const Point p = points.get(entry, row);
      const bool is_nan = std::isnan(squared_length([&](int axis) { return p.at[axis]; }));
      if (!p.is_finite() && counts[is_nan]++ < k) found.push_back(p);
    }
    return found;
  }
};

void run_nearest(const ort::Call& call, const NearestOrder& order) {
  const Search search(call);
  const bool may_be_of_none = order.form == Form::kReduceMin && search.k == 1;
  if (!may_be_of_none) search.require_enough_points();
  const Tensor distances = call.output(0, {search.batch, search.centres.count, search.k});
  const Tensor indices = call.output(1, {search.batch, search.centres.count, search.k});
  search.run(call.input(3), order, [&](int64_t offset, const std::vector<Key>& keys) {
    for (int64_t i = 0; i < search.k; ++i) {
      const bool found = i < static_cast<int64_t>(keys.size());
      distances.data<float>()[offset + i] = found ? NearestOrder::distance(keys[i]) : kInfinity;
      indices.data<int64_t>()[offset + i] = found ? id_of(keys[i]) : 0;
    }
  });
}

void run_first_within(const ort::Call& call, RadiusOrder order) {
  const Search search(call);
  search.require_enough_points();
  order.radius = call.input(3).scalar<float>();
  const Tensor members = call.output(0, {search.batch, search.centres.count, search.k});
  const Tensor indices = call.output(1, {search.batch, search.centres.count, search.k});
  search.run(call.input(4), order, [&](int64_t offset, const std::vector<Key>& keys) {
    int64_t* member = members.data<int64_t>() + offset;
    int64_t* index = indices.data<int64_t>() + offset;
    const int64_t found = keys.size();
    for (int64_t i = 0; i < found; ++i) member[i] = index[i] = id_of(keys[i]);
    // TopK goes on with the first points outside the radius.
    for (int64_t i = found, row = 0, passed = 0; i < search.k; ++i, ++row) {
      for (; passed < found && member[passed] == row; ++passed) ++row;
      member[i] = search.points.count;
      index[i] = row;
    }
  });
}

constexpr ort::Port kCentres{"Centres", Element::kFloat}, kPoints{"Points", Element::kFloat};
constexpr ort::Port kCount{"K", Element::kInt64};
constexpr ort::Port kIndex{"Index", Element::kInt32, Presence::kOptional};

}  // namespace

ort::Operator spatial_index() {
  return {"SpatialIndex", kProvider, {kPoints}, {Element::kInt32}, [](const ort::Attributes&) {
            return ort::Kernel([](const ort::Call& call) {
              const Points points = points_of(call.input(0));
              const Tensor index = call.output(0, {points.batch * PointTree::words(points.count)});
              PointTree::build(points, index.data<int32_t>(), Workers(call.context()));
            });
          }};
}

ort::Operator nearest() {
  return {"Nearest",
          kProvider,
          {kCentres, kPoints, kCount, kIndex},
          {Element::kFloat, Element::kInt64},
          [](const ort::Attributes& attributes) -> ort::Kernel {
            const int64_t form = attributes.integer("form", 0);
            if (form < 0 || form > 3) throw std::invalid_argument("form must be from 0 to 3");
            const NearestOrder order{static_cast<Form>(form), attributes.integer("root", 0) != 0};
            return [order](const ort::Call& call) { run_nearest(call, order); };
          }};
}

ort::Operator first_within() {
  return {"FirstWithin",
          kProvider,
          {kCentres, kPoints, kCount, {"Radius", Element::kFloat}, kIndex},
          {Element::kInt64, Element::kInt64},
          [](const ort::Attributes& attributes) -> ort::Kernel {
            const auto flag = [&](const char* name) { return attributes.integer(name, 0) != 0; };
            const RadiusOrder order{0, flag("root"), flag("strict"), flag("negated")};
            return [order](const ort::Call& call) { run_first_within(call, order); };
          }};
}

}  // namespace ortkv::cpu
