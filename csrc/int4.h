// The W4A8 kernels, which are those of int8.h with two weights in a byte.
//
// A byte's low half belongs to a panel's left vector, and its high half to the right one. Packing
// adds 8 to each weight. A panel ends with the sum of each of its columns.

using Longs = int64_t __attribute__((vector_size(8 * kLanes)));

template <>
struct Packing<Int4Product> {
  static constexpr int64_t kStep = kInt8Step / 2;
  static constexpr uint32_t kShift = 8;

  static constexpr int64_t panel_bytes(int64_t depth) { return (depth + 2) * kStep; }

  static ALWAYS_INLINE void load_step(const int8_t* from, Quads& left, Quads& right) {
    const Words both = load_bits<Words>(from);
    left = as_quads(both & 0x0f0f0f0f);
    right = as_quads(both >> 4 & 0x0f0f0f0f);
  }

  // An NPU subtracts 8 from each input, and relies on the bias to undo that. The sums here are
  // exact, so only what the bias has too much or too little is added.
  template <class T>
  static __attribute__((noinline)) void scale(const Int4Product& p, const uint32_t* sums,
                                              int64_t row, int64_t first, int64_t end) {
    const int64_t depth = ceil_div(p.inputs, kQuad);
    for (int64_t c = first; c < end; c += kLanes) {
      Longs encoded{};
      if (end - c >= kLanes)
        encoded = load_bits<Longs>(p.scales + c);
      else
        for (int64_t i = c; i < end; ++i) encoded[i - c] = p.scales[i];
      const Floats scales = Floats(__builtin_convertvector(encoded, Words) & kScaleBits);
      const int8_t* totals = p.packed + c / kInt8Panel * panel_bytes(depth) + depth * kStep;
      const Ints total = load_bits<Ints>(totals + c % kInt8Panel * sizeof(int32_t));
      const Floats right_bias = __builtin_convertvector(8 * total, Floats) * scales;
      const Floats bias = load_some(p.bias + c, end - c);
      Floats values = __builtin_convertvector(load_bits<Ints>(sums + c - first), Floats) * scales;
      values = bias == right_bias ? values : values + (bias - right_bias);
      store_some(row_of<T>(p.out, row) + c, values * p.token_scales[row], end - c);
    }
  }
};

inline void pack_int4(const uint8_t* weight, int64_t outputs, int64_t inputs, int8_t* packed) {
  using Weights = Packing<Int4Product>;
  const int64_t depth = ceil_div(inputs, kQuad);
#pragma omp parallel for
  for (int64_t panel = 0; panel < ceil_div(outputs, kInt8Panel); ++panel) {
    int8_t* to = packed + panel * Weights::panel_bytes(depth);
    int32_t totals[kInt8Panel] = {};
    for (int64_t input = 0; input < depth * kQuad; ++input) {
      const auto shifted = [&](int lane) {
        const int64_t column = panel * kInt8Panel + lane;
        const bool exists = column < outputs && input < inputs;
        const int bits = exists ? weight[(input * outputs + column) / 2] >> column % 2 * 4 & 15 : 0;
        totals[lane] += (bits ^ 8) - 8;
        return bits ^ 8;
      };
      for (int lane = 0; lane < kLanes; ++lane)
        to[input / kQuad * Weights::kStep + lane * kQuad + input % kQuad] =
            int8_t(shifted(lane) | shifted(lane + kLanes) << 4);
    }
    std::memcpy(to + depth * Weights::kStep, totals, sizeof totals);
  }
}

// Streams each group's weights once, and only if it has rows.
inline void int4_matmul(const Int4Product& whole, const int64_t* ends, int64_t groups) {
  const int64_t outputs = whole.out.columns, depth = ceil_div(whole.inputs, kQuad);
  const int64_t bytes = ceil_div(outputs, kInt8Panel) * Packing<Int4Product>::panel_bytes(depth);
  with_type(whole.out.dtype, [&]<class T>(T) {
#pragma omp parallel if (whole.out.rows * bytes > 1 << 16)
    for (int64_t group = 0; group < groups; ++group) {
      Int4Product p = whole;
      p.packed += group * bytes;
      p.scales += group * outputs;
      p.bias += group * outputs;
      for (int64_t row = group ? ends[group - 1] : 0; row < ends[group]; row += kInt8RowsAtOnce)
        int8_rows<T>(p, row, std::min(kInt8RowsAtOnce, ends[group] - row));
    }
  });
}

constexpr Int8Kernels kInt8Kernels{kInt8Panel,  dynamic_quant, static_quant, pack_int8,
                                   int8_matmul, pack_int4,     int4_matmul};
