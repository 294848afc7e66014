// Paged attention with an online softmax, reading the cache in place.
//
// Keys go by in chunks that start at fixed positions, and hidden keys add exact zeros. So a
// token's result does not depend on the batch, nor on how far the host's length overshoots.

constexpr int64_t kChunk = 32;  // divides every block size
constexpr int64_t kQueryTile = 32;

// The keys of the chunk at `first_key` that a query row sees, one bit each.
inline uint32_t visible_keys(const Attention& a, int64_t request, int64_t row, int64_t first_key) {
  int64_t begin = 0, end = a.kv_lens[request];
  if (!a.hidden) {
    end -= a.query_lens[request] - row - 1;
    begin = end - 1 - a.look_back;
  }
  begin = std::clamp<int64_t>(begin - first_key, 0, kChunk);
  end = std::clamp<int64_t>(end - first_key, 0, kChunk);
  uint32_t bits = uint32_t(((1ull << end) - 1) & ~((1ull << begin) - 1));
  if (a.hidden) {
    const bool* hidden = a.hidden + (request * a.mask_rows + row) * a.mask_width + first_key;
    for (int64_t i = 0; i < end; ++i) bits &= ~(uint32_t(hidden[i]) << i);
  }
  return bits;
}

template <int kVectors>
ALWAYS_INLINE void add_values(float* sum, float carry, const float* weights, const float* values,
                              int64_t head_size, uint32_t visible) {
  Floats sums[kVectors];
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) sums[v] = load(sum + v * kLanes) * carry;
  for (; visible; visible &= visible - 1) {
    const int key = __builtin_ctz(visible);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v)
      sums[v] += splat(weights[key]) * load(values + key * head_size + v * kLanes);
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) store(sum + v * kLanes, sums[v]);
}

struct Softmax {
  float peak = -kInfinity, total = 0;
};

// Folds one chunk of keys and values, [kChunk, head_size] each, into one query head's sum.
ALWAYS_INLINE void attend(const float* query, const float* keys, const float* values,
                          int64_t head_size, uint32_t visible, Softmax& softmax, float* sum) {
  float weights[kChunk];
  Floats peaks = splat(softmax.peak);
  for (int first = 0; first < kChunk; first += kLanes) {
    Floats dots[kLanes] = {};
    for (int64_t d = 0; d < head_size; d += kLanes) {
      const Floats q = load(query + d);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) dots[i] += q * load(keys + (first + i) * head_size + d);
    }
    const Words seen = ((Words{} + (visible >> first)) >> Words(lane_numbers())) & 1;
    const Floats scores = seen != 0 ? sum_each(dots) : splat(-kInfinity);
    store(weights + first, scores);
    peaks = larger(scores, peaks);
  }
  const float peak = max_of_lanes(peaks);
  const float carry = exp(splat(softmax.peak - peak))[0];
  Floats total{};
  for (int first = 0; first < kChunk; first += kLanes) {
    const Floats weight = exp(load(weights + first) - peak);
    store(weights + first, weight);
    total += weight;
  }
  softmax = {peak, softmax.total * carry + sum_of_lanes(total)};
  int64_t d = 0;
  for (; d + 8 * kLanes <= head_size; d += 8 * kLanes)
    add_values<8>(sum + d, carry, weights, values + d, head_size, visible);
  for (; d < head_size; d += 2 * kLanes)
    add_values<2>(sum + d, carry, weights, values + d, head_size, visible);
}

struct AttentionTask {
  int64_t request, first_row, rows, first_kv_head, kv_heads;
};

template <class T>
void run_attention_task(const Attention& a, const AttentionTask& task) {
  const int64_t size = a.head_size, group = a.heads / a.kv_heads, heads = task.kv_heads * group;
  const int64_t first_token = a.query_starts[task.request] + task.first_row;
  const int64_t first_column = task.first_kv_head * group * size, width = heads * size;
  thread_local std::vector<float> scratch;
  thread_local std::vector<Softmax> softmaxes;
  scratch.assign(2 * (task.rows * width + kChunk * size), 0.0f);
  softmaxes.assign(task.rows * heads, Softmax{});
  float *queries = scratch.data(), *sums = queries + task.rows * width;
  float *keys = sums + task.rows * width, *values = keys + kChunk * size;

  for (int64_t r = 0; r < task.rows; ++r)
    for (int64_t c = 0; c < width; c += kLanes)
      store(queries + r * width + c,
            load(row_of<T>(a.query, first_token + r) + first_column + c) * a.scale);

  const int32_t* blocks = a.block_table + task.request * a.table_width;
  const auto slot_of = [&](int64_t key) {
    return blocks[key / a.block_size] * a.block_size + key % a.block_size;
  };
  const int64_t kv_len = a.kv_lens[task.request];
  for (int64_t first_key = 0; first_key < kv_len; first_key += kChunk) {
    uint32_t visible[kQueryTile], wanted = 0;
    for (int64_t r = 0; r < task.rows; ++r)
      wanted |= visible[r] = visible_keys(a, task.request, task.first_row + r, first_key);
    if (!wanted) continue;
    const int64_t slot = slot_of(first_key), count = std::bit_width(wanted);
    const int64_t next_slot = first_key + kChunk < kv_len ? slot_of(first_key + kChunk) : slot;
    for (int64_t h = 0; h < task.kv_heads; ++h) {
      const int64_t column = (task.first_kv_head + h) * size;
      // A head's keys lie a whole token apart, too far for the processor's own prefetcher.
      const bool last = h + 1 == task.kv_heads;
      const int64_t ahead = last ? (next_slot - slot) * a.keys.stride - h * size : size;
      for (int64_t i = 0; i < count; ++i) {
        const T* key = row_of<T>(a.keys, slot + i) + column;
        const T* value = row_of<T>(a.values, slot + i) + column;
        for (int64_t d = 0; d < size; d += 64 / sizeof(T)) {
          __builtin_prefetch(key + ahead + d, 0, 2);
          __builtin_prefetch(value + ahead + d, 0, 2);
        }
        for (int64_t d = 0; d < size; d += kLanes) {
          store(keys + i * size + d, load(key + d));
          store(values + i * size + d, load(value + d));
        }
      }
      for (int64_t r = 0; r < task.rows; ++r)
        for (int64_t head = h * group; visible[r] && head < (h + 1) * group; ++head)
          attend(queries + r * width + head * size, keys, values, size, visible[r],
                 softmaxes[r * heads + head], sums + r * width + head * size);
    }
  }

  for (int64_t r = 0; r < task.rows; ++r)
    for (int64_t c = 0; c < width; c += kLanes) {
      const float total = softmaxes[r * heads + c / size].total;
      store(row_of<T>(a.output, first_token + r) + first_column + c,
            total == 0 ? Floats{} : load(sums + r * width + c) / total);
    }
}

inline void attention(const Attention& a) {
  std::vector<AttentionTask> tasks;
  const int64_t threads = omp_get_max_threads();
  for (int64_t request = 0; request < a.requests; ++request)
    for (int64_t row = 0; row < a.query_lens[request]; row += kQueryTile) {
      const int64_t rows = std::min(kQueryTile, a.query_lens[request] - row);
      // Few rows are bound by memory and want long runs of it; many want the cache.
      const int64_t heads = rows > 8 ? 1 : ceil_div(a.kv_heads, ceil_div(threads, a.requests));
      for (int64_t head = 0; head < a.kv_heads; head += heads)
        tasks.push_back({request, row, rows, head, std::min(heads, a.kv_heads - head)});
    }
  with_type(a.query.dtype, [&]<class T>(T) {
#pragma omp parallel for schedule(dynamic) if (tasks.size() > 1)
    for (size_t i = 0; i < tasks.size(); ++i) run_attention_task<T>(a, tasks[i]);
  });
}
