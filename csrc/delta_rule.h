// The gated delta rule. It takes one row at a time, so that a row's result has the same bits
// however the rows are divided into steps.

// One strip of a state's columns, which stays in the L1 cache through all the rows.
class StateStrip {
 public:
  StateStrip(const DeltaRule& job, int64_t head, int64_t column)
      : job_(job),
        cells_(scratch(job.key_size * kStateStrip)),
        query_at_(head / (job.heads / job.key_heads) * job.key_size),
        key_at_(query_at_ + job.key_heads * job.key_size),
        value_at_(2 * job.key_heads * job.key_size + head * job.value_size + column),
        decay_at_(job.width - 2 * job.heads + head) {}

  void clear() { std::fill_n(cells_, job_.key_size * kStateStrip, 0.0f); }

  void read(const float* from) {
    for (int64_t i = 0; i < job_.key_size; ++i)
      std::copy_n(from + i * job_.value_size, kStateStrip, cells_ + i * kStateStrip);
  }

  void write(float* to) const {
    for (int64_t i = 0; i < job_.key_size; ++i)
      std::copy_n(cells_ + i * kStateStrip, kStateStrip, to + i * job_.value_size);
  }

  // Updates the strip with one row, and writes that row's output. It is never inlined, because two
  // copies might fuse their multiply-adds differently.
  __attribute__((noinline)) void take_in(const float* row, float* output) {
    const float *query = row + query_at_, *key = row + key_at_;
    const float decay = std::exp(row[decay_at_]), strength = row[decay_at_ + job_.heads];
    Floats change[kVectors] = {}, sums[kVectors] = {};
    for (int64_t i = 0; i < job_.key_size; ++i)
      for (int v = 0; v < kVectors; ++v)
        change[v] += key[i] * load(cells_ + i * kStateStrip + v * kLanes);
    for (int v = 0; v < kVectors; ++v)
      change[v] = (load(row + value_at_ + v * kLanes) - change[v] * decay) * strength;
    for (int64_t i = 0; i < job_.key_size; ++i)
      for (int v = 0; v < kVectors; ++v) {
        float* cell = cells_ + i * kStateStrip + v * kLanes;
        const Floats updated = load(cell) * decay + key[i] * change[v];
        store(cell, updated);
        sums[v] += query[i] * updated;
      }
    for (int v = 0; v < kVectors; ++v) store(output + v * kLanes, sums[v]);
  }

 private:
  static constexpr int kVectors = kStateStrip / kLanes;
  const DeltaRule& job_;
  float* cells_;
  int64_t query_at_, key_at_, value_at_, decay_at_;
};

inline void delta_rule(const DeltaRule& job) {
#pragma omp parallel for schedule(dynamic)
  for (int64_t task = 0; task < job.requests * job.heads; ++task) {
    const Span& span = job.spans[task / job.heads];
    const int64_t head = task % job.heads;
    float* state = job.states + (span.slot * job.heads + head) * job.key_size * job.value_size;
    const float* ring = job.recent + span.slot * job.ring * job.width;
    for (int64_t column = 0; span.size && column < job.value_size; column += kStateStrip) {
      StateStrip strip(job, head, column);
      span.settled ? strip.read(state + column) : strip.clear();
      float unused[kStateStrip];
      for (int64_t back = 0; back < span.pending; ++back)
        strip.take_in(ring + (span.settled + back) % job.ring * job.width, unused);
      for (int64_t token = span.start; token < span.start + span.size; ++token) {
        strip.take_in(job.rows + token * job.width,
                      job.output + (token * job.heads + head) * job.value_size + column);
        if (token + 1 == span.start + span.sure) strip.write(state + column);
      }
    }
  }
}
