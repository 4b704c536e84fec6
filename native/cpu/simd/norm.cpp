// Compiled once for each instruction set, as ORTKV_TABLE(norm).
#include "cpu/norm.h"

#include "cpu/simd/vector.h"

namespace ortkv::cpu {
namespace {

// Several rows go side by side, so that none waits for its own sums.
template <int Rows, bool Centred>
void normalise(const Norm norm, int64_t first_row) {
  const int64_t width = norm.width, whole = width - width % kLanes, start = first_row * width;
  const auto each_row = [](auto visit) ORTKV_LAMBDA {
    ORTKV_UNROLL
    for (int r = 0; r < Rows; ++r) visit(r);
  };
  // Calls visit(row, feature, lanes) for each vector.
  const auto each = [&](auto visit) ORTKV_LAMBDA {
    for (int64_t f = 0; f < whole; f += kLanes) {
      each_row([&](int r) ORTKV_LAMBDA { visit(r, f, kLanes); });
    }
    if (whole < width) each_row([&](int r) ORTKV_LAMBDA { visit(r, whole, int(width - whole)); });
  };
  const auto read = [](const float* at, int lanes) ORTKV_LAMBDA {
    return lanes == kLanes ? load(at) : load_first(at, lanes);
  };
  const auto write = [](float* at, Floats v, int lanes) ORTKV_LAMBDA {
    lanes == kLanes ? store(at, v) : store_first(at, v, lanes);
  };

  if (norm.residual) {
    each([&](int r, int64_t f, int lanes) ORTKV_LAMBDA {
      const int64_t at = start + r * width + f;
      write(norm.sum + at, read(norm.x + at, lanes) + read(norm.residual + at, lanes), lanes);
    });
  }
  const float* const x = (norm.residual ? norm.sum : norm.x) + start;
  const float count = static_cast<float>(width), share = 1 / count;
  float means[Rows] = {}, errors[Rows] = {}, factors[Rows];
  if constexpr (Centred) {
    Floats sums[Rows] = {};
    each([&](int r, int64_t f, int lanes)
             ORTKV_LAMBDA { sums[r] += read(x + r * width + f, lanes) * share; });
    each_row([&](int r) ORTKV_LAMBDA { means[r] = sum_of_lanes(sums[r]); });
  }
  // The mean of what is left is the first mean's error, which may be large beside the deviations.
  Floats left[Rows] = {}, squares[Rows] = {};
  each([&](int r, int64_t f, int lanes) ORTKV_LAMBDA {
    Floats deviation = read(x + r * width + f, lanes) - means[r];
    if (lanes < kLanes) deviation = lane_numbers(kEachLane) < lanes ? deviation : Floats{};
    left[r] += deviation;
    squares[r] += deviation * deviation;
  });
  each_row([&](int r) ORTKV_LAMBDA {
    float variance = sum_of_lanes(squares[r]) / count;
    if (Centred && variance < kInfinity) {
      errors[r] = sum_of_lanes(left[r]) / count;
      variance = larger(variance - errors[r] * errors[r], 0.0f);
    }
    factors[r] = 1 / __builtin_sqrtf(variance + norm.epsilon);
  });
  each([&](int r, int64_t f, int lanes) ORTKV_LAMBDA {
    const Floats deviation = read(x + r * width + f, lanes) - means[r] - errors[r];
    const Floats scaled = deviation * factors[r] * read(norm.gain + f, lanes);
    prefetch(norm.x + start + (Rows + r) * width + f);
    write(norm.y + start + r * width + f,
          norm.shift ? scaled + read(norm.shift + f, lanes) : scaled, lanes);
  });
}

template <bool Centred>
void normalise_rows(const Norm& norm, int64_t row, int64_t end_row) {
  for (; row + 4 <= end_row; row += 4) normalise<4, Centred>(norm, row);
  for (; row < end_row; ++row) normalise<1, Centred>(norm, row);
}

void run(const Norm& norm, int64_t first_row, int64_t end_row) {
  (norm.centred ? normalise_rows<true> : normalise_rows<false>)(norm, first_row, end_row);
}

}  // namespace

const NormKernel ORTKV_TABLE(norm) = run;

}  // namespace ortkv::cpu
