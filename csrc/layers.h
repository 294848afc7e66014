// The element-wise layers: RMS norm, rotary embedding and SwiGLU.

inline bool worth_threads(const Matrix& x) { return x.rows * x.columns > 1 << 16; }

inline void rms_norm(const Matrix& x, const Matrix* residual, const void* gamma, float epsilon,
                     const Matrix& out, const Matrix* sum) {
  with_type(x.dtype, [&]<class T>(T) {
    const int64_t size = x.columns;
#pragma omp parallel for if (worth_threads(x))
    for (int64_t row = 0; row < x.rows; ++row) {
      const T* from = row_of<T>(x, row);
      if (residual) {
        T* added = row_of<T>(*sum, row);
        const T* other = row_of<T>(*residual, row);
        for (int64_t c = 0; c < size; c += kLanes)
          store_some(added + c, load_some(from + c, size - c) + load_some(other + c, size - c),
                     size - c);
        from = added;
      }
      Floats squares{};
      for (int64_t c = 0; c < size; c += kLanes) {
        const Floats values = load_some(from + c, size - c);
        squares += values * values;
      }
      const float scale = 1 / std::sqrt(sum_of_lanes(squares) / size + epsilon);
      for (int64_t c = 0; c < size; c += kLanes) {
        const Floats weight = load_some(static_cast<const T*>(gamma) + c, size - c);
        store_some(row_of<T>(out, row) + c, load_some(from + c, size - c) * scale * weight,
                   size - c);
      }
    }
  });
}

template <class T>
void rotate_head(const T* from, const T* cos_sin, int64_t half, bool interleaved, T* to) {
  const Ints lane = lane_numbers(), zip = (lane >> 1) + (lane & 1) * kLanes;
  for (int64_t i = 0; i < half; i += kLanes) {
    const Floats cos = load(cos_sin + i), sin = load(cos_sin + half + i);
    if (interleaved) {
      const Floats low = load(from + 2 * i), high = load(from + 2 * i + kLanes);
      const Floats x = __builtin_shuffle(low, high, lane * 2);
      const Floats y = __builtin_shuffle(low, high, lane * 2 + 1);
      const Floats new_x = x * cos - y * sin, new_y = y * cos + x * sin;
      store(to + 2 * i, __builtin_shuffle(new_x, new_y, zip));
      store(to + 2 * i + kLanes, __builtin_shuffle(new_x, new_y, zip + kLanes / 2));
    } else {
      const Floats x = load(from + i), y = load(from + half + i);
      store(to + i, x * cos - y * sin);
      store(to + half + i, y * cos + x * sin);
    }
  }
}

inline void rotary(const Matrix& x, const int64_t* positions, const Matrix& cos_sin,
                   int64_t head_size, bool interleaved, const Matrix& out) {
  with_type(x.dtype, [&]<class T>(T) {
    const int64_t rotated = cos_sin.columns;
#pragma omp parallel for if (worth_threads(x))
    for (int64_t row = 0; row < x.rows; ++row)
      for (int64_t head = 0; head < x.columns; head += head_size) {
        const T* from = row_of<T>(x, row) + head;
        T* to = row_of<T>(out, row) + head;
        rotate_head(from, row_of<T>(cos_sin, positions[row]), rotated / 2, interleaved, to);
        std::copy(from + rotated, from + head_size, to + rotated);
      }
  });
}

inline void swiglu(const Matrix& x, const Matrix& out) {
  with_type(x.dtype, [&]<class T>(T) {
    const int64_t size = out.columns;
#pragma omp parallel for if (worth_threads(x))
    for (int64_t row = 0; row < x.rows; ++row)
      for (int64_t c = 0; c < size; c += kLanes) {
        const Floats gate = load_some(row_of<T>(x, row) + c, size - c);
        const Floats up = load_some(row_of<T>(x, row) + size + c, size - c);
        const Floats decay = exp(gate < -87.0f ? splat(87.0f) : -gate);
        store_some(row_of<T>(out, row) + c, gate / (1.0f + decay) * up, size - c);
      }
  });
}
