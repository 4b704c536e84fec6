// Norm: a layer or RMS norm, with the residual's addition before it. NormAndSum returns that too.
#include "cpu/norm.h"

#include <algorithm>

#include "cpu/dispatch.h"
#include "cpu/operators.h"
#include "cpu/workers.h"

namespace ortkv::cpu {
namespace {

using ort::Element;
using ort::Tensor;

constexpr int64_t kRowsPerTask = 32;

void run_norm(const ort::Call& call, NormKernel kernel, Norm norm, bool returns_sum) {
  const Tensor x = call.input(0), gain = call.input(1), shift = call.input(2);
  const Tensor residual = call.input(3);
  x.require(x.rank > 0, "[..., N]");
  norm.width = x.shape[x.rank - 1];
  gain.require(gain.has_shape({norm.width}), "[N]");
  if (shift.value) shift.require(shift.has_shape({norm.width}), "[N]");
  if (residual.value || returns_sum) {
    residual.require(residual.rank == x.rank && residual.shape == x.shape, "that of X");
  }
  const Tensor y = call.output(0, x.shape.data(), x.rank);
  const Tensor sum = returns_sum ? call.output(1, x.shape.data(), x.rank) : y;
  if (y.size() == 0) return;

  norm.x = x.data<float>();
  norm.residual = residual.data<float>();
  norm.gain = gain.data<float>();
  norm.shift = shift.data<float>();
  norm.sum = sum.data<float>();
  norm.y = y.data<float>();
  const int64_t rows = y.size() / norm.width;
  Workers(call.context())
      .run(ceil_div(rows, kRowsPerTask), 2 * Workers::kElementCost * y.size(), [&](int64_t task) {
        kernel(norm, task * kRowsPerTask, std::min(rows, (task + 1) * kRowsPerTask));
      });
}

template <bool ReturnsSum>
ort::Operator make_operator(const char* name) {
  return {name,
          kProvider,
          {{"X", Element::kFloat},
           {"gain", Element::kFloat},
           {"shift", Element::kFloat, ort::Presence::kOptional},
           {"residual", Element::kFloat, ort::Presence::kOptional}},
          std::vector(1 + ReturnsSum, Element::kFloat),
          [](const ort::Attributes& attributes) -> ort::Kernel {
            Norm norm{};
            norm.epsilon = attributes.required_float("epsilon");
            norm.centred = attributes.integer("centred", 0) != 0;
            return [kernel = ORTKV_FLOAT_TABLE(norm), norm](const ort::Call& call) {
              run_norm(call, kernel, norm, ReturnsSum);
            };
          }};
}

}  // namespace

ort::Operator norm() { return make_operator<false>("Norm"); }
ort::Operator norm_and_sum() { return make_operator<true>("NormAndSum"); }

}  // namespace ortkv::cpu
