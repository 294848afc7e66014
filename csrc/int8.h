// The W8A8 kernels, which round rows to int8 and multiply them by packed int8 weights.
//
// The sums are integers, so a row's bits depend neither on the other rows nor on the tiling. A
// panel holds kInt8Panel output columns, four inputs (a quad) at a time, as the dot product
// instructions take them.

using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));

constexpr int kInt8Panel = 2 * kLanes, kQuad = 4;
constexpr int64_t kInt8Step = kInt8Panel * kQuad;  // in bytes
constexpr int64_t kInt8Prefetch = 2048;            // bytes in flight, over a tile's panels
constexpr int64_t kInt8RowsAtOnce = 144;

// Quads holds four weights in each lane. A row holds four inputs in kQuadWords words. Sums wrap
// around on overflow.
#if defined(ISA_VNNI) || defined(ISA_DOT)
constexpr int kQuadWords = 1, kInt8TileRows = 12;
using Quads = Words;

ALWAYS_INLINE Quads as_quads(Words bytes) { return bytes; }

ALWAYS_INLINE void spread_quad(uint32_t quad, uint32_t* to) { *to = quad; }

ALWAYS_INLINE Words add_dots(Words sums, Quads weights, const uint32_t* x) {
#if defined(ISA_VNNI)
  // With the intrinsic, GCC 12 copies each sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(Words{} + *x));
  return sums;
#else
  return Words(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(Words{} + *x)));
#endif
}
#else
// Without a dot product the bytes are multiplied in 16 bits, since x86's byte product saturates.
constexpr int kQuadWords = 2, kInt8TileRows = kRegisters >= 32 ? 8 : 4;
struct Quads {
  Halves even, odd;
};

ALWAYS_INLINE Quads as_quads(Words bytes) { return {Halves(bytes) & 0xff, Halves(bytes) >> 8}; }

ALWAYS_INLINE void spread_quad(uint32_t quad, uint32_t* to) {
  const auto widened = [=](int byte) { return uint32_t(uint16_t(int8_t(quad >> 8 * byte))); };
  to[0] = widened(0) | widened(2) << 16;
  to[1] = widened(1) | widened(3) << 16;
}

ALWAYS_INLINE Words pair_dots(Halves weights, uint32_t x) {
#if defined(ISA_AVX512)
  return Words(_mm512_madd_epi16(__m512i(weights), _mm512_set1_epi32(x)));
#elif defined(ISA_AVX2)
  return Words(_mm256_madd_epi16(__m256i(weights), _mm256_set1_epi32(x)));
#else
  const Words products = Words(weights * Halves(Words{} + x));
  return Words((Ints(products << 16) >> 16) + (Ints(products) >> 16));
#endif
}

ALWAYS_INLINE Words add_dots(Words sums, Quads weights, const uint32_t* x) {
  return sums + pair_dots(weights.even, x[0]) + pair_dots(weights.odd, x[1]);
}
#endif

// VNNI takes one operand unsigned, and unsigned bytes are also cheaper to widen. So packing adds
// kWeightShift to each weight, and a row's sums start at -kWeightShift times the sum of its inputs.
#if defined(ISA_DOT)
constexpr uint32_t kWeightShift = 0;
#else
constexpr uint32_t kWeightShift = 128;
#endif

// Stores values as int8, saturated and rounded to the nearest, with ties to even. NaN gives 0.
ALWAYS_INLINE void store_rounded(int8_t* to, Floats values, int64_t count) {
  constexpr float kRounder = 0x1.8p23f;  // leaves the integer in the lowest bits
  values = values == values ? values : Floats{};
  values = larger(values < 127.0f ? values : splat(127), splat(-128));
  const Bytes bytes = __builtin_convertvector(Ints(values + kRounder), Bytes);
  if (count >= kLanes) return void(__builtin_memcpy(to, &bytes, sizeof bytes));
  for (int64_t i = 0; i < count; ++i) to[i] = bytes[i];
}

inline void dynamic_quant(const Matrix& x, int8_t* out, float* scales) {
  with_type(x.dtype, [&]<class T>(T) {
#pragma omp parallel for if (x.rows * x.columns > 1 << 16)
    for (int64_t row = 0; row < x.rows; ++row) {
      const T* from = row_of<T>(x, row);
      Ints peaks{};  // compared as integers, so that a NaN reaches the scale and then the product
      for (int64_t c = 0; c < x.columns; c += kLanes) {
        const Ints sizes = Ints(load_some(from + c, x.columns - c)) & 0x7fffffff;
        peaks = sizes > peaks ? sizes : peaks;
      }
      int32_t peak = 0;
      for (int lane = 0; lane < kLanes; ++lane) peak = std::max(peak, peaks[lane]);
      const float scale = scales[row] = std::bit_cast<float>(peak) / 127;
      for (int64_t c = 0; c < x.columns; c += kLanes)
        store_rounded(out + row * x.columns + c, load_some(from + c, x.columns - c) / scale,
                      x.columns - c);
    }
  });
}

inline void static_quant(const Matrix& x, const void* factors, const void* offsets, int8_t* out) {
  with_type(x.dtype, [&]<class T>(T) {
#pragma omp parallel for if (x.rows * x.columns > 1 << 16)
    for (int64_t row = 0; row < x.rows; ++row)
      for (int64_t c = 0; c < x.columns; c += kLanes) {
        const auto at = [&](const void* values) {
          return load_some(static_cast<const T*>(values) + c, x.columns - c);
        };
        store_rounded(out + row * x.columns + c, at(row_of<T>(x, row)) * at(factors) + at(offsets),
                      x.columns - c);
      }
  });
}

// Returns the four values from `first` on as one word, with zeros past the row's end.
ALWAYS_INLINE uint32_t quad_at(const int8_t* row, int64_t first, int64_t size) {
  if (first + kQuad <= size) return load_bits<uint32_t>(row + first);
  uint32_t quad = 0;
  for (int64_t i = first; i < size; ++i) quad |= uint32_t(uint8_t(row[i])) << 8 * (i - first);
  return quad;
}

inline void pack_int8(const int8_t* weight, int64_t outputs, int64_t inputs, int8_t* packed) {
  const int64_t depth = ceil_div(inputs, kQuad);
#pragma omp parallel for
  for (int64_t panel = 0; panel < ceil_div(outputs, kInt8Panel); ++panel)
    for (int lane = 0; lane < kInt8Panel; ++lane) {
      const int64_t row = panel * kInt8Panel + lane;
      for (int64_t k = 0; k < depth; ++k) {
        uint32_t quad = row < outputs ? quad_at(weight + row * inputs, k * kQuad, inputs) : 0;
        quad ^= kWeightShift * 0x01010101;
        __builtin_memcpy(packed + (panel * depth + k) * kInt8Step + lane * kQuad, &quad, kQuad);
      }
    }
}

// How the weights of a kind of product are stored. int4.h has the other kind.
template <class Product>
struct Packing;

template <>
struct Packing<Int8Product> {
  static constexpr int64_t kStep = kInt8Step;  // the bytes of a panel's weights for one quad
  static constexpr uint32_t kShift = kWeightShift;

  static constexpr int64_t panel_bytes(int64_t depth) { return depth * kStep; }

  static ALWAYS_INLINE void load_step(const int8_t* from, Quads& left, Quads& right) {
    left = as_quads(load_bits<Words>(from));
    right = as_quads(load_bits<Words>(from + kStep / 2));
  }

  // Scales one row's integer sums to floats. It is never inlined, because each copy could round
  // differently, by fusing a multiplication and an addition or not.
  template <class T>
  static __attribute__((noinline)) void scale(const Int8Product& p, const uint32_t* sums,
                                              int64_t row, int64_t first, int64_t end) {
    for (int64_t c = first; c < end; c += kLanes) {
      Words exact = load_bits<Words>(sums + c - first);
      if (p.integer_bias && end - c >= kLanes)
        exact += load_bits<Words>(p.integer_bias + c);
      else if (p.integer_bias)
        for (int64_t i = c; i < end; ++i) exact[i - c] += p.integer_bias[i];
      Floats values = __builtin_convertvector(Ints(exact), Floats);
      with_type(p.scale_type, [&]<class Scale>(Scale) {
        values *= load_some(static_cast<const Scale*>(p.scales) + c, end - c);
      });
      if (p.token_scales) values *= p.token_scales[row];
      if (p.bias) values += load_some(p.bias + c, end - c);
      store_some(row_of<T>(p.out, row) + c, values, end - c);
    }
  }
};

struct Int8Tile {
  const uint32_t* x;  // each row's initial sum, then [depth, rows, kQuadWords]
  const int8_t* panels;
  int64_t depth, prefetch, prefetch_step;
  uint32_t* sums;  // [rows, panels * kInt8Panel]
};

// As in linear.h, several streams keep more cache lines in flight.
constexpr int int8_panels_at_once(int64_t rows) {
  return 4 * rows <= (kLanes == 16 ? kInt8TileRows : 4) ? 4 : 2 * rows <= kInt8TileRows ? 2 : 1;
}

struct Int8Streams {
  int64_t panels;  // that a tile reads at once
  int64_t ahead;   // bytes in flight, over those panels
};

// With AVX-512's long steps, AMD's cores read one stream fastest, and Intel's several. Where the
// rows leave room for only one, Intel's have to look further ahead.
inline Int8Streams int8_streams(int64_t rows) {
  const int64_t panels = int8_panels_at_once(rows);
#if defined(ISA_AVX512)
  if (!__builtin_cpu_is("intel")) return {1, kInt8Prefetch};
  if (panels == 1) return {1, 4 * kInt8Prefetch};
#endif
  return {panels, kInt8Prefetch};
}

template <class Weights, int kRows, int kPanels>
void sum_tile(const Int8Tile& tile) {
  Words sums[kRows][2 * kPanels];
#pragma GCC unroll 12
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 8
    for (int v = 0; v < 2 * kPanels; ++v) sums[r][v] = Words{} + tile.x[r];
  const uint32_t* x = tile.x + kRows;
  int64_t ahead = tile.prefetch;
  for (int64_t k = 0; k < tile.depth; ++k, x += kRows * kQuadWords, ahead += tile.prefetch_step)
#pragma GCC unroll 4
    for (int p = 0; p < kPanels; ++p) {
      const int8_t* panel = tile.panels + p * Weights::panel_bytes(tile.depth);
#pragma GCC unroll 2
      for (int64_t line = 0; line < Weights::kStep; line += 64) prefetch(panel, ahead + line);
      Quads left, right;
      Weights::load_step(panel + k * Weights::kStep, left, right);
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        sums[r][2 * p] = add_dots(sums[r][2 * p], left, x + r * kQuadWords);
        sums[r][2 * p + 1] = add_dots(sums[r][2 * p + 1], right, x + r * kQuadWords);
      }
    }
#pragma GCC unroll 12
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 8
    for (int v = 0; v < 2 * kPanels; ++v) {
      const Words each = sums[r][v];
      __builtin_memcpy(tile.sums + (r * 2 * kPanels + v) * kLanes, &each, sizeof each);
    }
}

template <class Weights, int kRows = kInt8TileRows>
void sum_rows(const Int8Tile& tile, int64_t rows, bool several_panels) {
  if constexpr (kRows > 1)
    if (rows < kRows) return sum_rows<Weights, kRows - 1>(tile, rows, several_panels);
  if (several_panels) return sum_tile<Weights, kRows, int8_panels_at_once(kRows)>(tile);
  sum_tile<Weights, kRows, 1>(tile);
}

template <class Product>
void interleave_quads(const Product& p, int64_t first_row, int64_t rows, uint32_t* to) {
  constexpr uint32_t kShift = Packing<Product>::kShift;
  for (int64_t r = 0; r < rows; ++r) {
    const int8_t* from = p.x + (first_row + r) * p.inputs;
    uint32_t total = 0;
    for (int64_t i = 0; kShift && i < p.inputs; ++i) total += from[i];
    to[r] = -kShift * total;
    for (int64_t k = 0; k < ceil_div(p.inputs, kQuad); ++k)
      spread_quad(quad_at(from, k * kQuad, p.inputs), to + rows + (k * rows + r) * kQuadWords);
  }
}

// Each thread of a team calls this, and takes its share of the panels.
template <class T, class Product>
void int8_rows(const Product& p, int64_t first_row, int64_t rows) {
  using Weights = Packing<Product>;
  const int64_t depth = ceil_div(p.inputs, kQuad), width = 1 + depth * kQuadWords;
  const int64_t panels = ceil_div(p.out.columns, kInt8Panel),
                panel_bytes = Weights::panel_bytes(depth);
  const int64_t tiles = ceil_div(rows, kInt8TileRows);
  const Int8Streams streams = int8_streams(rows);
  const int64_t group = streams.panels;
  const auto tile_start = [&](int64_t t) { return t * rows / tiles; };
  thread_local std::vector<uint32_t> inputs;
  if (int64_t(inputs.size()) < rows * width) inputs.resize(rows * width);
  for (int64_t t = 0; t < tiles; ++t)
    interleave_quads(p, first_row + tile_start(t), tile_start(t + 1) - tile_start(t),
                     &inputs[tile_start(t) * width]);

  const auto run = [&](int64_t panel, int64_t count, int64_t t) {
    uint32_t sums[kInt8TileRows * kInt8Panel];
    // Several tiles reread this panel from the cache while they share fetching the next.
    const int64_t ahead = tiles > 1 ? panel_bytes + t * panel_bytes / tiles : streams.ahead / count;
    const int64_t start = tile_start(t), height = tile_start(t + 1) - start;
    sum_rows<Weights>({&inputs[start * width], p.packed + panel * panel_bytes, depth, ahead,
                       ceil_div(Weights::kStep, tiles), sums},
                      height, count > 1);
    for (int64_t r = 0; r < height; ++r)
      Weights::template scale<T>(p, sums + r * count * kInt8Panel, first_row + start + r,
                                 panel * kInt8Panel,
                                 std::min((panel + count) * kInt8Panel, p.out.columns));
  };
#pragma omp for schedule(guided, 2) nowait
  for (int64_t first = 0; first < panels; first += group) {
    const int64_t count = first + group <= panels ? group : 1;
    for (int64_t panel = first; panel < std::min(first + group, panels); panel += count)
      for (int64_t t = 0; t < tiles; ++t) run(panel, count, t);
  }
}

// Streams each group's weights once, and only if it has rows. A linear layer is one group.
inline void int8_matmul(const Int8Product& whole, const int64_t* ends, int64_t groups) {
  const int64_t outputs = whole.out.columns;
  const int64_t bytes = ceil_div(outputs, kInt8Panel) * ceil_div(whole.inputs, kQuad) * kInt8Step;
  const int64_t scale_bytes = outputs * (whole.scale_type == DType::kFloat32 ? 4 : 2);
  with_type(whole.out.dtype, [&]<class T>(T) {
#pragma omp parallel if (whole.out.rows * bytes > 1 << 17)
    for (int64_t group = 0; group < groups; ++group) {
      Int8Product p = whole;
      p.packed += group * bytes;
      p.scales = static_cast<const char*>(p.scales) + group * scale_bytes;
      if (p.integer_bias) p.integer_bias += group * outputs;
      for (int64_t row = group ? ends[group - 1] : 0; row < ends[group]; row += kInt8RowsAtOnce)
        int8_rows<T>(p, row, std::min(kInt8RowsAtOnce, ends[group] - row));
    }
  });
}
