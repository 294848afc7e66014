// Latent attention (MLA) in its absorbed form, dense or sparse, with an online softmax.
//
// A token's latent is both its key and its value, for every head. A task reads each of its tokens
// once, for all of its queries. Chunks start at fixed places and a hidden key adds exactly zero, so
// a query's result depends neither on the batch nor on how far the host's KV length overshoots.

constexpr int64_t kMostQueries = 256;  // of a task, whose sums then fit the second-level cache
constexpr int64_t kKeysAhead = 8;      // that are being fetched
// The padding keeps the rows of values from sharing a few sets of the cache.
constexpr int kPairedValuesStride = kLatentSize + 16;

// Some adjacent queries of one request. A query is one head of one row, counted from the request's
// first. In sparse attention they all belong to one row.
struct LatentTask {
  int64_t request, first_query, queries;
};

// The cache slots of the tokens that a task reads, in order.
inline void list_slots(const LatentAttention& a, const LatentTask& task,
                       std::vector<int64_t>& slots) {
  const int32_t* blocks = a.block_table + task.request * a.table_width;
  const auto add = [&](int64_t key) {
    slots.push_back(blocks[key / a.block_size] * a.block_size + key % a.block_size);
  };
  const int64_t first_row = task.first_query / a.heads;
  int64_t end = 0;
  for (int64_t row = first_row; row * a.heads < task.first_query + task.queries; ++row)
    end = std::max(end, key_range(a, task.request, row).end);
  slots.clear();
  if (!a.chosen) {
    for (int64_t key = 0; key < end; ++key) add(key);
    return;
  }
  const int32_t* chosen = a.chosen + (a.query_starts[task.request] + first_row) * a.chosen_width;
  for (int64_t i = 0; i < a.chosen_width && chosen[i] >= 0; ++i)
    if (chosen[i] < end) add(chosen[i]);
}

// Writes one token's latent and then its rotary part, as Terms.
template <class T, class Term>
ALWAYS_INLINE void read_token(const LatentAttention& a, int64_t slot, float* to) {
  const char* latent = a.latents + slot * a.latent_bytes;
  if (a.scales) {
    for (int64_t d = 0; d < kLatentSize; d += kScaledTogether) {
      const float scale =
          load_bits<float>(a.scales + slot * a.latent_bytes + d / kScaledTogether * 4);
      copy_as_terms<Term>(reinterpret_cast<const int8_t*>(latent) + d, kScaledTogether,
                          to + terms_in<Term>(d), scale);
    }
  } else {
    copy_as_terms<Term>(reinterpret_cast<const T*>(latent), kLatentSize, to);
  }
  copy_as_terms<Term>(reinterpret_cast<const T*>(a.ropes + slot * a.rope_bytes), kRopeSize,
                      to + terms_in<Term>(kLatentSize));
}

ALWAYS_INLINE void fetch_token(const LatentAttention& a, int64_t slot) {
  for (int64_t line = 0; line < a.latent_bytes; line += 64)
    prefetch(a.latents + slot * a.latent_bytes, line);
  for (int64_t line = 0; !a.scales && line < a.rope_bytes; line += 64)
    prefetch(a.ropes + slot * a.rope_bytes, line);
}

// The running softmax of kVectors * kLanes queries, one in each lane.
template <class Term, int kVectors>
struct QueryGroup {
  static constexpr int kWidth = kVectors * kLanes, kRows = kProductRows<kVectors>;
  static constexpr int kDepth = terms_in<Term>(kLatentSize + kRopeSize);
  static constexpr bool kIsPaired = std::is_same_v<Term, Pair>;

  float terms[kDepth][kWidth];
  float sums[kLatentSize][kWidth];  // of the latents times their weights
  float peaks[kWidth], totals[kWidth], carries[kWidth];

  // Takes [count, kDepth], where count is a multiple of kRows.
  void score(const float* keys, int64_t count, float scale, float (*scores)[kWidth]) const {
    for (int64_t first = 0; first < count; first += kRows) {
      Floats dots[kRows][kVectors] = {};
      add_products<Term, kDepth, 1>(keys + first * kDepth, terms[0], kDepth, dots);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row)
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v)
          store(scores[first + row] + v * kLanes, dots[row][v] * scale);
    }
  }

  // Turns an even number of scores into weights, in place. Pairs take half of the rows.
  void weigh(float (*scores)[kWidth], int64_t count) {
    for (int lane = 0; lane < kWidth; lane += kLanes) {
      Floats peak = load(peaks + lane), total{};
      for (int64_t key = 0; key < count; ++key) peak = larger(load(scores[key] + lane), peak);
      for (int64_t key = 0; key < count; key += 2) {
        Floats first = exp(load(scores[key] + lane) - peak);
        Floats second = exp(load(scores[key + 1] + lane) - peak);
        if constexpr (kIsPaired) {
          first = Floats((Words(first) + 0x8000) & 0xffff0000);
          second = Floats((Words(second) + 0x8000) & 0xffff0000);
          store(scores[key / 2] + lane, Floats(Words(first) >> 16 | Words(second)));
        } else {
          store(scores[key] + lane, first);
          store(scores[key + 1] + lane, second);
        }
        total += first + second;
      }
      const Floats carry = exp(load(peaks + lane) - peak);
      store(carries + lane, carry);
      store(totals + lane, load(totals + lane) * carry + total);
      store(peaks + lane, peak);
    }
  }

  void add(const float* values, const float* weights, int64_t count) {
    constexpr int kStride = kIsPaired ? kPairedValuesStride : kDepth;
    for (int64_t first = 0; first < kLatentSize; first += kRows) {
      Floats tile[kRows][kVectors];
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row)
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v)
          tile[row][v] = load(sums[first + row] + v * kLanes) * load(carries + v * kLanes);
      add_products<Term, 1, kStride>(values + first, weights, terms_in<Term>(count), tile);
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row)
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) store(sums[first + row] + v * kLanes, tile[row][v]);
    }
  }
};

// Puts the same value of two adjacent keys into each word, as a dot product over keys takes them.
template <int kDepth>
void pair_values(const float* keys, int64_t count, float* to) {
  for (int64_t key = 0; key < count; key += 2, to += kPairedValuesStride) {
    const auto* first = reinterpret_cast<const BFloat*>(keys + key * kDepth);
    const auto* second = reinterpret_cast<const BFloat*>(keys + (key + 1) * kDepth);
    for (int64_t d = 0; d < kLatentSize; d += kLanes)
      store(to + d, Floats(Words(load(first + d)) >> 16 | Words(load(second + d))));
  }
}

// Hides from each of the queries the chunk's keys that its row may not see.
template <int kWidth>
void hide_keys(const KeyRange* ranges, int64_t queries, int64_t first_key, int64_t count,
               float (*scores)[kWidth]) {
  for (int64_t query = 0; query < queries; ++query) {
    const KeyRange& range = ranges[query];
    uint64_t hidden =
        ~(range.visible(first_key) | uint64_t(range.visible(first_key + kChunk)) << 32);
    for (; hidden && std::countr_zero(hidden) < count; hidden &= hidden - 1)
      scores[std::countr_zero(hidden)][query] = -kInfinity;
  }
}

template <class T, class Term, int kVectors>
void run_latent_task(const LatentAttention& a, const LatentTask& task) {
  using Group = QueryGroup<Term, kVectors>;
  constexpr int kWidth = Group::kWidth, kDepth = Group::kDepth;
  const int64_t num_groups = ceil_div(task.queries, kWidth);
  const int64_t first_query = a.query_starts[task.request] * a.heads + task.first_query;
  const int64_t group_floats = num_groups * sizeof(Group) / sizeof(float);
  Pieces memory{scratch(group_floats + kKeysAtOnce * (kDepth + kPairedValuesStride + kWidth))};
  auto* groups = reinterpret_cast<Group*>(memory.take(group_floats));
  float* keys = memory.take(kKeysAtOnce * kDepth);
  float* values = Group::kIsPaired ? memory.take(kKeysAtOnce * kPairedValuesStride) : keys;
  auto* scores = reinterpret_cast<float (*)[kWidth]>(memory.take(kKeysAtOnce * kWidth));

  std::memset(groups, 0, num_groups * sizeof(Group));
  for (int64_t g = 0; g < num_groups; ++g)
    std::fill_n(groups[g].peaks, kWidth, std::numeric_limits<float>::lowest());
  for (int64_t first = 0; first < task.queries; first += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const int64_t query = first_query + std::min(first + lane, task.queries - 1);
      float* to = keys + lane * kDepth;
      copy_as_terms<Term>(row_of<T>(a.query, query), kLatentSize, to);
      copy_as_terms<Term>(row_of<T>(a.query_ropes, query), kRopeSize,
                          to + terms_in<Term>(kLatentSize));
    }
    spread_over_lanes(keys, kDepth, groups[first / kWidth].terms[0] + first % kWidth, kWidth);
  }
  KeyRange ranges[kMostQueries];
  for (int64_t q = 0; !a.chosen && q < task.queries; ++q) {
    const int64_t row = (task.first_query + q) / a.heads;
    const bool starts_a_row = q == 0 || (task.first_query + q) % a.heads == 0;
    ranges[q] = starts_a_row ? key_range(a, task.request, row) : ranges[q - 1];
  }

  thread_local std::vector<int64_t> slots;
  list_slots(a, task, slots);
  const int64_t num_keys = slots.size();
  for (int64_t first_key = 0; first_key < num_keys; first_key += kKeysAtOnce) {
    const int64_t count = std::min(kKeysAtOnce, num_keys - first_key);
    const int64_t padded = ceil_div(count, Group::kRows) * Group::kRows;
    for (int64_t i = 0; i < count; ++i) {
      fetch_token(a, slots[std::min(first_key + i + kKeysAhead, num_keys - 1)]);
      read_token<T, Term>(a, slots[first_key + i], keys + i * kDepth);
    }
    std::fill(keys + count * kDepth, keys + padded * kDepth, 0.0f);
    if constexpr (Group::kIsPaired) pair_values<kDepth>(keys, padded, values);
    for (int64_t g = 0; g < num_groups; ++g) {
      groups[g].score(keys, padded, a.scale, scores);
      std::fill_n(scores[0] + count * kWidth, (padded - count) * kWidth, -kInfinity);
      const int64_t queries = std::min<int64_t>(kWidth, task.queries - g * kWidth);
      if (!a.chosen) hide_keys(ranges + g * kWidth, queries, first_key, count, scores);
      groups[g].weigh(scores, padded);
      groups[g].add(values, scores[0], padded);
    }
  }

  for (int64_t first = 0; first < task.queries; first += kLanes) {
    const Group& group = groups[first / kWidth];
    const Floats total = load(group.totals + first % kWidth);
    for (int64_t d = 0; d < kLatentSize; d += kLanes) {
      Floats square[kLanes];
      for (int i = 0; i < kLanes; ++i)
        square[i] = total == 0 ? Floats{} : load(group.sums[d + i] + first % kWidth) / total;
      transpose(square);
      for (int64_t i = 0; i < std::min<int64_t>(kLanes, task.queries - first); ++i)
        store(row_of<T>(a.output, first_query + first + i) + d, square[i]);
    }
  }
}

inline void latent_attention(const LatentAttention& a) {
  // A task takes as many queries as leave some for every thread.
  const int64_t share = ceil_div(a.query.rows, omp_get_max_threads() * 2 * kLanes) * 2 * kLanes;
  const int64_t most = std::min(share, kMostQueries);
  std::vector<LatentTask> tasks;
  for (int64_t request = 0; request < a.requests; ++request) {
    const int64_t queries = a.query_lens[request] * a.heads;
    const int64_t sharing = a.chosen ? a.heads : queries;  // so many read the same keys
    for (int64_t start = 0; start < queries; start += sharing)
      for (int64_t first = 0; first < sharing; first += most)
        tasks.push_back({request, start + first, std::min(most, sharing - first)});
  }
  with_terms(a.query, [&]<class T, class Term>(T, Term, int64_t) {
#pragma omp parallel for schedule(dynamic) if (tasks.size() > 1)
    for (size_t i = 0; i < tasks.size(); ++i)
      if (tasks[i].queries <= kLanes)
        run_latent_task<T, Term, 1>(a, tasks[i]);
      else
        run_latent_task<T, Term, 2>(a, tasks[i]);
  });
}

// Multiplies each head's part of the rows by that head's packed weight. `x` and `out` describe the
// first head. A row gets the same bits as it would from `linear`.
inline void head_matmul(const Matrix& x, int64_t head_stride, int64_t heads, const void* packed,
                        const Matrix& out) {
  with_terms(x, [&]<class T, class Term>(T, Term, int64_t depth) {
    const int64_t head_size = ceil_div(out.columns, kPanel) * kPanel * depth;
#pragma omp parallel for if (heads * x.rows * x.columns * out.columns > 1 << 16)
    for (int64_t head = 0; head < heads; ++head) {
      Matrix from = x, to = out;
      from.data = row_of<T>(x, 0) + head * head_stride;
      to.data = row_of<T>(out, 0) + head * out.columns;
      // A head's weight is too small to share out, so this thread is a team of its own.
#pragma omp parallel num_threads(1)
      for (int64_t row = 0; row < x.rows; row += kRowsAtOnce)
        linear_rows<T>(from, row, std::min(kRowsAtOnce, x.rows - row), depth,
                       static_cast<const Term*>(packed) + head * head_size, nullptr, to);
    }
  });
}
