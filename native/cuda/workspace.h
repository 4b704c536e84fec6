// The device memory of one repair, which grows as n * d for each head.
#pragma once

#include "cuda/platform.h"
#include "twinkv/rules.h"

namespace ortkv::cuda {

using namespace twinkv;

constexpr int kWarp = 32;
constexpr int kGroupRows = 64;     // Keys on each side of one warp's product.
constexpr int kStepFeatures = 16;  // Features in one product.
// A group's fragments for one step: the high parts, then the low, each 4 tiles of 16 keys.
constexpr int kPartFragments = 4 * kWarp;
constexpr int kStepFragments = 2 * kPartFragments;

ORTKV_SHARED int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

struct Summary {
  int32_t fault;
  int32_t kept;  // Without padding.
  int32_t orphans, donors;
};

template <class T>
struct PerHead {
  T* data;
  int64_t length;
  ORTKV_DEVICE T* operator[](int64_t head) const { return data + head * length; }
};

struct Workspace {
  Args args;
  int64_t heads, steps, row_groups, kept_groups;
  size_t bytes = 0;

  PerHead<Summary> summary;
  PerHead<int32_t> times_kept, positions, kept_rows, kept_positions, twin;
  PerHead<uint8_t> is_protected, fate;
  PerHead<double> inverse_norm;
  PerHead<Fragment> row_fragments, kept_fragments;
  PerHead<uint64_t> leader;  // The best score so far, and its twin.
  PerHead<float> best;
  PerHead<uint64_t> tickets;  // Padded to a power of two.

  // With null `memory`, only `bytes` is of use.
  Workspace(const Args& given, void* memory)
      : args(given),
        heads(args.batch * args.heads),
        steps(ceil_div(args.d, kStepFeatures)),
        row_groups(ceil_div(args.n, kGroupRows)),
        kept_groups(ceil_div(args.budget, kGroupRows)) {
    const auto take = [&](auto& array, int64_t length) {
      array.data =
          reinterpret_cast<decltype(array.data)>(reinterpret_cast<uintptr_t>(memory) + bytes);
      array.length = length;
      bytes += ceil_div(heads * length * sizeof(*array.data), 256) * 256;
    };
    int64_t sorted = 2;
    while (sorted < args.n) sorted *= 2;
    take(summary, 1);
    take(times_kept, args.n);
    take(positions, args.n);
    take(kept_rows, args.budget);
    take(kept_positions, args.budget);
    take(twin, args.n);
    take(is_protected, args.n);
    take(fate, args.n);
    take(inverse_norm, args.n);
    take(row_fragments, row_groups * steps * kStepFragments);
    take(kept_fragments, kept_groups * steps * kStepFragments);
    take(leader, args.n);
    take(best, args.n);
    take(tickets, sorted);
  }

  ORTKV_DEVICE bool refused(int64_t head) const { return summary[head]->fault != kNoFault; }

  ORTKV_DEVICE float key(int64_t head, int64_t row, int64_t feature) const {
    const int64_t at = (head * args.n + row) * args.d + feature;
    return args.half_keys ? from_half(static_cast<const uint16_t*>(args.keys)[at])
                          : static_cast<const float*>(args.keys)[at];
  }
};

}  // namespace ortkv::cuda
