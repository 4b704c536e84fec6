// The inner loops of attention in integers, which cpu/simd/ provides for each instruction set.
#pragma once

#include "cpu/attention.h"

namespace ortkv::cpu {

// One head's keys and values less their means, rounded to integers in blocks of kKeyBlock keys.
struct RoundedHead {
  float* means;   // [d + dv]
  float* blocks;  // IntegerAttention::block_size() apart, counted through both runs
  bool finite;    // Otherwise there are no blocks.
};

struct IntegerAttention {
  int64_t (*block_size)(int64_t d, int64_t dv);  // In floats.
  // These two take the keys and values that a tile of the head would.
  void (*find_means)(const AttentionTile&, RoundedHead&);
  void (*round_blocks)(const AttentionTile&, const RoundedHead&);
  // False if a query or a score is not finite. The outputs are then unspecified.
  bool (*attend)(const AttentionTile&, const RoundedHead&);
};

struct IntegerAttentionKernels {
  IntegerAttention int8, int16;
};

extern const IntegerAttentionKernels generic_attention, avx2_attention, vnni_attention;

}  // namespace ortkv::cpu
