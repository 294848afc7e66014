// The kernels of a mixture of experts: the matrix products of rows that are sorted by expert, and
// each token's weighted sum of them.

// Streams each expert's weights once, and only if it has rows. A row gets the same bits as it would
// from `linear`.
inline void grouped_matmul(const Matrix& x, const void* packed, const int64_t* ends,
                           int64_t experts, const Matrix& out) {
  with_terms(x, [&]<class T, class Term>(T, Term, int64_t depth) {
    const int64_t expert_size = ceil_div(out.columns, kPanel) * kPanel * depth;
#pragma omp parallel if (worth_threads(x, out))
    for (int64_t expert = 0; expert < experts; ++expert)
      for (int64_t row = expert ? ends[expert - 1] : 0; row < ends[expert]; row += kRowsAtOnce)
        linear_rows<T>(x, row, std::min(kRowsAtOnce, ends[expert] - row), depth,
                       static_cast<const Term*>(packed) + expert * expert_size, nullptr, out);
  });
}

inline void mix_experts(const Matrix& rows, const int32_t* places, const float* weights, int64_t k,
                        const Matrix& out) {
  with_type(rows.dtype, [&]<class T>(T) {
#pragma omp parallel for if (worth_threads(rows))
    for (int64_t token = 0; token < out.rows; ++token)
      for (int64_t c = 0; c < out.columns; c += kLanes) {
        Floats sum{};
        for (int64_t i = token * k; i < (token + 1) * k; ++i)
          if (weights[i] != 0)
            sum += weights[i] * load_some(row_of<T>(rows, places[i]) + c, out.columns - c);
        store_some(row_of<T>(out, token) + c, sum, out.columns - c);
      }
  });
}
