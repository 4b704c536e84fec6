// Rotary: rotary position embedding in one pass.
#include <algorithm>

#include "cpu/dispatch.h"
#include "cpu/operators.h"
#include "cpu/workers.h"

namespace ortkv::cpu {
namespace {

using ort::Element;
using ort::Tensor;

constexpr int64_t kTokensPerTask = 64;

void run_rotary(const ort::Call& call, const Kernels& kernels, bool interleaved) {
  const Tensor x = call.input(0), cos = call.input(1), sin = call.input(2);
  x.require(x.rank == 4, "[B, L, H, D]");
  const int64_t batch = x.shape[0], length = x.shape[1], heads = x.shape[2], d = x.shape[3];
  const int64_t rotated = cos.shape[3] == 1 ? sin.shape[3] : cos.shape[3];
  for (const Tensor* table : {&cos, &sin}) {
    table->require(
        table->broadcasts_to({batch, length, heads, rotated}) && rotated % 2 == 0 && rotated <= d,
        "rank 4, broadcastable to X's [B, L, H] and an even R <= D that Cos and Sin share");
  }
  const Tensor y = call.output(0, {batch, length, heads, d});
  if (y.size() == 0) return;

  const int64_t tokens = batch * length;
  const auto rotate_tokens = [&](int64_t task) {
    const int64_t cos_batch = cos.broadcast_stride(0), cos_token = cos.broadcast_stride(1);
    const int64_t sin_batch = sin.broadcast_stride(0), sin_token = sin.broadcast_stride(1);
    RotaryRows rows{};
    rows.heads = heads;
    rows.d = d;
    rows.rotated = rotated;
    rows.cos_head_stride = cos.broadcast_stride(2);
    rows.sin_head_stride = sin.broadcast_stride(2);
    rows.cos_stride = cos.broadcast_stride(3);
    rows.sin_stride = sin.broadcast_stride(3);
    rows.interleaved = interleaved;
    const int64_t end = std::min(tokens, (task + 1) * kTokensPerTask);
    for (int64_t token = task * kTokensPerTask; token < end; ++token) {
      rows.x = x.data<float>() + token * heads * d;
      rows.y = y.data<float>() + token * heads * d;
      rows.cos = cos.data<float>() + token / length * cos_batch + token % length * cos_token;
      rows.sin = sin.data<float>() + token / length * sin_batch + token % length * sin_token;
      kernels.rotate(rows);
    }
  };
  Workers(call.context())
      .run(ceil_div(tokens, kTokensPerTask), 2 * Workers::kElementCost * y.size(), rotate_tokens);
}

}  // namespace

ort::Operator rotary() {
  return {"Rotary",
          kProvider,
          {{"X", Element::kFloat}, {"Cos", Element::kFloat}, {"Sin", Element::kFloat}},
          {Element::kFloat},
          [](const ort::Attributes& attributes) -> ort::Kernel {
            const bool interleaved = attributes.integer("interleaved", 0) != 0;
            return [&kernels = choose_kernels(), interleaved](const ort::Call& call) {
              run_rotary(call, kernels, interleaved);
            };
          }};
}

}  // namespace ortkv::cpu
