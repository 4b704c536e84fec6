// Each key's best twin, on the tensor cores.
//
// A unit key is split into a float16 and a float16 remainder. Three products of those parts,
// summed in float32, leave out only the product of two remainders, which is below 2**-22.
#pragma once

#include "cuda/workspace.h"

namespace ortkv::cuda {

constexpr float kKeyScale = 1024;  // Keeps most remainders out of float16's subnormal range.
constexpr float kScoreScale = kKeyScale * kKeyScale;

// A thread for each row.
struct Normalise {
  Workspace w;

  ORTKV_DEVICE void operator()(int64_t index) const {
    const int64_t head = index / w.args.n, row = index % w.args.n;
    w.inverse_norm[head][row] = 0;
    if (!HeadInputs(w.args, head).valid(row)) return;
    double norm = 0;
    for (int64_t f = 0; f < w.args.d; ++f) {
      const double value = w.key(head, row, f);
      norm += value * value;
    }
    if (key_status(norm) != kNoFault) return atomic_min(&w.summary[head]->fault, key_status(norm));
    w.inverse_norm[head][row] = 1 / sqrt(norm);
  }
};

// Writes unit keys in the order that lanes want them, so that scoring needs no shared memory.
// A thread for each pair of a high and a low fragment.
struct Pack {
  Workspace w;
  bool kept;  // The kept keys as right operands, or else all keys as left operands.

  ORTKV_DEVICE void operator()(int64_t index) const {
    const PerHead<Fragment>& fragments = kept ? w.kept_fragments : w.row_fragments;
    const int64_t head = index / (fragments.length / 2), own = index % (fragments.length / 2);
    if (w.refused(head)) return;
    const int64_t slab = own / kPartFragments, in_part = own % kPartFragments, lane = own % kWarp;
    const int64_t first_key = slab / w.steps * kGroupRows + in_part / kWarp * 16 + lane / 4;
    const int64_t first_feature = slab % w.steps * kStepFeatures + lane % 4 * 2;

    uint32_t high[4] = {}, low[4] = {};
    ORTKV_UNROLL
    for (int word = 0; word < 4; ++word) {
      const int64_t key = first_key + 8 * (kept ? word / 2 : word % 2);
      const int64_t feature = first_feature + 8 * (kept ? word % 2 : word / 2);
      if (key >= (kept ? w.summary[head]->kept : w.args.n)) continue;
      const int64_t row = kept ? w.kept_rows[head][key] : key;
      const double scale = w.inverse_norm[head][row] * kKeyScale;
      for (int i = 0; i < 2 && feature + i < w.args.d && scale != 0; ++i) {
        const float value = static_cast<float>(w.key(head, row, feature + i) * scale);
        const uint16_t rounded = to_half(value);
        high[word] |= uint32_t{rounded} << 16 * i;
        low[word] |= uint32_t{to_half(value - from_half(rounded))} << 16 * i;
      }
    }
    Fragment* at = fragments[head] + slab * kStepFragments + in_part;
    at[0] = {high[0], high[1], high[2], high[3]};
    at[kPartFragments] = {low[0], low[1], low[2], low[3]};
  }
};

// The larger leader has the higher score or, on a tie, the earlier kept key. 0 is no leader.
ORTKV_DEVICE uint64_t make_leader(float score, int32_t slot) {
  return uint64_t{ordered_bits(score)} << 32 | ~static_cast<uint32_t>(slot);
}
ORTKV_DEVICE float leader_score(uint64_t leader) { return from_ordered_bits(leader >> 32); }
ORTKV_DEVICE int32_t leader_slot(uint64_t leader) { return ~static_cast<uint32_t>(leader); }

// A block takes four groups of rows. Two warps share each, and alternate over the kept groups.
struct Score {
  static constexpr int kGroupsInBlock = 4;
  static constexpr int kWarpsOnGroup = kBlockThreads / kWarp / kGroupsInBlock;
  Workspace w;

  ORTKV_DEVICE void operator()(int64_t block, int thread) const {
    const int64_t blocks = ceil_div(w.row_groups, kGroupsInBlock), head = block / blocks;
    const int warp = thread / kWarp, lane = thread % kWarp;
    const int64_t group = block % blocks * kGroupsInBlock + warp / kWarpsOnGroup;
    if (group >= w.row_groups || w.refused(head)) return;

    // A lane holds the rows first_row + 8 * r, and of each 8 columns the two from 2 * (lane % 4).
    const int32_t first_row = static_cast<int32_t>(group * kGroupRows) + lane / 4;
    const int32_t kept = w.summary[head]->kept, window = narrow_window(w.args);
    const int32_t* positions = w.positions[head];
    const int32_t* kept_positions = w.kept_positions[head];
    const Fragment* rows = w.row_fragments[head] + group * w.steps * kStepFragments + lane;
    float best[8];
    int32_t twin[8];
    ORTKV_UNROLL
    for (int r = 0; r < 8; ++r) best[r] = kNoTwin * kScoreScale, twin[r] = -1;

    for (int32_t other = warp % kWarpsOnGroup; other * kGroupRows < kept; other += kWarpsOnGroup) {
      float sums[4][8][4] = {};
      sync_warp();
      multiply(sums, rows, w.kept_fragments[head] + other * w.steps * kStepFragments + lane);
      ORTKV_UNROLL
      for (int r = 0; r < 8; ++r) {
        const auto score = [&](int c) { return sums[r / 2][c / 2][r % 2 * 2 + c % 2]; };
        float highest = score(0);
        ORTKV_UNROLL
        for (int c = 1; c < 16; ++c) highest = fmaxf(highest, score(c));
        if (highest <= best[r] || first_row + 8 * r >= w.args.n) continue;
        const int32_t position = positions[first_row + 8 * r];
        ORTKV_UNROLL
        for (int c = 0; c < 16; ++c) {
          const int32_t slot = other * kGroupRows + c / 2 * 8 + lane % 4 * 2 + c % 2;
          if (score(c) > best[r] && slot < kept && abs(position - kept_positions[slot]) > window) {
            best[r] = score(c), twin[r] = slot;
          }
        }
      }
    }
    ORTKV_UNROLL
    for (int r = 0; r < 8; ++r) {
      if (twin[r] < 0) continue;
      atomic_max(w.leader[head] + first_row + 8 * r, make_leader(best[r] / kScoreScale, twin[r]));
    }
  }

  ORTKV_DEVICE void multiply(float (&sums)[4][8][4], const Fragment* a, const Fragment* b) const {
    const auto load = [](Fragment(&part)[4], const Fragment* from) {
      ORTKV_UNROLL
      for (int i = 0; i < 4; ++i) part[i] = load_constant(from + i * kWarp);
    };
    for (int step = 0; step < w.steps; ++step, a += kStepFragments, b += kStepFragments) {
      Fragment a_high[4], a_low[4], b_high[4], b_low[4];
      load(a_high, a);
      load(b_high, b);
      load(a_low, a + kPartFragments);
      load(b_low, b + kPartFragments);
      warp_multiply(sums, a_high, b_high);
      warp_multiply(sums, a_low, b_high);
      warp_multiply(sums, a_high, b_low);
    }
  }
};

}  // namespace ortkv::cuda
