// TwinKVRepair on the device: list the kept keys, score, sort and swap, with no trip to the host.
// Threads meet only in integer atomics whose result does not depend on their order.
#include "cuda/scoring.h"
#include "errors.h"

namespace ortkv::cuda {
namespace {

// A thread's share of a head's rows.
struct Span {
  int32_t first, end;

  ORTKV_DEVICE Span(int64_t n, int thread)
      : first(static_cast<int32_t>(n * thread / kBlockThreads)),
        end(static_cast<int32_t>(n * (thread + 1) / kBlockThreads)) {}
};

struct Count {
  int32_t before, total;
};

// The sum of `own` over the earlier threads of the block, and over all of them.
ORTKV_DEVICE Count count_in_block(int32_t own, int thread) {
  ORTKV_BLOCK_SHARED int32_t counts[kBlockThreads];
  counts[thread] = own;
  sync_block();
  Count count{};
  for (int other = 0; other < kBlockThreads; ++other) {
    if (other == thread) count.before = count.total;
    count.total += counts[other];
  }
  sync_block();
  return count;
}

// A block for each head.
struct ListKept {
  Workspace w;

  ORTKV_DEVICE void operator()(int64_t head, int thread) const {
    const Args& args = w.args;
    const HeadInputs inputs(args, head);
    Summary* summary = w.summary[head];
    int32_t* times_kept = w.times_kept[head];
    if (thread == 0) *summary = {kNoFault, 0, 0, 0};
    for (int64_t row = thread; row < args.n; row += kBlockThreads) {
      times_kept[row] = 0;
      w.fate[head][row] = 0;
      w.leader[head][row] = 0;
      w.positions[head][row] = inputs.position_fits(row) ? inputs.position(row) : 0;
    }
    sync_block();
    for (int64_t i = thread; i < args.budget; i += kBlockThreads) {
      const int64_t row = inputs.retained[i];
      if (row < 0 || row >= args.n) {
        atomic_min(&summary->fault, kOutOfRange);
      } else if (atomic_add(times_kept + row, 1) > 0) {
        atomic_min(&summary->fault, kRepeated);
      }
    }
    sync_block();

    const Span span(args.n, thread);
    int32_t own_valid = 0, own_kept = 0;
    for (int32_t row = span.first; row < span.end; ++row) {
      if (!inputs.valid(row)) continue;
      ++own_valid;
      own_kept += times_kept[row] > 0;
      if (!inputs.position_fits(row)) atomic_min(&summary->fault, kBadOriginalPosition);
    }
    const Count valid = count_in_block(own_valid, thread), kept = count_in_block(own_kept, thread);
    for (int32_t row = span.first, place = valid.before, slot = kept.before; row < span.end;
         ++row) {
      if (!inputs.valid(row)) continue;
      w.is_protected[head][row] = is_protected(args, place++, valid.total);
      if (times_kept[row] == 0) continue;
      w.kept_rows[head][slot] = row;
      w.kept_positions[head][slot++] = w.positions[head][row];
    }
    if (thread != 0) return;
    summary->kept = kept.total;
    if (kept.total < args.budget && kept.total < valid.total) {
      atomic_min(&summary->fault, kPaddingRetained);
    }
  }
};

// A thread for each ticket.
struct IssueTickets {
  Workspace w;

  ORTKV_DEVICE void operator()(int64_t index) const {
    const int64_t head = index / w.tickets.length;
    const int32_t row = static_cast<int32_t>(index % w.tickets.length);
    w.tickets[head][row] = UINT64_MAX;
    if (row >= w.args.n || w.refused(head) || !HeadInputs(w.args, head).valid(row)) return;
    const uint64_t leader = w.leader[head][row];
    const float best = leader ? clamp_cosine(leader_score(leader)) : -1;
    w.best[head][row] = best;
    w.twin[head][row] = leader ? w.kept_rows[head][leader_slot(leader)] : -1;
    const Role its = role(w.args, best, w.times_kept[head][row], w.is_protected[head][row]);
    w.tickets[head][row] = ticket(its, best, row);
    if (its == kOrphan) atomic_add(&w.summary[head]->orphans, 1);
    if (its == kDonor) atomic_add(&w.summary[head]->donors, 1);
  }
};

// One layer of a bitonic sorting network over every head's tickets. A thread for each pair.
struct SortLayer {
  uint64_t* tickets;
  int64_t length, run, distance;

  ORTKV_DEVICE void operator()(int64_t pair) const {
    const int64_t low = pair + (pair & -distance), high = low + distance;
    const bool ascending = (low & (length - 1) & run) == 0;
    const uint64_t a = tickets[low], b = tickets[high];
    if ((a > b) == ascending) tickets[low] = b, tickets[high] = a;
  }
};

// A block for each head.
struct Swap {
  Workspace w;

  ORTKV_DEVICE void operator()(int64_t head, int thread) const {
    const Args& args = w.args;
    const Summary summary = *w.summary[head];
    if (summary.fault != kNoFault) {
      return write_refusal(args, head, summary.fault, thread, kBlockThreads);
    }
    const uint64_t* orphans = w.tickets[head];
    uint64_t* donors = w.tickets[head] + summary.orphans;
    ORTKV_BLOCK_SHARED int64_t swaps;
    if (thread == 0) {
      args.orphan_count[head] = summary.orphans;
      args.donor_count[head] = summary.donors;
      args.status[head] = kOk;
      swaps = most_swaps(args, summary.orphans, summary.donors);
      if (args.keep_twins) {
        swaps = spare_twins(donors, summary.donors, swaps, w.twin[head], w.fate[head]);
      }
    }
    sync_block();

    int32_t* kept = w.times_kept[head];
    for (int64_t slot = thread; slot < swap_slots(args); slot += kBlockThreads) {
      const int32_t orphan = slot < swaps ? row_of(orphans[slot]) : -1;
      const int32_t donor = slot < swaps ? row_of(donors[slot]) : -1;
      write_receipt(args, head, slot, orphan, donor, w.best[head]);
      if (slot < swaps) kept[orphan] = 1, kept[donor] = 0;
    }
    sync_block();

    const Span span(args.n, thread);
    int32_t own = 0;
    for (int32_t row = span.first; row < span.end; ++row) own += kept[row];
    int64_t* repaired = args.repaired + head * args.budget + count_in_block(own, thread).before;
    for (int32_t row = span.first; row < span.end; ++row) {
      if (kept[row]) *repaired++ = row;
    }
  }
};

// A block for each head.
struct Refuse {
  Args args;

  ORTKV_DEVICE void operator()(int64_t head, int thread) const {
    write_refusal(args, head, argument_status(args), thread, kBlockThreads);
  }
};

void queue_repair(const Workspace& w, void* stream) {
  if (w.heads == 0) return;
  if (argument_status(w.args) != kOk) return for_each_block(stream, w.heads, Refuse{w.args});
  for_each_block(stream, w.heads, ListKept{w});
  for_each_index(stream, w.heads * w.args.n, Normalise{w});
  for_each_index(stream, w.heads * w.row_fragments.length / 2, Pack{w, false});
  for_each_index(stream, w.heads * w.kept_fragments.length / 2, Pack{w, true});
  for_each_block(stream, w.heads * ceil_div(w.row_groups, Score::kGroupsInBlock), Score{w});
  const int64_t length = w.tickets.length;
  for_each_index(stream, w.heads * length, IssueTickets{w});
  for (int64_t run = 2; run <= length; run *= 2) {
    for (int64_t distance = run / 2; distance > 0; distance /= 2) {
      for_each_index(stream, w.heads * length / 2,
                     SortLayer{w.tickets.data, length, run, distance});
    }
  }
  for_each_block(stream, w.heads, Swap{w});
}

}  // namespace
}  // namespace ortkv::cuda

size_t ortkv_twinkv_cuda_workspace(const ortkv_twinkv_args* args) {
  size_t bytes = 0;  // Sizes that are not supported need none. The repair reports them.
  ortkv::message_if_fails([&] {
    ortkv::twinkv::require_supported_sizes(*args);
    bytes = ortkv::cuda::Workspace(*args, nullptr).bytes;
  });
  return bytes;
}

const char* ortkv_twinkv_cuda(const ortkv_twinkv_args* args, void* workspace, void* stream) {
  return ortkv::message_if_fails([&] {
    ortkv::twinkv::require_supported_sizes(*args);
    ortkv::cuda::queue_repair(ortkv::cuda::Workspace(*args, workspace), stream);
  });
}
