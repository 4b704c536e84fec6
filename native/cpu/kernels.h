// The inner loops, which cpu/simd/ provides once for each instruction set.
#pragma once

#include <cstdint>

namespace ortkv::cpu {

constexpr int kMaxLanes = 16;
constexpr int kMaxPanel = 64;  // The widest Kernels::panel.

// The best twins of one panel of keys.
struct TwinSearch {
  const float* panel;        // [d, Kernels::panel] unit keys, transposed
  const int32_t* positions;  // [Kernels::panel]
  const float* kept;         // [kept_count, d] unit keys
  const int32_t* kept_positions;
  int64_t kept_count, d;
  int32_t window;
  float* best;    // [Kernels::panel], kNoTwin where there is none
  int32_t* twin;  // [Kernels::panel] indices into `kept`, or -1
};

// Heads of one token. A stride of 0 broadcasts the table.
struct RotaryRows {
  const float* x;
  const float* cos;
  const float* sin;
  float* y;
  int64_t heads, d, rotated;
  int64_t cos_head_stride, sin_head_stride, cos_stride, sin_stride;
  bool interleaved;
};

enum class Activation { kNone, kRelu, kGelu, kTanhGelu, kSilu };

// y = activation(x weights + bias) * factor + residual, where the last three may be null.
struct Linear {
  int64_t rows, k, n;
  const float* x;       // [rows, k]
  const void* weights;  // [k, n], or [n, k] if transposed
  const float* bias;    // [n]
  const float* factor;  // [rows, n], like the residual and y
  const float* residual;
  float* y;
  bool transposed;
  Activation activation;
};

// Of y.
struct Region {
  int64_t first_row, end_row, first_column, end_column;
};

// Of the weights. Transposed ones are shared out by columns only.
struct Share {
  int64_t first_input, end_input, first_column, end_column;
};

constexpr int kFewRows = 8;
// A region's greatest size, and the inputs in one step through it.
constexpr int kLinearRows = 384, kLinearColumns = 64, kLinearDepth = 384;
constexpr int kLinearRowUnit = 6;  // The height of a register tile.
constexpr int kLinearScratch = (kLinearDepth + kLinearRows) * kLinearColumns;

struct LinearKernels {
  void (*many_rows)(const Linear&, const Region&, float* scratch);
  void (*few_rows)(const Linear&, const Share&, float* sums);  // Sums are [rows, n].
};

// One entry of a batch: y[o, t] = bias[o] + the sum of weights[o, c, k] * x[c, t + k * dilation].
struct Convolution {
  const float* x;        // [channels, length]
  const float* weights;  // [outputs, depth], where depth is channels * taps
  const float* bias;     // [outputs], or null
  float* y;              // [outputs, results]
  int64_t length, results, depth, taps, dilation;
};

constexpr int kConvolutionDepth = 256;  // The weights of an output in one step through them.

struct Kernels {
  int panel;  // Rows that a register tile holds across its vector lanes.
  void (*find_twins)(const TwinSearch&);
  void (*rotate)(const RotaryRows&);
  LinearKernels float_weights, half_weights, bfloat_weights;
  // Writes a region of y from its products, whose rows are `stride` apart.
  void (*finish_linear)(const Linear&, const Region&, const float* sums, int64_t stride);
  void (*convolve)(const Convolution&, const Region&, float* scratch);
  double (*fma_burst)(int64_t rounds);
};

}  // namespace ortkv::cpu
