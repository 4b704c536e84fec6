// Convolve: a convolution along one axis, with no padding and a stride of 1.
#include <algorithm>

#include "cpu/dispatch.h"
#include "cpu/operators.h"
#include "cpu/workers.h"

namespace ortkv::cpu {
namespace {

using ort::Element;
using ort::Tensor;

constexpr int64_t kChannelsInTask = 96, kTimesInTask = kMaxPanel;
constexpr int64_t kFewTimes = 4, kLargestDilation = int64_t{1} << 30;

// They would leave most lanes idle. So the weights lie across the lanes, as in a linear layer.
void convolve_few_times(const Convolution& layer, const Region& region, const Kernels& kernels) {
  const int64_t times = layer.results, outputs = region.end_row - region.first_row;
  const Scratch scratch(times * (layer.depth + outputs));
  float* taps = scratch.data();
  for (int64_t time = 0; time < times; ++time) {
    const float* channel = layer.x + time;
    for (int64_t first = 0; first < layer.depth; first += layer.taps, channel += layer.length) {
      for (int64_t tap = 0; tap < layer.taps; ++tap) *taps++ = channel[tap * layer.dilation];
    }
  }
  float* const sums = taps;
  Linear product{};
  product.rows = times;
  product.k = layer.depth;
  product.n = outputs;
  product.x = scratch.data();
  product.weights = layer.weights + region.first_row * layer.depth;
  product.transposed = true;
  kernels.float_weights.few_rows(product, {0, layer.depth, 0, outputs}, sums);
  for (int64_t row = region.first_row; row < region.end_row; ++row) {
    for (int64_t time = 0; time < times; ++time) {
      const float sum = sums[time * outputs + row - region.first_row];
      layer.y[row * times + time] = layer.bias ? sum + layer.bias[row] : sum;
    }
  }
}

void run_convolve(const ort::Call& call, const Kernels& kernels, int64_t dilation) {
  const Tensor x = call.input(0), weights = call.input(1), bias = call.input(2);
  x.require(x.rank == 3, "[B, C, T]");
  weights.require(weights.rank == 3 && weights.shape[1] == x.shape[1] && weights.size() > 0,
                  "[O, C, K] with X's C, and not empty");
  const int64_t batch = x.shape[0], channels = x.shape[1], length = x.shape[2];
  const int64_t outputs = weights.shape[0], taps = weights.shape[2];
  if (bias.value) bias.require(bias.has_shape({outputs}), "[O]");
  const int64_t results = std::max<int64_t>(length - dilation * (taps - 1), 0);
  const Tensor y = call.output(0, {batch, outputs, results});

  const int64_t wanted = ceil_div(outputs, kChannelsInTask);
  const int64_t height = ceil_div(outputs, wanted * kLinearRowUnit) * kLinearRowUnit;
  const int64_t down = ceil_div(outputs, height), across = ceil_div(results, kTimesInTask);
  const double cost = batch * (results + Workers::kElementCost) * weights.size();
  Workers(call.context()).run(batch * down * across, cost, [&](int64_t task) {
    const int64_t entry = task / (down * across);
    const int64_t row = task / across % down * height, time = task % across * kTimesInTask;
    const Convolution layer{x.data<float>() + entry * channels * length,
                            weights.data<float>(),
                            bias.data<float>(),
                            y.data<float>() + entry * outputs * results,
                            length,
                            results,
                            channels * taps,
                            taps,
                            dilation};
    const Region region{row, std::min(outputs, row + height), time,
                        std::min(results, time + kTimesInTask)};
    if (results <= kFewTimes) return convolve_few_times(layer, region, kernels);
    thread_local const Scratch panel(kConvolutionDepth * kMaxPanel);
    kernels.convolve(layer, region, panel.data());
  });
}

}  // namespace

ort::Operator convolve() {
  return {"Convolve",
          kProvider,
          {{"X", Element::kFloat},
           {"W", Element::kFloat},
           {"bias", Element::kFloat, ort::Presence::kOptional}},
          {Element::kFloat},
          [](const ort::Attributes& attributes) -> ort::Kernel {
            const int64_t dilation = attributes.integer("dilation", 1);
            if (dilation < 1 || dilation > kLargestDilation) {
              throw std::invalid_argument("dilation must be from 1 to 2^30");
            }
            return [&kernels = choose_kernels(), dilation](const ort::Call& call) {
              run_convolve(call, kernels, dilation);
            };
          }};
}

}  // namespace ortkv::cpu
