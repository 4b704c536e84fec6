// Linear: activation(X W + bias) * factor + residual, on the weights as they are stored.
#include <algorithm>

#include "cpu/dispatch.h"
#include "cpu/linear_operands.h"
#include "cpu/operators.h"

namespace ortkv::cpu {
namespace {

using ort::Element;
using ort::Tensor;

constexpr int64_t kWeightsInTask = 1 << 15;  // With few rows.
constexpr int64_t kMostSumsOverInputs = 8, kWidestSum = 4096;

void run_many_rows(const Linear& layer, const LinearKernels& kernels, const Workers& workers) {
  const int64_t blocks = ceil_div(layer.rows, kLinearRows);
  const int64_t height = ceil_div(layer.rows, blocks * kLinearRowUnit) * kLinearRowUnit;
  const int64_t across = ceil_div(layer.n, kLinearColumns);
  workers.run(ceil_div(layer.rows, height) * across, cost_of(layer), [&](int64_t task) {
    thread_local const Scratch scratch(kLinearScratch);
    const int64_t row = task / across * height, column = task % across * kLinearColumns;
    const Region region{row, std::min(layer.rows, row + height), column,
                        std::min(layer.n, column + kLinearColumns)};
    kernels.many_rows(layer, region, scratch.data());
  });
}

// Tasks take consecutive weights. Where those are some inputs' rows, each makes a partial sum.
void run_few_rows(const Linear& layer, const Kernels& all, const LinearKernels& kernels,
                  const Workers& workers) {
  const int64_t tasks = std::max<int64_t>(1, layer.k * layer.n / kWeightsInTask);
  const int64_t wanted = layer.transposed ? tasks : ceil_div(layer.n, kWidestSum);
  const int64_t width = ceil_div(layer.n, wanted * kMaxLanes) * kMaxLanes;
  const int64_t across = ceil_div(layer.n, width), size = layer.rows * layer.n;
  const int64_t parts =
      layer.transposed ? 1 : ceil_div(std::min(tasks, kMostSumsOverInputs), across);
  const Scratch partial_sums(parts > 1 ? parts * size : 0);
  float* const sums = parts > 1 ? partial_sums.data() : layer.y;
  workers.run(parts * across, cost_of(layer), [&](int64_t task) {
    const int64_t part = task / across, column = task % across * width;
    const int64_t end = std::min(layer.n, column + width);
    kernels.few_rows(layer, {layer.k * part / parts, layer.k * (part + 1) / parts, column, end},
                     sums + part * size);
    if (parts == 1) all.finish_linear(layer, {0, layer.rows, column, end}, sums + column, layer.n);
  });
  if (parts == 1) return;
  for (int64_t part = 1; part < parts; ++part) {
    for (int64_t i = 0; i < size; ++i) sums[i] += sums[part * size + i];
  }
  all.finish_linear(layer, {0, layer.rows, 0, layer.n}, sums, layer.n);
}

const LinearKernels& for_weights(const Kernels& kernels, const Tensor& weights) {
  if (weights.element == Element::kFloat) return kernels.float_weights;
  if (weights.element == Element::kHalf) return kernels.half_weights;
  if (weights.element == Element::kBFloat) return kernels.bfloat_weights;
  throw std::invalid_argument("W must be float32, float16 or bfloat16");
}

void run_linear(const ort::Call& call, const Kernels& kernels, Linear layer) {
  const Tensor x = call.input(0), weights = call.input(1);
  x.require(x.rank >= 1, "[..., K]");
  layer.k = x.shape[x.rank - 1];
  layer.n = weights.shape[layer.transposed ? 0 : 1];
  weights.require(weights.rank == 2 && weights.shape[layer.transposed ? 1 : 0] == layer.k,
                  "[K, N], or [N, K] if transposed, with X's K");
  layer.weights = weights.bytes;
  const LinearKernels& chosen = for_weights(kernels, weights);
  if (!bind_operands(call, x, 2, layer)) return;
  const Workers workers(call.context());
  if (layer.rows <= kFewRows) return run_few_rows(layer, kernels, chosen, workers);
  run_many_rows(layer, chosen, workers);
}

}  // namespace

ort::Operator linear() {
  constexpr auto kOptional = ort::Presence::kOptional;
  return {"Linear",
          kProvider,
          {{"X", Element::kFloat},
           {"W", Element::kAny},
           {"bias", Element::kFloat, kOptional},
           {"factor", Element::kFloat, kOptional},
           {"residual", Element::kFloat, kOptional}},
          {Element::kFloat},
          [](const ort::Attributes& attributes) -> ort::Kernel {
            Linear layer{};
            layer.activation = activation_of(attributes);
            layer.transposed = attributes.integer("transposed", 0) != 0;
            return [&kernels = choose_kernels(), layer](const ort::Call& call) {
              run_linear(call, kernels, layer);
            };
          }};
}

}  // namespace ortkv::cpu
