// Linear: X times packed weights, plus a bias, and optionally GELU.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/operators.h"
#include "cpu/workers.h"

namespace ortkv::cpu {
namespace {

using ort::Element;
using ort::Tensor;

constexpr int64_t kRowsPerTask = 96;
constexpr int64_t kEnoughTasks = 32;  // With fewer blocks of rows, the columns are divided too.

void run_linear(const ort::Call& call, const Kernels& kernels, bool gelu) {
  const Tensor x = call.input(0), weights = call.input(1), bias = call.input(2);
  x.require(x.rank >= 1, "[..., K]");
  bias.require(bias.rank == 1, "[N]");
  const int64_t k = x.shape[x.rank - 1], n = bias.shape[0], panels = ceil_div(n, kWeightPanel);
  weights.require(weights.has_shape({panels, k, kWeightPanel}),
                  "[ceil(N / 64), K, 64] with X's K and the bias's N");
  auto shape = x.shape;
  shape[x.rank - 1] = n;
  const Tensor y = call.output(0, shape.data(), x.rank);
  if (y.size() == 0) return;

  const int64_t rows = y.size() / n, row_blocks = ceil_div(rows, kRowsPerTask);
  const int64_t parts = std::min(panels, ceil_div(kEnoughTasks, row_blocks));
  const double cost = (rows + Workers::kElementCost) * k * n;
  Workers(call.context()).run(row_blocks * parts, cost, [&](int64_t task) {
    const int64_t row = task / parts * kRowsPerTask, part = task % parts;
    kernels.linear({x.data<float>() + row * k, weights.data<float>(), bias.data<float>(),
                    y.data<float>() + row * n, std::min(kRowsPerTask, rows - row), k, n,
                    panels * part / parts * kWeightPanel,
                    std::min(n, panels * (part + 1) / parts * kWeightPanel), gelu});
  });
}

}  // namespace

ort::Operator linear() {
  return {"Linear",
          kProvider,
          {{"X", Element::kFloat}, {"Wp", Element::kFloat}, {"bias", Element::kFloat}},
          {Element::kFloat},
          [](const ort::Attributes& attributes) -> ort::Kernel {
            const bool gelu = attributes.integer("gelu", 0) != 0;
            return [&kernels = choose_kernels(), gelu](const ort::Call& call) {
              run_linear(call, kernels, gelu);
            };
          }};
}

}  // namespace ortkv::cpu
