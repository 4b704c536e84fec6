// ByteRows: keys or values as an int8 cache stores them. See Storage::kBytes.
#include <algorithm>
#include <cmath>

#include "cpu/attention.h"
#include "cpu/operators.h"

namespace ortkv::cpu {
namespace {

using ort::Element;
using ort::Tensor;

constexpr float kLargest = 127;
constexpr float kSlack = 1e-3f;  // So that a row which was rounded once keeps its m.

void round_row(const float* x, int64_t width, int8_t* y) {
  float peak = 0;
  bool finite = true;
  for (int64_t f = 0; f < width; ++f) {
    peak = std::max(peak, std::fabs(x[f]));
    finite &= std::isfinite(x[f]);
  }
  if (!finite) {  // Zeros with an infinite scale stand for NaN.
    std::fill_n(y, width, 0);
    std::fill_n(y + width, 2, static_cast<int8_t>(kLargest));
    return;
  }
  const float step = peak / kLargest;
  const float e = std::max(std::ceil(std::log2(step / kLargest)), -126.0f), power = std::exp2(e);
  const float m = std::clamp(std::ceil(step / power - kSlack), 1.0f, kLargest);
  const float inverse = 1 / (m * power);
  for (int64_t f = 0; f < width; ++f) {
    y[f] = static_cast<int8_t>(static_cast<int>(x[f] * inverse + std::copysign(0.5f, x[f])));
  }
  y[width] = static_cast<int8_t>(m);
  y[width + 1] = static_cast<int8_t>(e);
}

void run_byte_rows(const ort::Call& call) {
  const Tensor x = call.input(0);
  x.require(x.rank == 4, "[B, H, rows, D]");
  const int64_t width = x.shape[3], stride = row_bytes(Storage::kBytes, width);
  const Tensor y = call.output(0, {x.shape[0], x.shape[1], x.shape[2], stride});
  for (int64_t row = 0; row < y.size() / stride; ++row) {
    round_row(x.data<float>() + row * width, width, y.data<int8_t>() + row * stride);
  }
}

}  // namespace

ort::Operator byte_rows() {
  return {"ByteRows",
          kProvider,
          {{"X", Element::kFloat}},
          {Element::kInt8},
          [](const ort::Attributes&) -> ort::Kernel { return run_byte_rows; }};
}

}  // namespace ortkv::cpu
