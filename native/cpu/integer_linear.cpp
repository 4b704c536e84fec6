// IntegerLinear: Linear on weights that are stored as integers. It rounds X as it runs.
#include "cpu/integer_linear.h"

#include <algorithm>

#include "cpu/dispatch.h"
#include "cpu/linear_operands.h"
#include "cpu/operators.h"

namespace ortkv::cpu {
namespace {

using ort::Element;
using ort::Tensor;

constexpr int64_t kBandRows = 48, kFewestBands = 16;
constexpr int64_t kCachedWords = 1 << 17;  // Of weights, which then stay in a core's own cache.
constexpr int64_t kWordsInTask = 1 << 12;

// For small weights. A task rounds a band of rows and takes it through all the columns.
void run_by_bands(const IntegerLinear& layer, const IntegerProduct& product,
                  const Workers& workers) {
  workers.run(ceil_div(layer.rows, kBandRows), cost_of(layer), [&](int64_t band) {
    const int64_t first = band * kBandRows, end = std::min(layer.rows, first + kBandRows);
    const Scratch rounded(kBandRows * product.row_size(layer));
    product.round_rows(layer, first, end, rounded.data());
    product.multiply(layer, {first, end, 0, layer.n}, rounded.data());
  });
}

// All of X is rounded first. A task then takes many rows through a few columns.
void run_by_panels(const IntegerLinear& layer, const IntegerProduct& product,
                   const Workers& workers) {
  const int64_t size = product.row_size(layer);
  const Scratch rounded(layer.rows * size);
  const double rounding = Workers::kElementCost * layer.rows * layer.k;
  workers.run(ceil_div(layer.rows, kBandRows), rounding, [&](int64_t band) {
    const int64_t first = band * kBandRows, end = std::min(layer.rows, first + kBandRows);
    product.round_rows(layer, first, end, rounded.data() + first * size);
  });
  const int64_t down = ceil_div(layer.rows, kLinearRows);
  const int64_t height = ceil_div(layer.rows, down * kLinearRowUnit) * kLinearRowUnit;
  const int64_t panels = ceil_div(kWordsInTask, layer.rows * layer.words * kLinearColumns + 1);
  const int64_t width = panels * kLinearColumns, across = ceil_div(layer.n, width);
  workers.run(ceil_div(layer.rows, height) * across, cost_of(layer), [&](int64_t task) {
    const int64_t row = task / across * height, column = task % across * width;
    const Region region{row, std::min(layer.rows, row + height), column,
                        std::min(layer.n, column + width)};
    product.multiply(layer, region, rounded.data() + row * size);
  });
}

void bind_weights(const ort::Call& call, int64_t bits, IntegerLinear& layer) {
  const Tensor weights = call.input(1), scales = call.input(2), blocks = call.input(3);
  const bool wide = bits == 16;
  if (weights.element != (wide ? Element::kInt16 : Element::kUint8) || wide == !!blocks.value) {
    throw std::invalid_argument("W must be int16 for 16 bits, and otherwise uint8 with `blocks`");
  }
  scales.require(scales.rank == 1, "[N]");
  layer.n = scales.shape[0];
  layer.block_count = ceil_div(layer.k, kWeightBlock);
  layer.words = wide ? ceil_div(layer.k, 2) : layer.block_count * kWeightBlock * bits / 32;
  const int64_t panels = ceil_div(layer.n, kLinearColumns);
  weights.require(weights.has_shape({panels, layer.words, kLinearColumns, wide ? 2 : 4}),
                  "[N / 64, words of 4 bytes along K, 64, a word]");
  if (!wide) {
    blocks.require(blocks.has_shape({panels, layer.block_count, kLinearColumns, 2}),
                   "[N / 64, K / 32, 64, 2]");
  }
  layer.weights = weights.bytes;
  layer.scales = scales.data<float>();
  layer.blocks = blocks.data<uint8_t>();
}

void run_layer(const ort::Call& call, const IntegerProducts& products, int64_t bits,
               IntegerLinear layer) {
  const Tensor x = call.input(0);
  x.require(x.rank >= 1 && x.shape[x.rank - 1] == layer.k, "[..., depth]");
  bind_weights(call, bits, layer);
  if (!bind_operands(call, x, 4, layer)) return;
  const bool few = layer.rows <= kFewIntegerRows;
  const bool banded =
      layer.rows >= kFewestBands * kBandRows && layer.words * layer.n <= kCachedWords;
  (banded ? run_by_bands : run_by_panels)(layer, few ? products.few_rows : products.many_rows,
                                          Workers(call.context()));
}

const IntegerProducts& products_of(int64_t bits) {
  const IntegerLinearKernels& kernels = ORTKV_INTEGER_TABLE(linear);
  if (bits == 4) return kernels.int4;
  if (bits == 8) return kernels.int8;
  if (bits == 16) return kernels.int16;
  throw std::invalid_argument("bits is " + std::to_string(bits) + ", expected 4, 8 or 16");
}

}  // namespace

ort::Operator integer_linear() {
  constexpr auto kOptional = ort::Presence::kOptional;
  return {"IntegerLinear",
          kProvider,
          {{"X", Element::kFloat},
           {"W", Element::kAny},
           {"scales", Element::kFloat},
           {"blocks", Element::kUint8, kOptional},
           {"bias", Element::kFloat, kOptional},
           {"factor", Element::kFloat, kOptional},
           {"residual", Element::kFloat, kOptional}},
          {Element::kFloat},
          [](const ort::Attributes& attributes) -> ort::Kernel {
            IntegerLinear layer{};
            layer.activation = activation_of(attributes);
            layer.k = attributes.integer("depth", -1);
            if (layer.k < 0) throw std::invalid_argument("the attribute depth must give K");
            const int64_t bits = attributes.integer("bits", 0);
            return [&products = products_of(bits), bits, layer](const ort::Call& call) {
              run_layer(call, products, bits, layer);
            };
          }};
}

}  // namespace ortkv::cpu
