// The inner loops, which cpu/simd/ provides once for each instruction set.
#pragma once

#include <cstdint>

namespace ortkv::cpu {

constexpr int kKeyBlock = 64;  // Keys in one step of the softmax.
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

// Consecutive keys and values of one head.
struct KeyRun {
  const float* keys;    // [count, d]
  const float* values;  // [count, dv]
  int64_t count;
};

// The state of one row's softmax: its weights so far are exp(score - peak), and add up to `total`.
struct Softmax {
  float peak, total;
};

// What a row gives whose scores are all -inf. kCleared gives zeros for NaN scores too.
enum class Blind { kZeros, kNan, kCleared };

// Otherwise the sums are divided by `total`, and 0 / 0 is NaN.
static constexpr bool gives_zeros(Blind blind, float total) {
  return blind == Blind::kCleared ? !(total > 0) : blind == Blind::kZeros && total == 0;
}

// Up to kMaxPanel query rows against some blocks of the keys of one head.
struct AttentionTile {
  int rows;
  int64_t d, dv;
  float scale;
  KeyRun runs[2];
  int64_t first_block, end_block;  // Counted through both runs.
  const float* queries[kMaxPanel];
  const float* bias[kMaxPanel];  // For each row, over both runs. bias[0] is null for no bias.
  int64_t bias_stride;           // 1, or 0 where one value serves every key.
  bool bias_by_key;              // The stride is 1, and every row has the same bias.
  const bool* shown[kMaxPanel];  // Like `bias`. Where it is false, the bias is the whole score.
  int64_t shown_stride;
  Blind blind;
  float* outputs[kMaxPanel];     // Weighted sums of the values.
  Softmax* partial;              // If set, gets each row's state, and the sums are not divided.
  float* scratch;                // attention_scratch() floats, aligned to 64 bytes.
};

constexpr int64_t attention_scratch(int64_t d, int64_t dv) {
  return (d + dv + kKeyBlock) * kMaxPanel;
}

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

struct Kernels {
  int panel;  // Rows that a register tile holds across its vector lanes.
  void (*find_twins)(const TwinSearch&);
  void (*attend)(const AttentionTile&);
  void (*rotate)(const RotaryRows&);
  LinearKernels float_weights, half_weights, bfloat_weights;
  // Writes a region of y from its products, whose rows are `stride` apart.
  void (*finish_linear)(const Linear&, const Region&, const float* sums, int64_t stride);
  double (*fma_burst)(int64_t rounds);
};

}  // namespace ortkv::cpu
