// The indexer of sparse attention, which scores every key for a row and selects the best.
//
// A key's score is the weighted sum, over the heads, of its positive products with their queries.
// The heads lie in the lanes. The earlier key wins a tie, and the result is in the keys' order.

constexpr int64_t kKeysOfATask = 16 * kKeysAtOnce;

// Writes the scores of a request's keys from `begin` to `end`, for one of the step's tokens.
template <class T, class Term>
void score_keys(const KeySelection& s, int64_t request, int64_t token, int64_t begin, int64_t end,
                float* scores) {
  constexpr int kVectors = 2, kWidth = kVectors * kLanes, kRows = kProductRows<kVectors>;
  constexpr int kDepth = terms_in<Term>(kIndexSize);
  const int64_t lanes = ceil_div(s.heads, kWidth) * kWidth;
  Pieces memory{scratch(lanes * (kDepth + 1) + kKeysAtOnce * kDepth)};
  float* queries = memory.take(lanes * kDepth);  // [groups of heads, kDepth, kWidth]
  float *weights = memory.take(lanes), *keys = memory.take(kKeysAtOnce * kDepth);
  for (int64_t first = 0; first < lanes; first += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const int64_t head = token * s.heads + std::min(first + lane, s.heads - 1);
      copy_as_terms<Term>(static_cast<const T*>(s.query) + head * kIndexSize, kIndexSize,
                          keys + lane * kDepth);
    }
    spread_over_lanes(keys, kDepth, queries + first / kWidth * kWidth * kDepth + first % kWidth,
                      kWidth);
    Floats own{};
    if (first < s.heads)
      with_type(s.weights.dtype, [&]<class Weight>(Weight) {
        own = load_some(row_of<Weight>(s.weights, token) + first, s.heads - first);
        if (s.key_scales)
          own *= load_some(row_of<Weight>(s.query_scales, token) + first, s.heads - first);
      });
    store(weights + first, own);
  }

  const int32_t* blocks = s.block_table + request * s.table_width;
  for (int64_t first_key = begin; first_key < end; first_key += kRows) {
    const int64_t count = std::min<int64_t>(kRows, end - first_key);
    const int64_t slot = blocks[first_key / s.block_size] * s.block_size + first_key % s.block_size;
    const T* cached = static_cast<const T*>(s.keys) + slot * kIndexSize;
    for (int64_t line = 0; line < int64_t(kRows * kIndexSize * sizeof(T)); line += 64)
      prefetch(cached + 2 * kRows * kIndexSize, line);
    copy_as_terms<Term>(cached, count * kIndexSize, keys);
    Floats totals[kRows] = {};
    for (int64_t first = 0; first < lanes; first += kWidth) {
      Floats dots[kRows][kVectors] = {};
      add_products<Term, kDepth, 1>(keys, queries + first * kDepth, kDepth, dots);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row)
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v)
          totals[row] += larger(dots[row][v], Floats{}) * load(weights + first + v * kLanes);
    }
    for (int64_t row = 0; row < count; ++row) {
      float score = sum_of_lanes(totals[row]);
      if (s.key_scales)
        score *= load_some(static_cast<const Half*>(s.key_scales) + slot + row, 1)[0];
      scores[first_key + row] = score == score ? score : -kInfinity;  // NaN cannot be ordered
    }
  }
}

// Writes the places of the `count` best of more scores than that.
inline void choose_best(const std::vector<float>& scores, int64_t count, int32_t* chosen) {
  thread_local std::vector<float> ranked;
  ranked = scores;
  std::nth_element(ranked.begin(), ranked.begin() + count - 1, ranked.end(), Descending{});
  const float worst = ranked[count - 1];
  int64_t ties = std::count(ranked.begin(), ranked.begin() + count, worst);
  for (size_t key = 0; key < scores.size(); ++key)
    if (scores[key] > worst || (scores[key] == worst && ties-- > 0)) *chosen++ = int32_t(key);
}

template <class T, class Term>
void select_for_row(const KeySelection& s, int64_t request, int64_t row, bool with_all_threads) {
  const int64_t token = s.query_starts[request] + row;
  const int64_t later_rows = s.query_lens[request] - row - 1;
  const int64_t seen = std::max<int64_t>(s.kv_lens[request] - later_rows, 0);
  int32_t* chosen = s.chosen + token * s.count;
  if (seen <= s.count) {
    for (int64_t key = 0; key < s.count; ++key) chosen[key] = key < seen ? int32_t(key) : -1;
    return;
  }
  std::vector<float> scores(seen);
#pragma omp parallel for if (with_all_threads && seen > kKeysOfATask)
  for (int64_t begin = 0; begin < seen; begin += kKeysOfATask)
    score_keys<T, Term>(s, request, token, begin, std::min(begin + kKeysOfATask, seen),
                        scores.data());
  choose_best(scores, s.count, chosen);
}

// The threads share out the rows if there are enough, and else each row's keys. The second case
// must not lie in a parallel region, even an idle one, where each team would start new threads.
template <class T, class Term>
void select_keys_as(const KeySelection& s) {
  std::vector<std::pair<int64_t, int64_t>> rows;  // (request, row)
  for (int64_t request = 0; request < s.requests; ++request)
    for (int64_t row = 0; row < s.query_lens[request]; ++row) rows.emplace_back(request, row);
  if (int64_t(rows.size()) < 2 * omp_get_max_threads()) {
    for (const auto& [request, row] : rows) select_for_row<T, Term>(s, request, row, true);
    return;
  }
#pragma omp parallel for schedule(dynamic)
  for (size_t i = 0; i < rows.size(); ++i)
    select_for_row<T, Term>(s, rows[i].first, rows[i].second, false);
}

inline void select_keys(const KeySelection& s) {
  // Bfloat16 holds every int8 exactly, and float32 the sums of their products.
  const Matrix like{nullptr, s.key_scales ? DType::kBFloat16 : s.dtype, 0, kIndexSize, 0};
  with_terms(like, [&]<class T, class Term>(T, Term, int64_t) {
    if (s.key_scales) return select_keys_as<int8_t, Term>(s);
    select_keys_as<T, Term>(s);
  });
}
