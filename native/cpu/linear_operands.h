// What Linear and IntegerLinear share: every operand but the weights.
#pragma once

#include "cpu/kernels.h"
#include "cpu/workers.h"

namespace ortkv::cpu {

inline Activation activation_of(const ort::Attributes& attributes) {
  const int64_t activation = attributes.integer("activation", 0);
  if (activation < 0 || activation > static_cast<int>(Activation::kSilu)) {
    throw std::invalid_argument("unknown activation " + std::to_string(activation));
  }
  return static_cast<Activation>(activation);
}

// Checks the bias, factor and residual, which are the inputs from `bias_port` on, makes Y, and
// points a layer that has its k and n at them. False if Y is empty.
inline bool bind_operands(const ort::Call& call, const ort::Tensor& x, size_t bias_port,
                          Linear& layer) {
  const ort::Tensor bias = call.input(bias_port), factor = call.input(bias_port + 1);
  const ort::Tensor residual = call.input(bias_port + 2);
  if (bias.value) bias.require(bias.has_shape({layer.n}), "[N]");
  auto shape = x.shape;
  shape[x.rank - 1] = layer.n;
  for (const ort::Tensor* same : {&factor, &residual}) {
    if (same->value) same->require(same->rank == x.rank && same->shape == shape, "that of Y");
  }
  const ort::Tensor y = call.output(0, shape.data(), x.rank);
  if (y.size() == 0) return false;
  layer.rows = y.size() / layer.n;
  layer.x = x.data<float>();
  layer.bias = bias.data<float>();
  layer.factor = factor.data<float>();
  layer.residual = residual.data<float>();
  layer.y = y.data<float>();
  return true;
}

inline double cost_of(const Linear& layer) {
  return (layer.rows + Workers::kElementCost) * layer.k * layer.n;
}

}  // namespace ortkv::cpu
