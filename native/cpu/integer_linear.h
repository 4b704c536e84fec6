// The inner loops of linear layers in integers, which cpu/simd/ provides for each instruction set.
#pragma once

#include "cpu/kernels.h"

namespace ortkv::cpu {

constexpr int kWeightBlock = 32;   // Inputs whose 8-bit or 4-bit weights share a step and a zero.
constexpr int kFewIntegerRows = 4;

// The weights lie in panels of kLinearColumns columns, as [panels, words, kLinearColumns] words of
// four bytes. A word holds consecutive inputs of one column.
struct IntegerLinear : Linear {
  int64_t words, block_count;
  const float* scales;    // [n]
  const uint8_t* blocks;  // [panels, block_count, kLinearColumns, 2], or null with 16 bits
};

struct IntegerProduct {
  int64_t (*row_size)(const IntegerLinear&);  // Of a rounded row of x, in floats.
  void (*round_rows)(const IntegerLinear&, int64_t first, int64_t end, float* rounded);
  // The region starts on a panel, and `rounded` at the region's first row.
  void (*multiply)(const IntegerLinear&, const Region&, const float* rounded);
};

struct IntegerProducts {
  IntegerProduct few_rows, many_rows;
};

struct IntegerLinearKernels {
  IntegerProducts int4, int8, int16;
};

extern const IntegerLinearKernels generic_linear, avx2_linear, vnni_linear;

}  // namespace ortkv::cpu
