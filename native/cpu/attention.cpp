// PackedAttention and AppendAttention: both describe their keys as runs, and share the tiling.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/operators.h"
#include "cpu/workers.h"

namespace ortkv::cpu {
namespace {

using ort::Element;
using ort::Tensor;

// With fewer tiles than this, long keys are cut into spans so that every thread has work.
constexpr int64_t kEnoughTasks = 24;
constexpr int64_t kFewestBlocksInSpan = 4;

struct KeySource {
  KeyRun first_head;
  int64_t key_batch_stride, key_head_stride, value_batch_stride, value_head_stride;

  KeyRun of(int64_t batch, int64_t head) const {
    KeyRun run = first_head;
    if (run.count == 0) return run;
    run.keys += batch * key_batch_stride + head * key_head_stride;
    run.values += batch * value_batch_stride + head * value_head_stride;
    return run;
  }
};

struct Attention {
  int64_t batch, tokens, heads, kv_heads, d, dv;
  float scale, if_all_hidden;
  const float* q;
  float* y;
  KeySource sources[2];
  const float* bias;
  int64_t bias_strides[4];  // Batch, head, token, key.
};

// The heads that share a key head become rows of one tile, so that they share one read of it.
class Tiling {
 public:
  Tiling(const Attention& attention, const Kernels& kernels) : a_(attention), kernels_(kernels) {
    for (const KeySource& source : a_.sources) {
      keys_ += source.first_head.count;
      blocks_ += ceil_div(source.first_head.count, kKeyBlock);
    }
    group_ = a_.heads / a_.kv_heads;
    tiles_per_head_ = ceil_div(a_.tokens * group_, kernels.panel);
    tiles_ = a_.batch * a_.kv_heads * tiles_per_head_;
    spans_ = std::clamp<int64_t>(blocks_ / kFewestBlocksInSpan, 1, ceil_div(kEnoughTasks, tiles_));
  }

  void run(const Workers& workers) {
    const int64_t rows = a_.batch * a_.tokens * a_.heads;
    if (keys_ == 0) return void(std::fill_n(a_.y, rows * a_.dv, 0.0f));
    if (spans_ > 1) {
      span_sums_ = Scratch(rows * spans_ * a_.dv);
      span_states_.resize(rows * spans_);
    }
    const double reads = Workers::kElementCost * static_cast<double>(tiles_);
    const double cost = (rows + reads) * static_cast<double>(keys_) * (a_.d + a_.dv);
    workers.run(tiles_ * spans_, cost, [&](int64_t task) { attend(task / spans_, task % spans_); });
    if (spans_ == 1) return;
    for (int64_t row = 0; row < rows; ++row) join_spans(row);
  }

 private:
  void attend(int64_t index, int64_t span) {
    const int64_t first = index % tiles_per_head_ * kernels_.panel;
    const int64_t kv_head = index / tiles_per_head_ % a_.kv_heads;
    const int64_t batch = index / tiles_per_head_ / a_.kv_heads;
    const Scratch scratch(attention_scratch(a_.d, a_.dv));
    Softmax states[kMaxPanel];
    int64_t rows[kMaxPanel];

    AttentionTile tile;
    tile.rows = static_cast<int>(std::min<int64_t>(kernels_.panel, a_.tokens * group_ - first));
    tile.d = a_.d;
    tile.dv = a_.dv;
    tile.scale = a_.scale;
    for (int run = 0; run < 2; ++run) tile.runs[run] = a_.sources[run].of(batch, kv_head);
    tile.first_block = blocks_ * span / spans_;
    tile.end_block = blocks_ * (span + 1) / spans_;
    tile.bias_stride = a_.bias_strides[3];
    tile.partial = spans_ > 1 ? states : nullptr;
    tile.if_all_hidden = a_.if_all_hidden;
    tile.scratch = scratch.data();
    for (int r = 0; r < tile.rows; ++r) {
      const int64_t token = (first + r) / group_, head = kv_head * group_ + (first + r) % group_;
      const int64_t* strides = a_.bias_strides;
      rows[r] = (batch * a_.tokens + token) * a_.heads + head;
      tile.queries[r] = a_.q + rows[r] * a_.d;
      tile.outputs[r] = (spans_ > 1 ? span_sums_.data() : a_.y) + (rows[r] * spans_ + span) * a_.dv;
      tile.bias[r] =
          a_.bias ? a_.bias + batch * strides[0] + head * strides[1] + token * strides[2] : nullptr;
    }
    kernels_.attend(tile);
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
    std::fill_n(y, a_.dv, total == 0 ? a_.if_all_hidden : 0.0f);
    if (total == 0) return;
    for (int64_t span = 0; span < spans_; ++span) {
      const float* sums = span_sums_.data() + (row * spans_ + span) * a_.dv;
      const float share = weights[span] / total;
      for (int64_t f = 0; f < a_.dv; ++f) y[f] += share * sums[f];
    }
  }

  const Attention& a_;
  const Kernels& kernels_;
  int64_t keys_ = 0, blocks_ = 0, group_, tiles_per_head_, tiles_, spans_;
  Scratch span_sums_;
  std::vector<Softmax> span_states_;
};

Attention from_queries(const Tensor& q, const Tensor& values, int64_t kv_heads, float scale) {
  q.require(q.rank == 4, "[B, Lq, H, D]");
  q.require(kv_heads > 0 && q.shape[2] % kv_heads == 0, "H to be a multiple of the keys' heads");
  Attention a{};
  a.batch = q.shape[0];
  a.tokens = q.shape[1];
  a.heads = q.shape[2];
  a.d = q.shape[3];
  a.kv_heads = kv_heads;
  a.dv = values.shape[3];
  a.scale = scale;
  a.q = q.data<float>();
  return a;
}

void run_packed(const ort::Call& call, const Kernels& kernels, float scale) {
  const Tensor q = call.input(0), k = call.input(1), v = call.input(2);
  v.require(v.rank == 4, "[B or 1, Hk, Lk, Dv]");
  Attention a = from_queries(q, v, v.shape[1], scale);
  const int64_t kv_batch = v.shape[0], keys = v.shape[2], panel_rows = k.shape[3];
  v.require(kv_batch == a.batch || kv_batch == 1, "[B or 1, Hk, Lk, Dv] with Q's B");
  k.require(k.has_shape({kv_batch, a.kv_heads, ceil_div(keys, kKeyBlock), panel_rows, kKeyBlock}) &&
                (panel_rows == a.d || panel_rows == a.d + 1),
            "[Bk, Hk, ceil(Lk / 64), D or D + 1, 64] with V's Bk, Hk and Lk and Q's D");
  const Tensor y = call.output(0, {a.batch, a.tokens, a.heads, a.dv});
  if (y.size() == 0) return;

  a.y = y.data<float>();
  a.if_all_hidden = std::numeric_limits<float>::quiet_NaN();  // As Softmax gives.
  a.sources[0] = {{k.data<float>(), v.data<float>(), keys, panel_rows * kKeyBlock, 1, kKeyBlock,
                   a.dv, panel_rows > a.d},
                  k.broadcast_stride(0),
                  k.broadcast_stride(1),
                  v.broadcast_stride(0),
                  v.broadcast_stride(1)};
  if (kv_batch == 1) {  // The whole batch reads the same keys, so its rows can fill tiles together.
    a.tokens *= a.batch;
    a.batch = 1;
  }
  Tiling(a, kernels).run(Workers(call.context()));
}

// `count` rows along `token_axis` of rank-4 keys and values.
KeySource rows_of(const Tensor& k, const Tensor& v, int64_t count, size_t token_axis,
                  size_t head_axis) {
  const int64_t stride = k.broadcast_stride(token_axis);
  return {{k.data<float>(), v.data<float>(), count, kKeyBlock * stride, stride, 1,
           v.broadcast_stride(token_axis), false},
          k.broadcast_stride(0),
          k.broadcast_stride(head_axis),
          v.broadcast_stride(0),
          v.broadcast_stride(head_axis)};
}

void run_append(const ort::Call& call, const Kernels& kernels, float scale) {
  const Tensor q = call.input(0), k_new = call.input(1), v_new = call.input(2);
  const Tensor k_past = call.input(3), v_past = call.input(4), bias = call.input(6);
  const int64_t past = call.input(5).scalar<int64_t>();
  v_new.require(v_new.rank == 4, "[B, Lq', Hk, Dv]");
  Attention a = from_queries(q, v_new, v_new.shape[2], scale);
  const int64_t fresh = v_new.shape[1];
  v_new.require(v_new.shape[0] == a.batch, "[B, Lq', Hk, Dv] with Q's B");
  k_new.require(k_new.has_shape({a.batch, fresh, a.kv_heads, a.d}),
                "[B, Lq', Hk, D] with Q's B and D and V_new's Lq' and Hk");
  k_past.require(k_past.has_shape({a.batch, a.kv_heads, k_past.shape[2], a.d}),
                 "[B, Hk, C, D] with K_new's B, Hk and D");
  v_past.require(v_past.has_shape({a.batch, a.kv_heads, v_past.shape[2], a.dv}),
                 "[B, Hk, C, Dv] with V_new's B, Hk and Dv");
  const int64_t capacity = std::min(k_past.shape[2], v_past.shape[2]);
  if (past < 0 || past > capacity) {
    throw std::invalid_argument("past_length is " + std::to_string(past) + ", expected 0 to " +
                                std::to_string(capacity) + ", the rows of K_past and V_past");
  }
  if (bias.value) {
    bias.require(bias.broadcasts_to({a.batch, a.heads, a.tokens, past + fresh}),
                 "rank 4, broadcastable to [B, H, Lq, past_length + Lq']");
    a.bias = bias.data<float>();
    for (size_t axis = 0; axis < 4; ++axis) a.bias_strides[axis] = bias.broadcast_stride(axis);
  }
  const Tensor y = call.output(0, {a.batch, a.tokens, a.heads, a.dv});
  if (y.size() == 0) return;

  a.y = y.data<float>();
  a.if_all_hidden = 0;
  a.sources[0] = rows_of(k_past, v_past, past, 2, 1);
  a.sources[1] = rows_of(k_new, v_new, fresh, 1, 2);
  Tiling(a, kernels).run(Workers(call.context()));
}

template <void (*run)(const ort::Call&, const Kernels&, float)>
ort::Kernel with_scale(const ort::Attributes& attributes) {
  return [&kernels = choose_kernels(), scale = attributes.required_float("scale")](
             const ort::Call& call) { run(call, kernels, scale); };
}

}  // namespace

ort::Operator packed_attention() {
  return {"PackedAttention",
          kProvider,
          {{"Q", Element::kFloat}, {"Kp", Element::kFloat}, {"V", Element::kFloat}},
          {Element::kFloat},
          with_scale<run_packed>};
}

ort::Operator append_attention() {
  return {"AppendAttention",
          kProvider,
          {{"Q", Element::kFloat},
           {"K_new", Element::kFloat},
           {"V_new", Element::kFloat},
           {"K_past", Element::kFloat},
           {"V_past", Element::kFloat},
           {"past_length", Element::kInt64},
           {"bias", Element::kFloat, ort::Presence::kOptional}},
          {Element::kFloat},
          with_scale<run_append>};
}

}  // namespace ortkv::cpu
