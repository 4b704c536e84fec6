// The inner loops of attention in float32, which cpu/simd/ provides for each instruction set.
#pragma once

#include "cpu/kernels.h"

namespace ortkv::cpu {

constexpr int kKeyBlock = 64;  // Keys in one step of the softmax.
// A tile of up to this many rows may have keys and values that are not stored as floats.
constexpr int kMostNarrowRows = 32;

// A row of kBytes ends in two more, m and e: its entries are multiples of m * 2**e.
enum class Storage { kFloats, kHalves, kBytes };

static constexpr int64_t row_bytes(Storage storage, int64_t width) {
  return storage == Storage::kBytes ? width + 2 : width * (storage == Storage::kHalves ? 2 : 4);
}

// Consecutive keys and values of one head.
struct KeyRun {
  const char* keys;    // [count, d]
  const char* values;  // [count, dv]
  int64_t count;
  Storage storage;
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
  float cap;  // If not 0, a scaled score s becomes cap * tanh(s / cap) before its masks.
  KeyRun runs[2];
  int64_t first_block, end_block;  // Counted through both runs.
  const float* queries[kMaxPanel];
  const float* bias[kMaxPanel];  // For each row, over both runs. bias[0] is null for no bias.
  int64_t bias_stride;           // 1, or 0 where one value serves every key.
  bool bias_by_key;              // The stride is 1, and every row has the same bias.
  const bool* shown[kMaxPanel];  // Like `bias`. Where it is false, the bias is the whole score.
  int64_t shown_stride;
  // If not 0, row r takes `bias` and `shown` as they are for its first seen[r] keys only. For the
  // others they lie this much further on.
  int64_t later;
  int64_t seen[kMaxPanel];
  Blind blind;
  float* outputs[kMaxPanel];     // Weighted sums of the values.
  Softmax* partial;              // If set, gets each row's state, and the sums are not divided.
  float* scratch;                // attention_scratch() floats, aligned to 64 bytes.
};

constexpr int64_t attention_scratch(int64_t d, int64_t dv) {
  return (d + dv + kKeyBlock) * kMaxPanel;
}

struct FloatAttention {
  void (*attend)(const AttentionTile&);
  void (*widen)(const char* rows, Storage, int64_t count, int64_t width, float* floats);
};

extern const FloatAttention generic_float_attention, avx2_float_attention, avx512_float_attention;

}  // namespace ortkv::cpu
