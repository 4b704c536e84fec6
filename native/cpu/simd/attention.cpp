// Compiled once for each instruction set, as the table ORTKV_TABLE(float_attention).
#include "cpu/simd/few_rows.h"
#include "cpu/simd/many_rows.h"

namespace ortkv::cpu {
namespace {

static_assert(kKeyBlock % kPanel == 0);

void attend(const AttentionTile& tile) {
  const bool narrow = tile.runs[0].storage != Storage::kFloats;
  if (narrow || tile.rows <= kLanes * 3 / 4) return FewRows(tile).run();
  attend_many_rows(tile);
}

template <class Stored>
void widen_rows(const char* rows, int64_t count, int64_t width, float* floats) {
  const StoredRows<Stored> stored{rows, width, count};
  for (int64_t first = 0; first < count; first += kLanes) {
    const Floats scales = stored.scales(first, lanes_until(first, count));
    for (int64_t j = first; j < smaller(first + kLanes, count); ++j) {
      for (int64_t f = 0; f < width; f += kLanes) {
        const int lanes = lanes_until(f, width);
        const Floats entries = stored.load_part(stored[j] + f, lanes);
        store_first(floats + j * width + f, entries * scales[j - first], lanes);
      }
    }
  }
}

void widen(const char* rows, Storage storage, int64_t count, int64_t width, float* floats) {
  (storage == Storage::kBytes ? widen_rows<Byte> : widen_rows<Half>)(rows, count, width, floats);
}

}  // namespace

const FloatAttention ORTKV_TABLE(float_attention){attend, widen};

}  // namespace ortkv::cpu
