// The inner loop of the norms, which cpu/simd/ provides for each instruction set.
#pragma once

#include <cstdint>

namespace ortkv::cpu {

// Matrices are [rows, width].
struct Norm {
  int64_t width;
  const float* x;
  const float* residual;  // May be null, like the shift.
  const float* gain;      // [width]
  const float* shift;     // [width]
  float* sum;             // Gets x + residual, if there is one. It may be y.
  float* y;
  float epsilon;
  bool centred;
};

using NormKernel = void (*)(const Norm&, int64_t first_row, int64_t end_row);

extern const NormKernel generic_norm, avx2_norm, avx512_norm;

}  // namespace ortkv::cpu
