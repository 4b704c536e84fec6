// The inner loops, which cpu/simd/ provides once for each instruction set.
#pragma once

#include <cstdint>

namespace ortkv::cpu {

constexpr int kKeyBlock = 64;  // Keys in one step of the softmax.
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

// Up to Kernels::panel query rows against some blocks of the keys of one head.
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

constexpr int kWeightPanel = 64;  // Columns in one panel of Wp.

// Some rows of X against whole panels of the weights.
struct LinearBlock {
  const float* x;        // [rows, k]
  const float* weights;  // [ceil(n / kWeightPanel), k, kWeightPanel]
  const float* bias;     // [n]
  float* y;              // [rows, n]
  int64_t rows, k, n, first_column, end_column;
  bool gelu;
};

struct Kernels {
  const char* name;
  int panel;  // Rows that a register tile holds across its vector lanes.
  void (*find_twins)(const TwinSearch&);
  void (*attend)(const AttentionTile&);
  void (*rotate)(const RotaryRows&);
  void (*linear)(const LinearBlock&);
  double (*fma_burst)(int64_t rounds);
};

// The widest set that this processor runs, and no wider than the variable ORTKV_ISA names.
const Kernels& choose_kernels();

}  // namespace ortkv::cpu
