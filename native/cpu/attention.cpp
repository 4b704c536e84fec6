// CachedAttention: queries against a cache and then this call's keys, with no score matrix.
// CausalAttention is the same with one more input, which makes a mask for each row needless.
// CappedAttention is that with a soft cap on its scores, and IntegerAttention with its products in
// 8 or 16 bits.
#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/integer_attention.h"
#include "cpu/operators.h"
#include "cpu/workers.h"

namespace ortkv::cpu {
namespace {

using ort::Element;
using ort::Tensor;

// With fewer tiles than this, long keys are cut into spans so that every thread has work.
constexpr int64_t kEnoughTasks = 24;
constexpr int64_t kFewestBlocksInSpan = 4;
// Small tiles are taken several to a task, until it has about this many pairs of a row and a key.
constexpr int64_t kPairsInTask = 1 << 14;
// With fewer rows to a key head, rounding its keys and values would cost more than it saves.
constexpr int64_t kFewestIntegerRows = 64;

struct KeySource {
  KeyRun first_head;
  int64_t key_batch_stride, key_head_stride, value_batch_stride, value_head_stride;  // Bytes.

  KeyRun of(int64_t batch, int64_t head) const {
    KeyRun run = first_head;
    if (run.count == 0) return run;
    run.keys += batch * key_batch_stride + head * key_head_stride;
    run.values += batch * value_batch_stride + head * value_head_stride;
    return run;
  }
};

// A bias, or which scores are shown.
template <class T>
struct Mask {
  const T* entries;
  int64_t strides[4];  // Batch, head, token, key.
  int64_t sharers = 1;  // Heads that take one of its own.

  const T* row(int64_t batch, int64_t head, int64_t token) const {
    if (!entries) return nullptr;
    if (sharers > 1) head /= sharers;
    return entries + batch * strides[0] + head * strides[1] + token * strides[2];
  }
};

struct Attention {
  int64_t batch, tokens, heads, kv_heads, d, dv;
  float scale, cap;
  const float* q;
  float* y;
  KeySource sources[2];
  Mask<float> bias;
  Mask<bool> shown;
  const int64_t* last;  // Of the keys that each token sees. The masks then have no token stride.
  Blind blind;

  bool batch_shares_keys() const {
    return std::none_of(sources, sources + 2, [](const KeySource& source) {
      return source.key_batch_stride || source.value_batch_stride;
    });
  }

  int64_t keys() const { return sources[0].first_head.count + sources[1].first_head.count; }

  int64_t blocks() const {
    return ceil_div(sources[0].first_head.count, kKeyBlock) +
           ceil_div(sources[1].first_head.count, kKeyBlock);
  }

  // Says in `tile` where a head's keys are, and that it takes one of `spans` shares of them.
  void aim(AttentionTile& tile, int64_t entry, int64_t kv_head, int64_t span, int64_t spans) const {
    tile.d = d;
    tile.dv = dv;
    for (int run = 0; run < 2; ++run) tile.runs[run] = sources[run].of(entry, kv_head);
    tile.first_block = blocks() * span / spans;
    tile.end_block = blocks() * (span + 1) / spans;
  }
};

// Every head's keys and values in integers, for the length of one call.
class RoundedHeads {
 public:
  RoundedHeads(const Attention& a, const IntegerAttention& kernels, const Workers& workers)
      : kernels_(kernels), heads_((a.batch_shares_keys() ? 1 : a.batch) * a.kv_heads) {
    const int64_t count = heads_.size(), means = ceil_div(a.d + a.dv, kMaxLanes) * kMaxLanes;
    const int64_t size = means + a.blocks() * kernels.block_size(a.d, a.dv);
    const double cost = Workers::kElementCost * count * a.blocks() * kKeyBlock * (a.d + a.dv);
    memory_ = Scratch(count * size);
    const auto keys_of = [&](int64_t head, int64_t span, int64_t spans) {
      AttentionTile tile;
      a.aim(tile, head / a.kv_heads, head % a.kv_heads, span, spans);
      return tile;
    };
    workers.run(count, cost, [&](int64_t head) {
      heads_[head].means = memory_.data() + head * size;
      heads_[head].blocks = heads_[head].means + means;
      kernels.find_means(keys_of(head, 0, 1), heads_[head]);
    });
    const int64_t spans = ceil_div(a.blocks(), kFewestBlocksInSpan);
    workers.run(count * spans, cost, [&](int64_t task) {
      const RoundedHead& head = heads_[task / spans];
      if (head.finite) kernels.round_blocks(keys_of(task / spans, task % spans, spans), head);
    });
  }

  // False if the tile has numbers that are not finite. `index` counts through the batch's heads.
  bool attend(const AttentionTile& tile, int64_t index) const {
    const RoundedHead& head = heads_[index % heads_.size()];
    return head.finite && kernels_.attend(tile, head);
  }

 private:
  const IntegerAttention& kernels_;
  std::vector<RoundedHead> heads_;
  Scratch memory_;
};

// The heads that share a key head become rows of one tile, so that they share one read of it.
class Tiling {
 public:
  Tiling(const Attention& attention, const FloatAttention& kernels)
      : a_(attention), kernels_(kernels), keys_(a_.keys()) {
    const bool bias_by_head = a_.bias.strides[1] && !a_.bias.strides[2] && a_.bias.sharers == 1;
    // A bias that all the rows of a tile share is nearly free, so full tiles keep to one head.
    group_ = bias_by_head && a_.tokens >= kMaxPanel ? 1 : a_.heads / a_.kv_heads;
    tiles_per_head_ = ceil_div(a_.tokens * group_, kMaxPanel);
    tiles_ = a_.batch * (a_.heads / group_) * tiles_per_head_;
    spans_ =
        std::clamp<int64_t>(a_.blocks() / kFewestBlocksInSpan, 1, ceil_div(kEnoughTasks, tiles_));
  }

  void run(const Workers& workers, const IntegerAttention* integers) {
    const int64_t rows = a_.batch * a_.tokens * a_.heads;
    if (keys_ == 0) return void(std::fill_n(a_.y, rows * a_.dv, 0.0f));
    if (integers && !a_.shown.entries && a_.tokens * a_.heads >= kFewestIntegerRows * a_.kv_heads) {
      rounded_ = std::make_unique<RoundedHeads>(a_, *integers, workers);
    }
    if (spans_ > 1) {
      span_sums_ = Scratch(rows * spans_ * a_.dv);
      span_states_.resize(rows * spans_);
    }
    const double reads = Workers::kElementCost * static_cast<double>(tiles_);
    const double cost = (rows + reads) * static_cast<double>(keys_) * (a_.d + a_.dv);
    const int64_t pieces = tiles_ * spans_;
    const int64_t per_task =
        std::clamp<int64_t>(kPairsInTask / kMaxPanel / keys_, 1, ceil_div(pieces, kEnoughTasks));
    workers.run(ceil_div(pieces, per_task), cost, [&](int64_t task) {
      const Scratch scratch(attention_scratch(a_.d, a_.dv));
      const int64_t end = std::min(pieces, (task + 1) * per_task);
      for (int64_t piece = task * per_task; piece < end; ++piece) {
        attend(piece / spans_, piece % spans_, scratch.data());
      }
    });
    if (spans_ == 1) return;
    for (int64_t row = 0; row < rows; ++row) join_spans(row);
  }

 private:
  void attend(int64_t index, int64_t span, float* scratch) {
    const int64_t first = index % tiles_per_head_ * kMaxPanel;
    const int64_t first_head = index / tiles_per_head_ * group_ % a_.heads;
    const int64_t batch = index / tiles_per_head_ * group_ / a_.heads;
    const int64_t kv_head = first_head / (a_.heads / a_.kv_heads);
    Softmax states[kMaxPanel];
    int64_t rows[kMaxPanel];

    AttentionTile tile;
    tile.rows = static_cast<int>(std::min<int64_t>(kMaxPanel, a_.tokens * group_ - first));
    tile.scale = a_.scale;
    tile.cap = a_.cap;
    a_.aim(tile, batch, kv_head, span, spans_);
    tile.bias_stride = a_.bias.strides[3];
    tile.shown_stride = a_.shown.strides[3];
    tile.later = a_.last ? keys_ : 0;
    tile.blind = a_.blind;
    tile.partial = spans_ > 1 ? states : nullptr;
    tile.scratch = scratch;
    int64_t token = first / group_, head = first_head + first % group_;
    for (int r = 0; r < tile.rows; ++r) {
      rows[r] = (batch * a_.tokens + token) * a_.heads + head;
      tile.queries[r] = a_.q + rows[r] * a_.d;
      tile.outputs[r] = (spans_ > 1 ? span_sums_.data() : a_.y) + (rows[r] * spans_ + span) * a_.dv;
      tile.bias[r] = a_.bias.row(batch, head, token);
      tile.shown[r] = a_.shown.row(batch, head, token);
      if (a_.last) tile.seen[r] = std::clamp<int64_t>(a_.last[token], -1, keys_ - 1) + 1;
      if (++head == first_head + group_) head = first_head, ++token;
    }
    const auto is_first = [&](const float* bias) { return bias == tile.bias[0]; };
    tile.bias_by_key = tile.bias_stride && std::all_of(tile.bias, tile.bias + tile.rows, is_first);
    if (!rounded_ || !rounded_->attend(tile, batch * a_.kv_heads + kv_head)) kernels_.attend(tile);
    if (spans_ == 1) return;
    for (int r = 0; r < tile.rows; ++r) span_states_[rows[r] * spans_ + span] = states[r];
  }

  void join_spans(int64_t row) const {
    const Softmax* states = &span_states_[row * spans_];
    float peak = states[0].peak, total = 0, weights[kEnoughTasks];
    for (int64_t span = 1; span < spans_; ++span) peak = std::max(peak, states[span].peak);
    for (int64_t span = 0; span < spans_; ++span) {
      weights[span] = std::exp(states[span].peak - peak);
      total += weights[span] * states[span].total;
    }
    float* y = a_.y + row * a_.dv;
    std::fill_n(y, a_.dv, 0.0f);
    if (gives_zeros(a_.blind, total)) return;
    for (int64_t span = 0; span < spans_; ++span) {
      const float* sums = span_sums_.data() + (row * spans_ + span) * a_.dv;
      const float share = weights[span] / total;
      for (int64_t f = 0; f < a_.dv; ++f) y[f] += share * sums[f];
    }
  }

  const Attention& a_;
  const FloatAttention& kernels_;
  int64_t keys_, group_, tiles_per_head_, tiles_, spans_;
  std::unique_ptr<RoundedHeads> rounded_;
  Scratch span_sums_;
  std::vector<Softmax> span_states_;
};

Storage storage_of(const Tensor& x) {
  if (x.element == Element::kFloat) return Storage::kFloats;
  if (x.element == Element::kHalf) return Storage::kHalves;
  if (x.element == Element::kInt8) return Storage::kBytes;
  throw std::invalid_argument(std::string(x.name) + " must be float32, float16 or int8");
}

// Of the numbers that a row stands for.
int64_t width_of(const Tensor& x) { return x.shape[3] - row_bytes(storage_of(x), 0); }

KeySource rows_of(const Tensor& k, const Tensor& v, int64_t count) {
  const Storage storage = storage_of(k);
  if (storage_of(v) != storage) throw std::invalid_argument("K and V must have one type");
  const int64_t size = row_bytes(storage, 1) - row_bytes(storage, 0);
  return {{k.data<char>(), v.data<char>(), count, storage},
          k.broadcast_stride(0) * size,
          k.broadcast_stride(1) * size,
          v.broadcast_stride(0) * size,
          v.broadcast_stride(1) * size};
}

void check_keys(const Attention& a, const Tensor& k, const Tensor& v) {
  const auto fits = [&](const Tensor& x, int64_t width) {
    return x.has_shape({x.shape[0] == 1 ? 1 : a.batch, a.kv_heads, k.shape[2], x.shape[3]}) &&
           width_of(x) == width && width >= 0;
  };
  k.require(fits(k, a.d), "[B or 1, Hk, rows, D] with Q's B and D and K's Hk");
  v.require(fits(v, a.dv), "[B or 1, Hk, rows, Dv] with Q's B, V's Dv and its keys' Hk and rows");
}

template <class T>
Mask<T> read_mask(const Attention& a, const Tensor& given, bool causal) {
  Mask<T> mask{};
  if (!given.value) return mask;
  if (causal) {
    if (given.shape[1] == a.kv_heads && a.heads) mask.sharers = a.heads / a.kv_heads;
    given.require(given.broadcasts_to({a.batch, a.heads / mask.sharers, 2, a.keys()}) &&
                      given.has_shape({given.shape[0], given.shape[1], 2, a.keys()}),
                  "[B or 1, H or Hk or 1, 2, length + Ln]");
  } else {
    given.require(given.broadcasts_to({a.batch, a.heads, a.tokens, a.keys()}),
                  "rank 4, broadcastable to [B, H, Lq, length + Ln]");
  }
  mask.entries = given.data<T>();
  for (size_t axis = 0; axis < 4; ++axis) mask.strides[axis] = given.broadcast_stride(axis);
  if (causal) mask.strides[2] = 0, mask.strides[3] = 1;
  return mask;
}

// Points the attention at a float32 copy of its cache's rows in use, and returns the memory.
Scratch widen_cache(Attention& a, const FloatAttention& kernels, const Workers& workers) {
  const KeySource stored = a.sources[0];
  const int64_t count = stored.first_head.count, size = count * (a.d + a.dv);
  const bool shared = !stored.key_batch_stride && !stored.value_batch_stride;
  const int64_t heads = (shared ? 1 : a.batch) * a.kv_heads;
  Scratch memory(heads * size);
  workers.run(heads, Workers::kElementCost * heads * size, [&](int64_t head) {
    const KeyRun run = stored.of(head / a.kv_heads, head % a.kv_heads);
    kernels.widen(run.keys, run.storage, count, a.d, memory.data() + head * size);
    kernels.widen(run.values, run.storage, count, a.dv, memory.data() + head * size + count * a.d);
  });
  const char* const keys = reinterpret_cast<const char*>(memory.data());
  const int64_t by_head = size * sizeof(float), by_batch = shared ? 0 : a.kv_heads * by_head;
  const KeyRun first_head{keys, keys + count * a.d * sizeof(float), count, Storage::kFloats};
  a.sources[0] = {first_head, by_batch, by_head, by_batch, by_head};
  return memory;
}

// Where the whole batch reads the same keys and bias, its rows can fill tiles together.
void fold_batch(Attention& a) {
  if (!a.batch_shares_keys() || a.last) return;
  if (a.bias.strides[0] || a.bias.strides[2] || a.shown.strides[0] || a.shown.strides[2]) return;
  a.tokens *= a.batch;
  a.batch = 1;
}

void run_attention(const ort::Call& call, const FloatAttention& kernels,
                   const IntegerAttention* integers, float scale, float cap, Blind blind,
                   bool has_last) {
  const Tensor q = call.input(0), k = call.input(1), v = call.input(2), bias = call.input(3);
  const Tensor k_new = call.input(4), v_new = call.input(5), length = call.input(6);
  q.require(q.rank == 4, "[B, Lq, H, D]");
  k.require(k.rank == 4 && (k.shape[1] ? q.shape[2] % k.shape[1] : q.shape[2]) == 0,
            "[B or 1, Hk, C, D] with Hk dividing Q's H");
  Attention a{};
  a.batch = q.shape[0];
  a.tokens = q.shape[1];
  a.heads = q.shape[2];
  a.d = q.shape[3];
  a.kv_heads = k.shape[1];
  a.dv = width_of(v);
  a.scale = scale;
  a.cap = cap;
  a.q = q.data<float>();

  check_keys(a, k, v);
  const int64_t used = length.value ? length.scalar<int64_t>() : k.shape[2];
  if (used < 0 || used > k.shape[2]) {
    throw std::invalid_argument("length is " + std::to_string(used) + ", expected 0 to " +
                                std::to_string(k.shape[2]) + ", the rows of K and V");
  }
  a.sources[0] = rows_of(k, v, used);
  if (k_new.value || v_new.value) {
    if (!k_new.value || !v_new.value) throw std::invalid_argument("K_new and V_new come together");
    check_keys(a, k_new, v_new);
    a.sources[1] = rows_of(k_new, v_new, k_new.shape[2]);
  }
  const Tensor last = has_last ? call.input(8) : Tensor();
  if (last.value) last.require(last.has_shape({a.tokens}) && bias.value, "[Lq], and a bias");
  a.last = last.data<int64_t>();
  a.bias = read_mask<float>(a, bias, last.value);
  a.shown = read_mask<bool>(a, call.input(7), last.value);
  a.blind = blind == Blind::kZeros && !bias.value ? Blind::kNan : blind;
  const Tensor y = call.output(0, {a.batch, a.tokens, a.heads, a.dv});
  if (y.size() == 0) return;

  a.y = y.data<float>();
  fold_batch(a);
  const Workers workers(call.context());
  const bool many_rows = a.tokens * a.heads > kMostNarrowRows * a.kv_heads;
  const Scratch wide =
      many_rows && k.element != Element::kFloat ? widen_cache(a, kernels, workers) : Scratch();
  Tiling(a, kernels).run(workers, integers);
}

ort::Kernel make_kernel(const ort::Attributes& attributes, const IntegerAttention* integers,
                        bool has_last, float cap = 0) {
  const int64_t blind = attributes.integer("blind", 0);
  if (blind < 0 || blind > 2) throw std::invalid_argument("blind must be 0, 1 or 2");
  return [&kernels = ORTKV_FLOAT_TABLE(float_attention), integers, cap, blind, has_last,
          scale = attributes.required_float("scale")](const ort::Call& call) {
    run_attention(call, kernels, integers, scale, cap, static_cast<Blind>(blind), has_last);
  };
}

}  // namespace

ort::Operator cached_attention() {
  constexpr auto kOptional = ort::Presence::kOptional;
  return {"CachedAttention",
          kProvider,
          {{"Q", Element::kFloat},
           {"K", Element::kAny},
           {"V", Element::kAny},
           {"bias", Element::kFloat, kOptional},
           {"K_new", Element::kFloat, kOptional},
           {"V_new", Element::kFloat, kOptional},
           {"length", Element::kInt64, kOptional},
           {"shown", Element::kBool, kOptional}},
          {Element::kFloat},
          [](const ort::Attributes& attributes) { return make_kernel(attributes, nullptr, false); }};
}

ort::Operator causal_attention() {
  ort::Operator op = cached_attention();
  op.name = "CausalAttention";
  op.inputs.push_back({"last", Element::kInt64, ort::Presence::kOptional});
  op.make_kernel = [](const ort::Attributes& given) { return make_kernel(given, nullptr, true); };
  return op;
}

ort::Operator capped_attention() {
  ort::Operator op = causal_attention();
  op.name = "CappedAttention";
  op.make_kernel = [](const ort::Attributes& attributes) {
    const float cap = attributes.required_float("cap");
    if (!std::isnormal(cap) || cap < 0) throw std::invalid_argument("cap must be positive");
    return make_kernel(attributes, nullptr, true, cap);
  };
  return op;
}

ort::Operator integer_attention() {
  ort::Operator op = causal_attention();
  op.name = "IntegerAttention";
  op.make_kernel = [](const ort::Attributes& attributes) {
    const int64_t bits = attributes.integer("bits", 0);
    if (bits != 8 && bits != 16) throw std::invalid_argument("bits must be 8 or 16");
    const IntegerAttentionKernels& kernels = ORTKV_INTEGER_TABLE(attention);
    return make_kernel(attributes, bits == 8 ? &kernels.int8 : &kernels.int16, true);
  };
  return op;
}

}  // namespace ortkv::cpu
