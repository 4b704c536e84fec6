// The parts of the TwinKV definition that the CPU and CUDA kernels share.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "ortkv.h"

#ifdef __CUDACC__
#define ORTKV_SHARED __host__ __device__ inline
#else
#define ORTKV_SHARED inline
#endif

namespace ortkv::twinkv {

using Args = ortkv_twinkv_args;

// As in ortkv/_twinkv/status.py. Where several apply, the lowest is reported.
enum Status : int32_t {
  kOk = 0,
  kNoKeys,
  kNoFeatures,
  kNothingRetained,
  kBadThreshold,
  kNegativeCount,
  kOutOfRange,
  kRepeated,
  kPaddingRetained,
  kBadOriginalPosition,
  kNonFiniteKey,
  kZeroKey,
  kNoFault,  // What a running minimum over the faults starts from.
};

constexpr int kRowBits = 30;
constexpr float kNoTwin = -2.0f;  // Below every cosine.

inline void require_supported_sizes(const Args& args) {
  for (const int64_t size : {args.batch, args.heads, args.n, args.d, args.budget}) {
    if (size < 0 || size >= int64_t{1} << kRowBits) {
      throw std::invalid_argument("every axis must be shorter than 2**30");
    }
  }
}

// The refusals that need no look at the tensors.
ORTKV_SHARED Status argument_status(const Args& args) {
  if (args.n == 0) return kNoKeys;
  if (args.d == 0) return kNoFeatures;
  if (args.budget == 0) return kNothingRetained;
  if (!(args.threshold >= -1 && args.threshold <= 1)) return kBadThreshold;
  if (args.window < 0 || args.sink < 0 || args.recent < 0 || args.max_swaps < 0) {
    return kNegativeCount;
  }
  return kOk;
}

// A double holds the squared norm of any finite float32 key.
ORTKV_SHARED Status key_status(double squared_norm) {
  if (!(squared_norm < 1e300)) return kNonFiniteKey;
  return squared_norm <= 1.0 / (1 << 23) ? kZeroKey : kNoFault;
}

ORTKV_SHARED int64_t swap_slots(const Args& args) {
  const int64_t evicted = args.n > args.budget ? args.n - args.budget : 0;
  return evicted < args.budget ? evicted : args.budget;
}

// Positions lie in [0, 2**31), so this window excludes as much as any wider one.
ORTKV_SHARED int32_t narrow_window(const Args& args) {
  return args.window < INT32_MAX ? static_cast<int32_t>(args.window) : INT32_MAX;
}

// The inputs of one head, counted across the batch.
struct HeadInputs {
  const int64_t* retained;
  const int64_t* positions;
  const uint8_t* mask;

  ORTKV_SHARED HeadInputs(const Args& args, int64_t head)
      : retained(list<int64_t>(args, args.retained, head)),
        positions(list<int64_t>(args, args.positions, head)),
        mask(list<uint8_t>(args, args.valid, head)) {}
  ORTKV_SHARED bool valid(int64_t row) const { return !mask || mask[row]; }
  ORTKV_SHARED int64_t position(int64_t row) const { return positions ? positions[row] : row; }
  ORTKV_SHARED bool position_fits(int64_t row) const {
    return position(row) >= 0 && position(row) <= INT32_MAX;
  }

 private:
  template <class T>
  static ORTKV_SHARED const T* list(const Args& args, const ortkv_head_lists& lists, int64_t head) {
    if (!lists.data) return nullptr;
    return static_cast<const T*>(lists.data) + head / args.heads * lists.batch_stride +
           head % args.heads * lists.head_stride;
  }
};

// `place` counts the valid rows before this one.
ORTKV_SHARED bool is_protected(const Args& args, int64_t place, int64_t valid_rows) {
  return place < args.sink || valid_rows - 1 - place < args.recent;
}

ORTKV_SHARED float clamp_cosine(float score) { return score < -1 ? -1 : score > 1 ? 1 : score; }

// An integer that compares as the float does.
ORTKV_SHARED uint32_t ordered_bits(float value) {
  uint32_t bits = 0;
  if (value != 0) memcpy(&bits, &value, sizeof bits);  // -0 is 0.
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

ORTKV_SHARED float from_ordered_bits(uint32_t ordered) {
  const uint32_t bits = ordered >> 31 ? ordered ^ 1u << 31 : ~ordered;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// A ticket holds a row's role, score and number, so that one ascending sort of the tickets lists
// the orphans in their order and then the donors in theirs. No two tickets are equal.
enum Role : uint64_t { kOrphan, kDonor, kBystander };

ORTKV_SHARED Role role(const Args& args, float best, bool kept, bool is_protected) {
  if (!kept) return best < args.threshold ? kOrphan : kBystander;
  return best >= args.threshold && !is_protected ? kDonor : kBystander;
}

ORTKV_SHARED uint64_t ticket(Role role, float best, int32_t row) {
  const uint64_t score = ordered_bits(role == kDonor ? -best : best);
  return role << 62 | score << kRowBits | static_cast<uint64_t>(row);
}

ORTKV_SHARED int32_t row_of(uint64_t ticket) { return ticket & ((1 << kRowBits) - 1); }

// Moves the donors that may leave to the front, stopping at `wanted`, and returns their number.
// `fate` is a zeroed byte for each row. A row with no twin has -1 in `twin`.
ORTKV_SHARED int64_t spare_twins(uint64_t* donors, int64_t count, int64_t wanted,
                                 const int32_t* twin, uint8_t* fate) {
  enum : uint8_t { kFree, kPinned, kLeft };
  int64_t leaving = 0;
  for (int64_t rank = 0; rank < count && leaving < wanted; ++rank) {
    const int32_t row = row_of(donors[rank]), its_twin = twin[row];
    if (fate[row] == kPinned || (its_twin >= 0 && fate[its_twin] == kLeft)) continue;
    fate[row] = kLeft;
    if (its_twin >= 0) fate[its_twin] = kPinned;
    donors[leaving++] = donors[rank];
  }
  return leaving;
}

ORTKV_SHARED int64_t most_swaps(const Args& args, int64_t orphans, int64_t donors) {
  const int64_t pairs = orphans < donors ? orphans : donors;
  return pairs < args.max_swaps ? pairs : args.max_swaps;
}

// Rows of -1 mark a slot that is not used.
ORTKV_SHARED void write_receipt(const Args& args, int64_t head, int64_t slot, int32_t orphan,
                                int32_t donor, const float* best) {
  const int64_t at = 2 * (head * swap_slots(args) + slot);
  args.swaps[at] = orphan;
  args.swaps[at + 1] = donor;
  args.swap_best[at] = orphan < 0 ? -1 : best[orphan];
  args.swap_best[at + 1] = donor < 0 ? -1 : best[donor];
}

// The outputs of a refused head. Worker `first` of `step` writes its share.
ORTKV_SHARED void write_refusal(const Args& args, int64_t head, int32_t status, int64_t first,
                                int64_t step) {
  for (int64_t i = first; i < args.budget; i += step) args.repaired[head * args.budget + i] = -1;
  for (int64_t i = first; i < swap_slots(args); i += step) {
    write_receipt(args, head, i, -1, -1, nullptr);
  }
  if (first != 0) return;
  args.orphan_count[head] = args.donor_count[head] = 0;
  args.status[head] = status;
}

}  // namespace ortkv::twinkv
