// TwinKVRepair on the CPU. Beside a few numbers for each row, it holds only the kept unit keys.
#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/operators.h"
#include "cpu/workers.h"
#include "errors.h"
#include "twinkv/node.h"

namespace ortkv::cpu {
namespace {

using namespace twinkv;

constexpr int64_t kRowsPerTask = 256;

float widen(float value) { return value; }

float widen(uint16_t half) {
  const auto from_bits = [](uint32_t bits) {
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  };
  const uint32_t sign = uint32_t{half} >> 15 << 31, rest = half & 0x7fff;
  if (rest < 0x0400) return (sign ? -0x1p-24f : 0x1p-24f) * static_cast<float>(rest);
  const uint32_t rebias = rest >= 0x7c00 ? 255 - 31 : 127 - 15;
  return from_bits(sign | ((rest << 13) + (rebias << 23)));
}

template <class Key>
double squared_norm(const Key* key, int64_t d) {
  double sums[8] = {};  // Independent sums, so that the loop vectorises.
  int64_t f = 0;
  for (; f + 8 <= d; f += 8) {
    for (int lane = 0; lane < 8; ++lane) {
      const double value = widen(key[f + lane]);
      sums[lane] += value * value;
    }
  }
  for (; f < d; ++f) sums[0] += double{widen(key[f])} * widen(key[f]);
  double total = 0;
  for (const double sum : sums) total += sum;
  return total;
}

// The repair of one head, as steps. Calls of one step may run in parallel.
template <class Key>
class Head {
 public:
  Head(const Args& args, int64_t index)
      : args_(args),
        index_(index),
        inputs_(args, index),
        keys_(static_cast<const Key*>(args.keys) + index * args.n * args.d) {}

  void list_kept() {
    kept_.assign(args_.n, false);
    for (int64_t i = 0; i < args_.budget; ++i) {
      const int64_t row = inputs_.retained[i];
      if (row < 0 || row >= args_.n) return report(kOutOfRange);
      if (kept_[row]) report(kRepeated);
      kept_[row] = true;
    }
    for (int32_t row = 0; row < args_.n; ++row) {
      if (!inputs_.valid(row)) continue;
      ++valid_rows_;
      if (!inputs_.position_fits(row)) report(kBadOriginalPosition);
      if (!kept_[row]) continue;
      kept_rows_.push_back(row);
      kept_positions_.push_back(static_cast<int32_t>(inputs_.position(row)));
    }
    const int64_t kept_count = kept_rows_.size();
    if (kept_count < args_.budget && kept_count < valid_rows_) report(kPaddingRetained);
    kept_keys_ = Scratch(kept_count * args_.d);
    inverse_norm_.resize(args_.n);
    best_.resize(args_.n);
    twin_.resize(args_.n);
  }

  void normalise(int64_t first, int64_t end) {
    if (fault_ < kNonFiniteKey) return;
    int64_t slot =
        std::lower_bound(kept_rows_.begin(), kept_rows_.end(), first) - kept_rows_.begin();
    for (int64_t row = first; row < end; ++row) {
      if (!inputs_.valid(row)) continue;
      const double norm = squared_norm(keys_ + row * args_.d, args_.d);
      report(key_status(norm));
      inverse_norm_[row] = key_status(norm) == kNoFault ? 1 / std::sqrt(norm) : 0;
      if (kept_[row]) write_unit(row, kept_keys_.data() + slot++ * args_.d, 1);
    }
  }

  void find_twins(const Kernels& kernels, int64_t first, int64_t end) {
    if (fault_ != kNoFault) return;
    const Scratch panel(args_.d * kernels.panel);
    int32_t positions[kMaxPanel], twin[kMaxPanel];
    float best[kMaxPanel];
    for (int lane = 0; lane < kernels.panel; ++lane) {
      const int64_t row = first + lane;
      const bool scored = row < end && inputs_.valid(row);
      positions[lane] = scored ? static_cast<int32_t>(inputs_.position(row)) : 0;
      if (scored) {
        write_unit(row, panel.data() + lane, kernels.panel);
      } else {
        for (int64_t f = 0; f < args_.d; ++f) panel.data()[f * kernels.panel + lane] = 0;
      }
    }
    kernels.find_twins({panel.data(), positions, kept_keys_.data(), kept_positions_.data(),
                        static_cast<int64_t>(kept_rows_.size()), args_.d, narrow_window(args_),
                        best, twin});
    for (int64_t row = first; row < end; ++row) {
      best_[row] = clamp_cosine(best[row - first]);
      twin_[row] = twin[row - first] < 0 ? -1 : kept_rows_[twin[row - first]];
    }
  }

  void swap() {
    if (fault_ != kNoFault) return write_refusal(args_, index_, fault_, 0, 1);
    std::vector<uint64_t> orphans, donors;
    for (int32_t row = 0, place = 0; row < args_.n; ++row) {
      if (!inputs_.valid(row)) continue;
      const Role its =
          role(args_, best_[row], kept_[row], is_protected(args_, place++, valid_rows_));
      if (its == kBystander) continue;
      (its == kOrphan ? orphans : donors).push_back(ticket(its, best_[row], row));
    }
    args_.orphan_count[index_] = orphans.size();
    args_.donor_count[index_] = donors.size();
    args_.status[index_] = kOk;

    int64_t swaps = most_swaps(args_, orphans.size(), donors.size());
    if (swaps > 0) {
      std::sort(orphans.begin(), orphans.end());
      std::sort(donors.begin(), donors.end());
    }
    if (args_.keep_twins) {
      std::vector<uint8_t> fate(args_.n);
      swaps = spare_twins(donors.data(), donors.size(), swaps, twin_.data(), fate.data());
    }
    for (int64_t slot = 0; slot < swap_slots(args_); ++slot) {
      const int32_t orphan = slot < swaps ? row_of(orphans[slot]) : -1;
      const int32_t donor = slot < swaps ? row_of(donors[slot]) : -1;
      write_receipt(args_, index_, slot, orphan, donor, best_.data());
      if (slot < swaps) std::swap(kept_[orphan], kept_[donor]);
    }
    int64_t* repaired = args_.repaired + index_ * args_.budget;
    for (int64_t row = 0; row < args_.n; ++row) {
      if (kept_[row]) *repaired++ = row;
    }
  }

 private:
  void report(Status status) {
    Status seen = fault_;
    while (status < seen && !fault_.compare_exchange_weak(seen, status)) {
    }
  }

  void write_unit(int64_t row, float* unit, int64_t stride) const {
    const Key* key = keys_ + row * args_.d;
    const double scale = inverse_norm_[row];
    for (int64_t f = 0; f < args_.d; ++f)
      unit[f * stride] = static_cast<float>(widen(key[f]) * scale);
  }

  const Args& args_;
  const int64_t index_;
  const HeadInputs inputs_;
  const Key* const keys_;
  std::atomic<Status> fault_{kNoFault};
  int64_t valid_rows_ = 0;
  std::vector<uint8_t> kept_;
  std::vector<int32_t> kept_rows_, kept_positions_;  // Without padding, in order.
  Scratch kept_keys_;
  std::vector<double> inverse_norm_;
  std::vector<float> best_;
  std::vector<int32_t> twin_;
};

template <class Key>
void repair_heads(const Args& args, const Kernels& kernels, const Workers& workers) {
  const int64_t count = args.batch * args.heads;
  std::vector<std::unique_ptr<Head<Key>>> heads;
  for (int64_t index = 0; index < count; ++index) {
    heads.push_back(std::make_unique<Head<Key>>(args, index));
  }
  const auto each_rows = [&](int64_t rows, double cost, const auto& step) {
    const int64_t parts = ceil_div(args.n, rows);
    workers.run(count * parts, cost, [&](int64_t task) {
      const int64_t first = task % parts * rows;
      step(*heads[task / parts], first, std::min(first + rows, args.n));
    });
  };
  const double rows = static_cast<double>(count) * args.n, scalar = 8 * Workers::kElementCost;
  workers.run(count, rows * scalar, [&](int64_t index) { heads[index]->list_kept(); });
  each_rows(kRowsPerTask, rows * args.d * scalar,
            [](Head<Key>& head, int64_t first, int64_t end) { head.normalise(first, end); });
  each_rows(
      kernels.panel, rows * args.d * args.budget,
      [&](Head<Key>& head, int64_t first, int64_t end) { head.find_twins(kernels, first, end); });
  workers.run(count, rows * 16 * scalar, [&](int64_t index) { heads[index]->swap(); });
}

void repair(const Args& args, const Kernels& kernels, const Workers& workers) {
  if (const Status refusal = argument_status(args)) {
    for (int64_t head = 0; head < args.batch * args.heads; ++head) {
      write_refusal(args, head, refusal, 0, 1);
    }
  } else if (args.half_keys) {
    repair_heads<uint16_t>(args, kernels, workers);
  } else {
    repair_heads<float>(args, kernels, workers);
  }
}

}  // namespace

ort::Operator twinkv_repair() {
  return signature(kProvider, [](const ort::Attributes&) -> ort::Kernel {
    return [&kernels = choose_kernels()](const ort::Call& call) {
      repair(read_node(call), kernels, Workers(call.context()));
    };
  });
}

}  // namespace ortkv::cpu

const char* ortkv_twinkv_cpu(const ortkv_twinkv_args* args) {
  using namespace ortkv;
  return message_if_fails([&] {
    twinkv::require_supported_sizes(*args);
    cpu::repair(*args, cpu::choose_kernels(), cpu::Workers());
  });
}
