// Matrix products in which each lane belongs to one query, for attention with a single KV head.
//
// All queries share each key, so a key is broadcast as it lies in memory and is never transposed.
// Lanes do not mix, and so a query's bits do not depend on the queries beside it.

constexpr int64_t kKeysAtOnce = 64;  // divides every block size

template <int kVectors>
constexpr int kProductRows = kRegisters / 2 / kVectors;

// The number of Terms that hold so many values.
template <class Term>
constexpr int64_t terms_in(int64_t values) {
  return std::is_same_v<Term, Pair> ? values / 2 : values;
}

// Adds a[row * kRowStride + k * kDepthStride] * b[k] to each row's sums, for all k below `depth`.
// `b` is [depth, kVectors, kLanes].
template <class Term, int kRowStride, int kDepthStride, int kRows, int kVectors>
ALWAYS_INLINE void add_products(const float* a, const float* b, int64_t depth,
                                Floats (&sums)[kRows][kVectors]) {
  for (int64_t k = 0; k < depth; ++k, a += kDepthStride, b += kVectors * kLanes)
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      const Floats term = splat_bits(a + row * kRowStride);
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v)
        sums[row][v] = multiply_add<Term>(load(b + v * kLanes), term, sums[row][v]);
    }
}

// Writes `size` values as Terms. Only int8 values are multiplied by `scale`.
template <class Term, class T>
ALWAYS_INLINE void copy_as_terms(const T* from, int64_t size, float* to, float scale = 1) {
  if constexpr (std::is_same_v<T, int8_t>) {
    using Value = std::conditional_t<std::is_same_v<Term, Pair>, BFloat, float>;
    for (int64_t d = 0; d < size; d += kLanes)
      store(reinterpret_cast<Value*>(to) + d, load(from + d) * scale);
  } else {
    for (int64_t d = 0; d < terms_in<Term>(size); d += kLanes)
      store(to + d, load(reinterpret_cast<const Term*>(from) + d));
  }
}

// Transposes [kLanes, depth] into one vector of lanes for each k, `stride` floats apart.
ALWAYS_INLINE void spread_over_lanes(const float* rows, int64_t depth, float* to, int64_t stride) {
  for (int64_t k = 0; k < depth; k += kLanes) {
    Floats square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = load(rows + i * depth + k);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) store(to + (k + i) * stride, square[i]);
  }
}

// Hands out consecutive pieces of a thread's working memory.
struct Pieces {
  float* unused;
  float* take(int64_t floats) { return std::exchange(unused, unused + floats); }
};
