// Vectors of kLanes floats. This file is included once for each instruction set: see kernel_set.h.

#define ALWAYS_INLINE inline __attribute__((always_inline))

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};
// Two adjacent values of a row, as the processor's bfloat16 dot product takes them. That
// instruction does twice the work of a multiply-add.
struct Pair {
  BFloat first, second;
};

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls body(T{}), where T is the C++ type of `dtype`.
template <class Body>
ALWAYS_INLINE void with_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32: return body(float{});
    case DType::kFloat16: return body(Half{});
    case DType::kBFloat16: return body(BFloat{});
  }
}

// Calls body(T, Term, terms in a row). A Term is what one multiply-add takes from a row of Ts: a T,
// or a Pair. The choice ignores the number of rows, which would otherwise change a row's bits.
template <class Body>
ALWAYS_INLINE void with_terms(const Matrix& matrix, Body body) {
#if defined(ISA_BF16)
  if (matrix.dtype == DType::kBFloat16 && matrix.columns % 2 == 0)
    return body(BFloat{}, Pair{}, matrix.columns / 2);
#endif
  with_type(matrix.dtype, [&]<class T>(T) { body(T{}, T{}, matrix.columns); });
}

template <class T>
ALWAYS_INLINE T* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.stride;
}

// Returns this thread's working memory, valid until its next call. The memory is aligned, so that
// no vector in it straddles two cache lines.
inline float* scratch(size_t floats) {
  thread_local std::vector<float> memory;
  if (memory.size() < floats + 16) memory.resize(floats + 16);
  return memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % 64 / sizeof(float);
}

template <class Vector>
ALWAYS_INLINE Vector load_bits(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }

// Broadcasts 32 bits without float arithmetic, which could change them if they are not a float.
ALWAYS_INLINE Floats splat_bits(const float* from) {
  return Floats(Words{} + load_bits<uint32_t>(from));
}

// Prefetches into the L2 cache, or into L1 with a locality of 3. The address need not be valid.
template <int kLocality = 2>
ALWAYS_INLINE void prefetch(const void* from, int64_t bytes_ahead) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(from) + bytes_ahead;
  __builtin_prefetch(reinterpret_cast<void*>(address), 0, kLocality);
}

ALWAYS_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Keeps `best` where `candidate` is NaN.
ALWAYS_INLINE Floats larger(Floats candidate, Floats best) {
  return candidate > best ? candidate : best;
}

ALWAYS_INLINE Floats load(const float* from) { return load_bits<Floats>(from); }

ALWAYS_INLINE Floats load(const BFloat* from) {
#if defined(ISA_AVX512)
  return Floats(Words(_mm512_cvtepu16_epi32(load_bits<__m256i>(from))) << 16);
#elif defined(ISA_AVX2)
  return Floats(Words(_mm256_cvtepu16_epi32(load_bits<__m128i>(from))) << 16);
#else
  return Floats(__builtin_convertvector(load_bits<Shorts>(from), Words) << 16);
#endif
}

ALWAYS_INLINE Floats load(const Half* from) {
#if defined(ISA_AVX512)
  return _mm512_cvtph_ps(load_bits<__m256i>(from));
#elif defined(ISA_AVX2)
  return _mm256_cvtph_ps(load_bits<__m128i>(from));
#else
  const Words half = __builtin_convertvector(load_bits<Shorts>(from), Words);
  const Words magnitude = (half & 0x7fff) << 13;
  const Words rebiased = Words(Floats(magnitude) * 0x1p112f);
  const Words value = magnitude >= 0x0f800000 ? (magnitude | 0x7f800000) : rebiased;
  return Floats(value | ((half & 0x8000) << 16));
#endif
}

ALWAYS_INLINE Floats load(const int8_t* from) {
#if defined(ISA_AVX512)
  const Ints values = Ints(_mm512_cvtepi8_epi32(load_bits<__m128i>(from)));
#elif defined(ISA_AVX2)
  const Ints values = Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_bits<int64_t>(from))));
#else
  const Ints values = __builtin_convertvector(load_bits<Bytes>(from), Ints);
#endif
  return __builtin_convertvector(values, Floats);
}

// The lanes hold the pairs' bits, which only multiply_add<Pair> reads.
ALWAYS_INLINE Floats load(const Pair* from) { return load_bits<Floats>(from); }

template <class Term>
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(ISA_BF16) && defined(ISA_AVX512)
  if constexpr (std::is_same_v<Term, Pair>) return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#elif defined(ISA_BF16)
  if constexpr (std::is_same_v<Term, Pair>)
    return vbfdotq_f32(sum, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
#endif
  return sum + a * b;
}

// Loads 2 * kLanes values. Bfloat16 comes as even and odd elements, which costs no shuffle.
template <class T>
ALWAYS_INLINE void load_pair(const T* from, Floats& first, Floats& second) {
  if constexpr (std::is_same_v<T, BFloat>) {
    const Words both = load_bits<Words>(from);
    first = Floats(both << 16);
    second = Floats(both & 0xffff0000);
  } else {
    first = load(from);
    second = load(from + kLanes);
  }
}

ALWAYS_INLINE void store(float* to, Floats values) { __builtin_memcpy(to, &values, sizeof values); }

ALWAYS_INLINE void store_low_halves(void* to, Words words) {
  const Shorts shorts = __builtin_convertvector(words, Shorts);
  __builtin_memcpy(to, &shorts, sizeof shorts);
}

ALWAYS_INLINE void store(BFloat* to, Floats values) {
  const Words bits = Words(values);
  const Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  store_low_halves(to, values == values ? nearest_even : Words{} + 0x7fc0);
}

ALWAYS_INLINE void store(Half* to, Floats values) {
#if defined(ISA_AVX512)
  const __m256i halves = _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  __builtin_memcpy(to, &halves, sizeof halves);
#elif defined(ISA_AVX2)
  const __m128i halves = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  __builtin_memcpy(to, &halves, sizeof halves);
#else
  const Words magnitude = Words(values) & 0x7fffffff;
  const Words normal = (magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3f000000;
  Words half = magnitude < 0x38800000 ? subnormal : normal;
  half = magnitude >= 0x47800000 ? Words{} + 0x7c00 : half;
  half = magnitude > 0x7f800000 ? Words{} + 0x7e00 : half;
  store_low_halves(to, half | ((Words(values) >> 16) & 0x8000));
#endif
}

// Loads up to kLanes values and touches no memory past `count`; missing lanes are zero.
template <class T>
ALWAYS_INLINE Floats load_some(const T* from, int64_t count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) padded[i] = from[i];
  return load(padded);
}

template <class T>
ALWAYS_INLINE void store_some(T* to, Floats values, int64_t count) {
  if (count >= kLanes) return store(to, values);
  T padded[kLanes];
  store(padded, values);
  for (int64_t i = 0; i < count; ++i) to[i] = padded[i];
}

ALWAYS_INLINE float sum_of_lanes(Floats values) {
#pragma GCC unroll 4
  for (int step = kLanes / 2; step > 0; step /= 2)
    values += __builtin_shuffle(values, lane_numbers() ^ step);
  return values[0];
}

ALWAYS_INLINE float max_of_lanes(Floats values) {
#pragma GCC unroll 4
  for (int step = kLanes / 2; step > 0; step /= 2)
    values = larger(__builtin_shuffle(values, lane_numbers() ^ step), values);
  return values[0];
}

// Bit i is set if lane i is at least `floor`, which NaN is not.
ALWAYS_INLINE uint32_t at_least(Floats values, float floor) {
#if defined(ISA_AVX512)
  return _mm512_cmp_ps_mask(values, splat(floor), _CMP_GE_OQ);
#elif defined(ISA_AVX2)
  return _mm256_movemask_ps(Floats(values >= floor));
#else
  const Ints flags = (values >= floor) & ((Ints{} + 1) << lane_numbers());
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= flags[lane];
  return bits;
#endif
}

// Bit i is set if lane i is less than `limit`.
ALWAYS_INLINE uint32_t below(Words values, uint32_t limit) {
#if defined(ISA_AVX512)
  return _mm512_cmplt_epu32_mask(__m512i(values), _mm512_set1_epi32(limit));
#else
  return at_least(values < limit ? splat(1) : Floats{}, 1);
#endif
}

// Writes the chosen lanes side by side and returns their end. May write a whole vector.
template <class Item, class Vector>
ALWAYS_INLINE Item* append(Item* to, Vector items, uint32_t lanes) {
#if defined(ISA_AVX512)
  _mm512_storeu_si512(to, _mm512_mask_compress_epi32(__m512i(items), lanes, __m512i(items)));
  return to + __builtin_popcount(lanes);
#else
  for (; lanes; lanes &= lanes - 1) *to++ = items[std::countr_zero(lanes)];
  return to;
#endif
}

ALWAYS_INLINE void transpose(Floats (&square)[kLanes]) {
  const Ints lane = lane_numbers(), zip = (lane >> 1) + (lane & 1) * kLanes;
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Floats zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = __builtin_shuffle(square[i], square[i + kLanes / 2], zip);
      zipped[2 * i + 1] = __builtin_shuffle(square[i], square[i + kLanes / 2], zip + kLanes / 2);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
}

// Returns e^x to about one unit in the last place, for x up to 88. It is exactly zero below -87.
ALWAYS_INLINE Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23f;
  const Floats shifted = x * 1.44269504f + kRounder;
  const Floats power = shifted - kRounder;
  const Floats r = (x - power * 0.693359375f) + power * 2.12194440e-4f;
  Floats series = splat(1.0f / 5040);
  series = series * r + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  const Floats result = series * Floats((Words(shifted) + 127) << 23);
  return x < -87.0f ? Floats{} : result;
}
