// Linear layers whose products are in integers. One register tile serves any number of rows.
// Compiled once for each instruction set, as the table ORTKV_TABLE(linear).
#include "cpu/simd/epilogue.h"
#include "cpu/simd/rounded_rows.h"
#include "cpu/simd/weights.h"

namespace ortkv::cpu {
namespace {

// Some rows of x against one panel of the weights.
struct Strip {
  const float* rounded;
  int64_t row_size;
  const Word* weights;
  const uint8_t* blocks;
  const float* scales;  // [kLinearColumns]
  float* sums;          // [rows, kLinearColumns]
  // The same rows of the piece of work that this thread should get next.
  int64_t next_row, next_column;
  // The rows of x that it should round next, if any, and this panel's share of their inputs.
  const float* next_x;
  int64_t next_inputs;
};

// Starts to fetch what one row will need. Products call it between their steps, since a burst of
// requests would stall them.
ORTKV_INLINE void fetch_next(const IntegerLinear& layer, const Strip& strip, int64_t index) {
  const int64_t row = strip.next_row + index, column = strip.next_column;
  fetch_epilogue(layer, {row, row + 1, column, column + kLinearColumns});
  for (int64_t i = 0; i < strip.next_inputs; i += kLineFloats) {
    prefetch_far(strip.next_x + index * layer.k + i);
  }
}

// The weights 4 KiB on from a word of each column. That gains a fifth on Zen 3, and loses on Zen 4.
ORTKV_INLINE void fetch_ahead(const Word* weights) {
  if (kHasByteProducts) return;
  for (int c = 0; c < kLinearColumns; c += kLineFloats) prefetch(weights + 1024 + c);
}

// One or two rows leave registers for more columns, so the weights are read in their order.
template <int Rows>
constexpr int kAcross = Rows > 2 || kLanes == 16 ? kVectors : 8 / Rows;

struct Int16Product {
  using Row = WholeRow;

  template <int Rows>
  static __attribute__((noinline)) void multiply(const IntegerLinear& layer, const Strip& strip) {
    const float* const row_scales = strip.rounded + Row::words(layer);
    const float* const scales = strip.scales;
    float* const sums = strip.sums;
    for (int c = 0; c < kLinearColumns; c += kAcross<Rows> * kLanes) {
      IntegerTile<2, Rows, kAcross<Rows>> tile([](int) ORTKV_LAMBDA { return 0; });
      for (int r = 0; r < Rows; ++r) {
        const int64_t first = layer.words * r / Rows, end = layer.words * (r + 1) / Rows;
        if (c == 0) fetch_next(layer, strip, r);
        tile.add(reinterpret_cast<const Word*>(strip.rounded) + first, strip.row_size, 1,
                 strip.weights + first * kLinearColumns + c, kLinearColumns, end - first);
      }
      tile.each([&](int r, int v) ORTKV_LAMBDA {
        const int column = c + v * kLanes;
        store(sums + r * kLinearColumns + column,
              to_floats(tile.sums[r][v]) * load(scales + column) * row_scales[r * strip.row_size]);
      });
    }
  }
};

// A weight is scale * step * (integer - zero), where the zero is in 256ths of the integers' range.
template <int WeightBits, int RowBits>
struct BlockProduct {
  static constexpr int kGroup =
      RowBits == 8 && (WeightBits == 4 ? kHasSmallByteProducts : kHasByteProducts) ? 4 : 2;
  using Row = BlockRow<RowBits, kGroup>;

  template <int Rows>
  static __attribute__((noinline)) void multiply(const IntegerLinear& layer, const Strip& strip) {
    for (int i = 0; i < Rows * kLinearColumns; i += kLanes) store(strip.sums + i, Floats{});
    for (int64_t block = 0; block < layer.block_count; ++block) {
      if (block < Rows) fetch_next(layer, strip, block);
      for (int c = 0; c < kLinearColumns; c += kAcross<Rows> * kLanes) {
        add_block<Rows>(strip, block, c);
      }
      __asm__("" ::: "memory");  // Or GCC keeps a second copy of the sums on the stack.
    }
    for (int i = 0; i < Rows * kLinearColumns; i += kLanes) {
      store(strip.sums + i, load(strip.sums + i) * load(strip.scales + i % kLinearColumns));
    }
  }

 private:
  static constexpr int kWords = kWeightBlock * WeightBits / 32;  // Of weights, in a block.
  static constexpr int kParts = Row::kWords / kWords;

  // The weights in a word that meet one word of a row. The low halves of bytes come first.
  static ORTKV_INLINE Ints part_of(Ints words, int part) {
    constexpr uint32_t kMask = ((1u << WeightBits) - 1) * (kGroup == 4 ? 0x01010101 : 0x00010001);
    const int shift = kGroup == 4 ? 4 * part : part % 2 * 8 + part / 2 * 4;
    return (Ints)((Bits)words >> shift & kMask);
  }

  template <int Rows>
  static ORTKV_INLINE void add_block(const Strip strip, int64_t block, int c) {
    const float* const x = strip.rounded + block * Row::kBlockSize;
    const Word* const weights = strip.weights + block * kWords * kLinearColumns + c;
    IntegerTile<kGroup, Rows, kAcross<Rows>> tile([](int) ORTKV_LAMBDA { return 0; });
    _Pragma("GCC unroll 1")
    for (int word = 0; word < kWords; ++word) {
      if (Rows <= kFewIntegerRows && c == 0) fetch_ahead(weights + word * kLinearColumns);
      ORTKV_UNROLL
      for (int part = 0; part < kParts; ++part) {
        tile.add(reinterpret_cast<const Word*>(x) + word * kParts + part, strip.row_size,
                 [&](int v) ORTKV_LAMBDA {
                   return part_of(load_words(weights + word * kLinearColumns + v * kLanes), part);
                 });
      }
    }
    ORTKV_UNROLL
    for (int v = 0; v < kAcross<Rows>; ++v) {
      const int column = c + v * kLanes;
      const Ints pairs = load_bits(strip.blocks + 2 * (block * kLinearColumns + column));
      const Floats steps = to_floats(pairs & 255);
      const Floats zeros = to_floats(pairs >> 8) * ((1 << WeightBits) / 256.0f);
      ORTKV_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const float* const row = x + r * strip.row_size;
        float* const at = strip.sums + r * kLinearColumns + column;
        const Floats sum = to_floats(total<kGroup>(tile.sums[r][v])) - zeros * row[Row::kSum];
        store(at, sum * steps * row[Row::kScale] + load(at));
      }
    }
  }
};

// GELU(sums + bias) in place, as exactly as 16 bits can tell: the minimax polynomial for Phi is
// within 2e-5 of it. The steps of several vectors alternate, to hide their latency.
void add_bias_and_gelu(float* sums, int rows, const float* bias) {
  constexpr int kTogether = 4;
  constexpr float kTerms[] = {-5.24515853e-09f, 2.23988025e-07f, -5.62033711e-06f, 9.3583687e-05f,
                              -0.00111094699f,  0.00982859265f,  -0.0663723573f,   0.398921847f};
  for (int i = 0; i < rows * kLinearColumns; i += kTogether * kLanes) {
    Floats x[kTogether], series[kTogether];
    const auto each = [](auto visit) ORTKV_LAMBDA { Tile<1, kTogether>::each(visit); };
    each([&](int, int v) ORTKV_LAMBDA {
      x[v] = load(sums + i + v * kLanes) + load(bias + i % kLinearColumns + v * kLanes);
      series[v] = splat(5.41774195e-11f);
    });
    ORTKV_UNROLL
    for (const float term : kTerms) {
      each([&](int, int v) ORTKV_LAMBDA { series[v] = series[v] * (x[v] * x[v]) + term; });
    }
    each([&](int, int v) ORTKV_LAMBDA {
      const Floats phi = smaller(larger(series[v] * x[v] + 0.5f, Floats{}), splat(1.0f));
      store(sums + i + v * kLanes, x[v] * phi);
    });
  }
}

void copy_columns(const float* from, int64_t first, int64_t end, float* to) {
  for (int64_t c = first; c < end; c += kLanes) {
    store(to + (c - first), load_first(from + c, lanes_until(c, end)));
  }
}

template <class Product, int MostRows>
void multiply(const IntegerLinear& layer, const Region& region, const float* rounded) {
  alignas(64) float sums[MostRows * kLinearColumns];
  alignas(64) float scales[kLinearColumns] = {}, bias[kLinearColumns] = {};
  const bool gelu = layer.activation == Activation::kGelu;
  Linear epilogue = layer;
  if (gelu) epilogue.activation = Activation::kNone, epilogue.bias = nullptr;
  const int64_t height = region.end_row - region.first_row;
  const bool band = region.end_column - region.first_column == layer.n;
  Strip strip{};
  strip.row_size = Product::Row::size(layer), strip.scales = scales, strip.sums = sums;
  for (int64_t column = region.first_column; column < region.end_column; column += kLinearColumns) {
    const int64_t end = smaller(region.end_column, column + kLinearColumns);
    const int64_t first_input = band ? layer.k * column / layer.n : 0;
    copy_columns(layer.scales, column, end, scales);
    if (gelu && layer.bias) copy_columns(layer.bias, column, end, bias);
    strip.weights = static_cast<const Word*>(layer.weights) + column * layer.words;
    if (layer.blocks) strip.blocks = layer.blocks + 2 * column * layer.block_count;
    strip.next_column = end < layer.n ? end : 0;
    strip.next_inputs = band && region.end_row < layer.rows ? layer.k * end / layer.n - first_input : 0;
    in_pieces<MostRows>(region.first_row, region.end_row, [&](auto rows, int64_t row) {
      strip.rounded = rounded + (row - region.first_row) * strip.row_size;
      strip.next_row = end < layer.n ? row : row + height;
      strip.next_x = layer.x + (row + height) * layer.k + first_input;
      Product::template multiply<decltype(rows)::value>(layer, strip);
      if (gelu) add_bias_and_gelu(sums, rows.value, bias);
      finish_linear(epilogue, {row, row + rows.value, column, end}, sums, kLinearColumns);
    });
  }
}

template <class Product, int MostRows = kIntegerRows<kVectors>>
constexpr IntegerProduct kProduct{Product::Row::size, Product::Row::round,
                                  multiply<Product, MostRows>};

}  // namespace

// Few rows wait for memory, so there is time to give them 16 bits where the weights deserve it.
const IntegerLinearKernels ORTKV_TABLE(linear){
    {kProduct<BlockProduct<4, 8>>, kProduct<BlockProduct<4, 8>>},
    {kProduct<BlockProduct<8, 16>, kFewIntegerRows>, kProduct<BlockProduct<8, 8>>},
    {kProduct<Int16Product>, kProduct<Int16Product>}};

}  // namespace ortkv::cpu
