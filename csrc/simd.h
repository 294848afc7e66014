// Vectors of kLanes floats. Included once for each instruction set: see kernel_set.h.

#define ALWAYS_INLINE inline __attribute__((always_inline))

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class Body>
ALWAYS_INLINE void with_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32: return body(float{});
    case DType::kFloat16: return body(Half{});
    case DType::kBFloat16: return body(BFloat{});
  }
}

template <class T>
ALWAYS_INLINE T* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.stride;
}

template <class Vector>
ALWAYS_INLINE Vector load_bits(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }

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

// Lane i of the result is the sum of the lanes of sums[i]. Overwrites `sums`.
ALWAYS_INLINE Floats sum_each(Floats (&sums)[kLanes]) {
  const Ints even = lane_numbers() * 2;
#pragma GCC unroll 4
  for (int count = kLanes / 2; count > 0; count /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i)
      sums[i] = __builtin_shuffle(sums[2 * i], sums[2 * i + 1], even) +
                __builtin_shuffle(sums[2 * i], sums[2 * i + 1], even + 1);
  return sums[0];
}

// e^x to about one unit in the last place, for x up to 88. Exactly zero below -87.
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
