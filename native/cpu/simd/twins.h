// The keys being scored lie across the lanes, so each one's running best needs no reduction.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/tile.h"
#include "twinkv/rules.h"

namespace ortkv::cpu {
namespace {

void find_twins(const TwinSearch& search) {
  int32_t lowest = INT32_MAX, highest = 0;
  for (int lane = 0; lane < kPanel; ++lane) {
    lowest = smaller(lowest, search.positions[lane]);
    highest = larger(highest, search.positions[lane]);
    search.best[lane] = twinkv::kNoTwin;
    search.twin[lane] = -1;
  }
  const int64_t near_from = int64_t{lowest} - search.window;
  const int64_t near_to = int64_t{highest} + search.window;
  const Scalars kept{search.kept, search.d, 1};

  in_pieces<kTileRows<kVectors>>(0, search.kept_count, [&](auto size, int64_t first) ORTKV_LAMBDA {
    constexpr int kRows = decltype(size)::value;
    const int32_t* kept_positions = search.kept_positions + first;
    bool near = false;
    for (int r = 0; r < kRows; ++r) {
      near |= (kept_positions[r] >= near_from) & (kept_positions[r] <= near_to);
    }
    Tile<kRows, kVectors> tile(kept, first, search.panel, kPanel, search.d);
    if (near) {
      tile.each([&](int r, int v) ORTKV_LAMBDA {
        const Ints gap = load(search.positions + v * kLanes) - kept_positions[r];
        tile.sums[r][v] =
            larger(gap, -gap) > search.window ? tile.sums[r][v] : splat(twinkv::kNoTwin);
      });
    }
    ORTKV_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Floats best = load(search.best + v * kLanes);
      Ints twin = load(search.twin + v * kLanes);
      ORTKV_UNROLL
      for (int r = 0; r < kRows; ++r) {
        // Kept keys come in order, so a tie stays with the lowest row.
        twin = tile.sums[r][v] > best ? splat(static_cast<int32_t>(first + r)) : twin;
        best = larger(tile.sums[r][v], best);
      }
      store(search.best + v * kLanes, best);
      store(search.twin + v * kLanes, twin);
    }
  });
}

}  // namespace
}  // namespace ortkv::cpu
