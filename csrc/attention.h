// Paged attention with an online softmax, which reads the KV cache in place.
//
// Keys are processed in chunks that start at fixed positions, and hidden keys are skipped. So a
// token's result depends neither on the batch nor on how far the host's KV length overshoots.

constexpr int64_t kChunk = 32;  // divides every block size
constexpr int kChunkVectors = kChunk / kLanes;
constexpr int64_t kQueryTile = 64;
constexpr int kQueriesAtOnce = std::min(6, kRegisters * 3 / 4 / kChunkVectors);

// The keys that a query row may see. A mask can hide some of them.
struct KeyRange {
  int64_t begin, end;
  const bool* hidden;

  // Returns one bit for each key of the chunk at `first_key`, set if the row sees that key.
  uint32_t visible(int64_t first_key) const {
    const int64_t from = std::clamp<int64_t>(begin - first_key, 0, kChunk);
    const int64_t to = std::clamp<int64_t>(end - first_key, 0, kChunk);
    uint32_t bits = uint32_t(((1ull << to) - 1) & ~((1ull << from) - 1));
    // The multiplication gathers the low bits of eight bytes into one byte. A mask's rows hold
    // whole chunks, so the read stays inside the row.
    for (int64_t i = 0; hidden && i < to; i += 8)
      bits &=
          ~(uint32_t(load_bits<uint64_t>(hidden + first_key + i) * 0x0102040810204080 >> 56) << i);
    return bits;
  }
};

inline KeyRange key_range(const PagedBatch& a, int64_t request, int64_t row) {
  const int64_t length = a.kv_lens[request];
  if (!a.hidden) {
    const int64_t end = length - (a.query_lens[request] - row - 1);
    return {std::max<int64_t>(end - 1, 0) - a.look_back, end, nullptr};
  }
  // The host's KV length is only an upper bound, and may lie far past the last visible key.
  const bool* hidden = a.hidden + (request * a.mask_rows + row) * a.mask_width;
  const bool* last = length ? static_cast<const bool*>(memrchr(hidden, 0, length)) : nullptr;
  return {0, last ? last - hidden + 1 : 0, hidden};
}

// One head of one query row.
struct Query {
  const float* terms;
  float* sum;     // [head_size]; the running sum of values times their weights
  float* totals;  // [kLanes]; the running sum of weights
  float peak;
  uint32_t visible;  // one bit for each key of the current chunk
};

// One KV head's share of a chunk.
struct Chunk {
  float* keys;    // [depth, kChunk]
  float* values;  // [kChunk, head_size]
  int64_t depth, head_size;
};

template <int kVectors, int kQueries>
ALWAYS_INLINE void add_values(Query* const* queries, const float (&weights)[kQueries][kChunk],
                              const Chunk& chunk, int64_t column) {
  Floats sums[kQueries][kVectors];
  uint32_t any = 0, all = ~0u;
#pragma GCC unroll 6
  for (int q = 0; q < kQueries; ++q) {
    any |= queries[q]->visible;
    all &= queries[q]->visible;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[q][v] = load(queries[q]->sum + column + v * kLanes);
  }
  for (uint32_t left = any; left; left &= left - 1) {
    const int key = __builtin_ctz(left);
    const float* value = chunk.values + key * chunk.head_size + column;
    Floats values[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) values[v] = load(value + v * kLanes);
#pragma GCC unroll 6
    for (int q = 0; q < kQueries; ++q)
      if (any == all || queries[q]->visible >> key & 1)  // a hidden value may be NaN: 0 * NaN
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[q][v] += splat(weights[q][key]) * values[v];
  }
#pragma GCC unroll 6
  for (int q = 0; q < kQueries; ++q)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) store(queries[q]->sum + column + v * kLanes, sums[q][v]);
}

// Turns a query's scores into weights, in place.
ALWAYS_INLINE void weigh(Query& query, float* scores, int64_t head_size) {
  Floats seen[kChunkVectors], peaks = splat(-kInfinity);
#pragma GCC unroll 8
  for (int v = 0; v < kChunkVectors; ++v) {
    const Words bits = (Words{} + (query.visible >> v * kLanes)) >> Words(lane_numbers());
    seen[v] = (bits & 1) != 0 ? load(scores + v * kLanes) : splat(-kInfinity);
    peaks = larger(seen[v], peaks);
  }
  if (at_least(peaks, query.peak)) {
    const float peak = max_of_lanes(peaks);
    const Floats carry = exp(splat(query.peak - peak));
    for (int64_t d = 0; d < head_size; d += kLanes)
      store(query.sum + d, load(query.sum + d) * carry);
    store(query.totals, load(query.totals) * carry);
    query.peak = peak;
  }
  Floats total{};
#pragma GCC unroll 8
  for (int v = 0; v < kChunkVectors; ++v) {
    const Floats weights = exp(seen[v] - query.peak);
    store(scores + v * kLanes, weights);
    total += weights;
  }
  store(query.totals, load(query.totals) + total);
}

// Folds a chunk into the sums of `count` queries, which share each load of a key or a value.
template <class Term, int kQueries = kQueriesAtOnce>
void attend(Query* const* queries, int64_t count, const Chunk& chunk, float scale) {
  if constexpr (kQueries > 1)
    if (count < kQueries) return attend<Term, kQueries - 1>(queries, count, chunk, scale);
  Floats dots[kQueries][kChunkVectors] = {};
  for (int64_t d = 0; d < chunk.depth; ++d)
#pragma GCC unroll 6
    for (int q = 0; q < kQueries; ++q) {
      const Floats term = splat_bits(queries[q]->terms + d);
#pragma GCC unroll 8
      for (int v = 0; v < kChunkVectors; ++v)
        dots[q][v] =
            multiply_add<Term>(load(chunk.keys + d * kChunk + v * kLanes), term, dots[q][v]);
    }
  float weights[kQueries][kChunk];
#pragma GCC unroll 6
  for (int q = 0; q < kQueries; ++q)
#pragma GCC unroll 8
    for (int v = 0; v < kChunkVectors; ++v) store(weights[q] + v * kLanes, dots[q][v] * scale);
  for (int q = 0; q < kQueries; ++q) weigh(*queries[q], weights[q], chunk.head_size);
  int64_t d = 0;
  for (; d + 4 * kLanes <= chunk.head_size; d += 4 * kLanes)
    add_values<4>(queries, weights, chunk, d);
  if (d < chunk.head_size) add_values<2>(queries, weights, chunk, d);
}

// Reads the first `count` keys and values, and the keys up to the end of their vector.
template <class T, class Term>
void read_chunk(const T* keys, const T* values, int64_t stride, int64_t count, const Chunk& chunk) {
  for (int64_t first = 0; first < count; first += kLanes)
    for (int64_t d = 0; d < chunk.depth; d += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        square[i] =
            load(reinterpret_cast<const Term*>(keys + std::min(first + i, count - 1) * stride) + d);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(chunk.keys + (d + i) * kChunk + first, square[i]);
    }
  for (int64_t i = 0; i < count; ++i)
    for (int64_t d = 0; d < chunk.head_size; d += kLanes)
      store(chunk.values + i * chunk.head_size + d, load(values + i * stride + d));
}

struct AttentionTask {
  int64_t request, first_row, rows, first_kv_head, kv_heads;
};

template <class T, class Term>
void run_attention_task(const Attention& a, const AttentionTask& task) {
  const int64_t size = a.head_size, depth = size * sizeof(T) / sizeof(Term);
  const int64_t group = a.heads / a.kv_heads, heads = task.kv_heads * group;
  const int64_t first_token = a.query_starts[task.request] + task.first_row;
  const auto head_of = [&](const Matrix& matrix, int64_t query) {
    return row_of<T>(matrix, first_token + query / heads) +
           (task.first_kv_head * group + query % heads) * size;
  };
  thread_local std::vector<Query> queries;  // [rows, heads]
  queries.resize(task.rows * heads);
  float* unused = scratch(kChunk * (depth + size) + queries.size() * (depth + size + kLanes));
  const auto zeros = [&](int64_t count) {
    return std::exchange(unused, std::fill_n(unused, count, 0.0f));
  };
  const Chunk chunk{zeros(depth * kChunk), zeros(kChunk * size), depth, size};
  for (size_t q = 0; q < queries.size(); ++q) {
    float* terms = zeros(depth);
    const Term* from = reinterpret_cast<Term*>(head_of(a.query, q));
    for (int64_t d = 0; d < depth; d += kLanes) store(terms + d, load(from + d));
    queries[q] = {terms, zeros(size), zeros(kLanes), -kInfinity, 0};
  }

  KeyRange ranges[kQueryTile];
  int64_t end = 0;
  for (int64_t r = 0; r < task.rows; ++r) {
    ranges[r] = key_range(a, task.request, task.first_row + r);
    end = std::max(end, ranges[r].end);
  }
  const int32_t* blocks = a.block_table + task.request * a.table_width;
  const auto cached = [&](const Matrix& cache, int64_t key) {
    return row_of<T>(cache, blocks[key / a.block_size] * a.block_size + key % a.block_size) +
           task.first_kv_head * size;
  };
  // Prefetches all the task's heads for a range of tokens. One head's keys lie a whole token apart,
  // and memory is much faster when it is read a token at a time.
  const auto fetch = [&](int64_t first_key, int64_t from, int64_t to) {
    if (first_key >= end) return;
    for (const Matrix* cache : {&a.keys, &a.values}) {
      const T* first = cached(*cache, first_key);
      for (int64_t i = from; i < std::min(to, end - first_key); ++i)
        for (int64_t c = 0; c < task.kv_heads * size; c += 64 / sizeof(T))
          prefetch(first + i * cache->stride + c, 0);
    }
  };
  fetch(0, 0, kChunk);
  for (int64_t first_key = 0; first_key < end; first_key += kChunk) {
    uint32_t visible[kQueryTile], wanted = 0;
    for (int64_t r = 0; r < task.rows; ++r) wanted |= visible[r] = ranges[r].visible(first_key);
    if (!wanted) continue;
    const T *keys = cached(a.keys, first_key), *values = cached(a.values, first_key);
    for (int64_t h = 0; h < task.kv_heads; ++h) {
      read_chunk<T, Term>(keys + h * size, values + h * size, a.keys.stride, std::bit_width(wanted),
                          chunk);
      fetch(first_key + kChunk, h * kChunk / task.kv_heads, (h + 1) * kChunk / task.kv_heads);
      Query* waiting[kQueriesAtOnce];
      int64_t count = 0;
      for (int64_t r = 0; r < task.rows; ++r)
        for (int64_t head = h * group; visible[r] && head < (h + 1) * group; ++head) {
          waiting[count] = &queries[r * heads + head];
          waiting[count++]->visible = visible[r];
          if (count == kQueriesAtOnce)
            attend<Term>(waiting, std::exchange(count, 0), chunk, a.scale);
        }
      if (count) attend<Term>(waiting, count, chunk, a.scale);
    }
  }

  for (size_t q = 0; q < queries.size(); ++q) {
    const float total = sum_of_lanes(load(queries[q].totals));
    T* to = head_of(a.output, q);
    for (int64_t d = 0; d < size; d += kLanes)
      store(to + d, total == 0 ? Floats{} : load(queries[q].sum + d) / total);
  }
}

inline void attention(const Attention& a) {
  std::vector<AttentionTask> tasks;
  const int64_t threads = omp_get_max_threads();
  for (int64_t request = 0; request < a.requests; ++request)
    for (int64_t row = 0; row < a.query_lens[request]; row += kQueryTile) {
      const int64_t rows = std::min(kQueryTile, a.query_lens[request] - row);
      // A task of few rows is memory-bound, so it takes several KV heads to read longer runs. A
      // task of many rows takes one, so that its data stays in the CPU's cache.
      const int64_t heads = rows > 16 ? 1 : ceil_div(a.kv_heads, ceil_div(threads, a.requests));
      for (int64_t head = 0; head < a.kv_heads; head += heads)
        tasks.push_back({request, row, rows, head, std::min(heads, a.kv_heads - head)});
    }
  with_terms(a.query, [&]<class T, class Term>(T, Term, int64_t) {
#pragma omp parallel for schedule(dynamic) if (tasks.size() > 1)
    for (size_t i = 0; i < tasks.size(); ++i) run_attention_task<T, Term>(a, tasks[i]);
  });
}
