// Treats one row of logits as a distribution: finds its peak (the largest logit), filters it,
// normalizes it and draws from it.
//
// One pass over memory records each block's largest logit. Everything after that skips the blocks
// that cannot matter, and finds the others in the CPU's cache. NaN counts as -inf.

constexpr int64_t kBlock = 512;
constexpr int kThreadsPerRow = 8;

// Calls body(begin, end) on ranges that cover the blocks: one range, or one for each thread.
template <class Body>
ALWAYS_INLINE void for_each_block(int64_t blocks, bool threaded, Body body) {
  if (!threaded) return body(0, blocks);
#pragma omp parallel num_threads(std::min(omp_get_max_threads(), kThreadsPerRow))
  {
    const int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    body(blocks * thread / threads, blocks * (thread + 1) / threads);
  }
}

template <class T>
ALWAYS_INLINE float block_peak(const T* from) {
  Floats peaks[4] = {splat(-kInfinity), splat(-kInfinity), splat(-kInfinity), splat(-kInfinity)};
#pragma GCC unroll 4
  for (int64_t i = 0; i < kBlock; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (size_t line = 0; line < 4 * kLanes * sizeof(T); line += 64)
      prefetch<3>(from + i, 4096 + line);
    Floats values[4];
    load_pair(from + i, values[0], values[1]);
    load_pair(from + i + 2 * kLanes, values[2], values[3]);
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) peaks[v] = larger(values[v], peaks[v]);
  }
  return max_of_lanes(larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3])));
}

class Distribution {
 public:
  // Switches to a row, and makes the pass that finds each block's peak and the row's argmax.
  void open(const Matrix& logits, int64_t row, float temperature, bool threaded) {
    logits_ = &logits;
    row_ = row;
    temperature_ = temperature;
    blocks_ = ceil_div(logits.columns, kBlock);
    threaded_ = threaded && blocks_ >= 64;
    cutoff_ = -kInfinity;
    peaks_.resize(blocks_);
    const int64_t whole_blocks = logits.columns / kBlock;
    with_type(logits.dtype, [&]<class T>(T) {
      const T* from = row_of<T>(logits, row);
      for_each_block(whole_blocks, threaded_, [&](int64_t begin, int64_t end) {
        for (int64_t b = begin; b < end; ++b) peaks_[b] = block_peak(from + b * kBlock);
      });
    });
    if (whole_blocks < blocks_) {
      read(whole_blocks, last_block_);
      peaks_[whole_blocks] = block_peak(last_block_);
    }
    const int64_t best = std::max_element(peaks_.begin(), peaks_.end()) - peaks_.begin();
    peak_ = peaks_[best];
    float values[kBlock];
    read(best, values);
    argmax_ = best * kBlock + (std::find(values, values + kBlock, peak_) - values);
  }

  bool usable() const { return std::isfinite(peak_); }
  int64_t argmax() const { return argmax_; }

  // Applies min-p, top-k and top-p. Each only raises the cutoff, the smallest logit that survives,
  // so tied logits stay or go together.
  void filter(int64_t top_k, float top_p, float min_p) {
    if (min_p > 0) cutoff_ = peak_ + temperature_ * std::log(min_p);
    if (top_k > 0 && top_k < logits_->columns) {
      const int64_t count = keep_top_k(top_k);
      if (top_p < 1) keep_mass(top_p * mass_of(survivors_.data(), count), count);
    } else if (top_p < 1) {
      keep_top_p(top_p);
    }
  }

  // Must be called before `log_probability` or `excess_over`.
  void normalize() {
    log_total_ = float(std::log(sum_over_blocks([&](int64_t, const float* values) {
      Floats sum{};
      for (int64_t i = 0; i < kBlock; i += kLanes) sum += exp(relative(load(values + i)));
      return sum;
    })));
  }

  float log_probability(int64_t token) const {
    return (logit_of(token) - peak_) / temperature_ - log_total_;
  }

  // Returns the sum over all tokens of max(weight * this - other, 0).
  float excess_over(const Distribution& other, float weight) {
    return float(sum_over_blocks([&](int64_t block, const float* values) {
      float others[kBlock];
      other.read(block, others);
      Floats sum{};
      for (int64_t i = 0; i < kBlock; i += kLanes) {
        const Floats p = exp(relative(load(values + i)) - log_total_);
        const Floats q = exp(other.relative(load(others + i)) - other.log_total_);
        sum += larger(weight * p - q, Floats{});
      }
      return sum;
    }));
  }

  // Draws a token by Gumbel-max. Each token's probability is scaled by exp(log_share(token)), which
  // is at most 1. Exact noise is computed only for tokens that could beat the best score so far.
  template <class LogShare>
  int64_t draw(const Noise& noise, LogShare log_share) const {
    struct Draw {
      float score;
      int64_t token;
      void consider(float other_score, int64_t other_token) {
        if (other_score > score || (other_score == score && other_token < token))
          if (other_score > -kInfinity) *this = {other_score, other_token};
      }
    };
    const auto score = [&](float logit, int64_t token) {
      return logit / temperature_ + log_share(token) + noise.at(token);
    };
    Draw start{-kInfinity, argmax_}, results[kThreadsPerRow];
    start.consider(score(peak_, argmax_), argmax_);
    const float inverse = 1 / temperature_;
    const float rounding = std::abs(peak_ * inverse) * 0x1p-20f;
    // Considers each token of blocks [begin, end) that could beat `best` with noise of `luck`.
    const auto search = [&](Draw best, int64_t begin, int64_t end, float luck) {
      uint32_t tokens[kBlock + kLanes] = {};
      for (int64_t b = begin; b < end; ++b) {
        const float least = std::max(cutoff_, (best.score - luck - rounding) * temperature_);
        const int64_t count =
            collect(b, least, tokens, [](Floats, Words own) { return own; }) - tokens;
        for (int64_t i = 0; i < count; i += kLanes) {
          const Floats bounds = noise.bound(load_bits<Words>(tokens + i)) + rounding;
          uint32_t lanes = at_least(peaks_[b] * inverse + bounds, best.score);
          for (lanes &= below(Words(lane_numbers()), count - i); lanes; lanes &= lanes - 1) {
            const int lane = std::countr_zero(lanes);
            const float logit = logit_of(tokens[i + lane]);
            if (logit * inverse + bounds[lane] >= best.score)
              best.consider(score(logit, tokens[i + lane]), tokens[i + lane]);
          }
        }
      }
      return best;
    };
    // The likely winners go first, because a high score lets the full search skip more.
    start = search(start, 0, blocks_, 2);
    float luck = Noise::largest_of_rest(logits_->columns);
    if (cutoff_ * inverse + luck >= start.score)
      luck = kInfinity;  // the cutoff already skips more tokens than this bound would
    else
      noise.for_each_lucky(logits_->columns, [&](int64_t token) {
        start.consider(score(logit_of(token), token), token);
      });
    std::fill_n(results, kThreadsPerRow, start);
    for_each_block(blocks_, threaded_, [&](int64_t begin, int64_t end) {
      results[threaded_ ? omp_get_thread_num() : 0] = search(start, begin, end, luck);
    });
    for (const Draw& result : results) start.consider(result.score, result.token);
    return start.token;
  }

 private:
  ALWAYS_INLINE Floats relative(Floats logits) const {
    return (logits - peak_) * (1 / temperature_);
  }

  // Returns a token's logit, or -inf if it is NaN or was filtered out.
  float logit_of(int64_t token) const {
    float logit = 0;
    with_type(logits_->dtype,
              [&]<class T>(T) { logit = load_some(row_of<T>(*logits_, row_) + token, 1)[0]; });
    return logit >= cutoff_ ? logit : -kInfinity;
  }

  // Reads a block as floats, with -inf for NaN, for filtered logits and past the row's end.
  void read(int64_t block, float* to) const {
    const int64_t count = std::min(kBlock, logits_->columns - block * kBlock);
    const float cutoff = cutoff_;
    with_type(logits_->dtype, [&]<class T>(T) {
      const T* from = row_of<T>(*logits_, row_) + block * kBlock;
      for (int64_t i = 0; i < count; i += kLanes) {
        const Floats values = load_some(from + i, count - i);
        store(to + i, values >= cutoff ? values : splat(-kInfinity));
      }
    });
    std::fill(to + count, to + kBlock, -kInfinity);
  }

  // Sums term(block, values) over the blocks that survive the cutoff. It adds in block order, so
  // that the total does not depend on the number of threads.
  template <class Term>
  double sum_over_blocks(Term term) {
    sums_.assign(blocks_, 0.0f);
    for_each_block(blocks_, threaded_, [&](int64_t begin, int64_t end) {
      float values[kBlock];
      for (int64_t b = begin; b < end; ++b)
        if (peaks_[b] >= cutoff_) {
          read(b, values);
          sums_[b] = sum_of_lanes(term(b, values));
        }
    });
    double total = 0;
    for (const float sum : sums_) total += sum;
    return total;
  }

  // Appends pick(logits, tokens) to `to` for a block's finite logits of `least` or more, and
  // returns the new end.
  template <class Item, class Pick>
  ALWAYS_INLINE Item* collect(int64_t block, float least, Item* to, Pick pick) const {
    least = std::max(least, std::numeric_limits<float>::lowest());
    if (peaks_[block] < least) return to;
    const int64_t first = block * kBlock;
    const auto scan = [=](const auto* from, Item* end) {
      Words tokens = Words(lane_numbers()) + uint32_t(first);
#pragma GCC unroll 4
      for (int64_t i = 0; i < kBlock; i += kLanes, tokens += kLanes) {
        const Floats logits = load(from + i);
        end = append(end, pick(logits, tokens), at_least(logits, least));
      }
      return end;
    };
    if (first + kBlock > logits_->columns) return scan(last_block_, to);
    with_type(logits_->dtype,
              [&]<class T>(T) { to = scan(row_of<T>(*logits_, row_) + first, to); });
    return to;
  }

  // Gathers the finite logits of `least` or more in survivors_, and returns their number.
  int64_t gather(float least) {
    survivors_.resize(logits_->columns + kLanes);
    float* to = survivors_.data();
    for (int64_t b = 0; b < blocks_; ++b)
      to = collect(b, least, to, [](Floats logits, Words) { return logits; });
    return to - survivors_.data();
  }

  // Returns the mass of some gathered logits, on a scale where the peak's mass is 1.
  double mass_of(const float* values, int64_t count) const {
    Floats sum{};
    for (int64_t i = 0; i < count; i += kLanes)
      sum += lane_numbers() < int32_t(count - i) ? exp(relative(load(values + i))) : Floats{};
    return sum_of_lanes(sum);
  }

  // Raises the cutoff to the k-th largest logit. Leaves the logits that survive in survivors_, and
  // returns their number.
  int64_t keep_top_k(int64_t k) {
    if (k <= blocks_) {  // k blocks reach the k-th largest peak, so k logits do too
      sums_ = peaks_;
      std::nth_element(sums_.begin(), sums_.begin() + k - 1, sums_.end(), Descending{});
      cutoff_ = std::max(cutoff_, sums_[k - 1]);
    }
    const int64_t count = gather(cutoff_);
    if (count < k) return count;
    float* values = survivors_.data();
    std::nth_element(values, values + k - 1, values + count, Descending{});
    cutoff_ = values[k - 1];
    return std::remove_if(values + k, values + count, [&](float x) { return x < cutoff_; }) -
           values;
  }

  // Most rows have nearly all their mass close to the peak, so this looks there first.
  void keep_top_p(float top_p) {
    normalize();
    const double wanted = top_p * std::exp(double(log_total_));
    // All the logits that are more than this far below the peak hold less than 1 - top_p together.
    const float deepest = -log_total_ - std::log((1 - top_p) / logits_->columns);
    for (float depth = 4;; depth += 3) {
      const float least = peak_ - temperature_ * std::clamp(deepest, 0.0f, depth);
      const int64_t count = gather(std::max(cutoff_, least));
      if (depth >= deepest || mass_of(survivors_.data(), count) >= wanted)
        return keep_mass(wanted, count);
    }
  }

  // Raises the cutoff so that a gathered logit stays only if the mass above it is below `wanted`.
  // It selects by halving instead of sorting.
  void keep_mass(double wanted, int64_t count) {
    float* values = survivors_.data();
    while (count > 1) {
      const int64_t half = count / 2;
      std::nth_element(values, values + half, values + count, Descending{});
      const double upper_mass = mass_of(values, half);
      if (upper_mass >= wanted) {
        count = half;
      } else {
        wanted -= upper_mass;
        values += half;
        count -= half;
      }
    }
    cutoff_ = values[0];
  }

  const Matrix* logits_ = nullptr;
  int64_t row_ = 0, blocks_ = 0, argmax_ = 0;
  float temperature_ = 1, peak_ = 0, cutoff_ = 0, log_total_ = 0;
  bool threaded_ = false;
  std::vector<float> peaks_, sums_, survivors_;
  float last_block_[kBlock];  // a padded copy of the last block, if the row ends inside it
};

// Only reads the whole blocks of some rows, threaded like verification. Benchmarks use it as the
// limit on verification's speed.
inline uint32_t read_rows(const Matrix& x, const int64_t* rows, int64_t count) {
  const int64_t row_blocks = x.columns / kBlock;
  uint32_t checksum = 0;
  with_type(x.dtype, [&]<class T>(T) {
#pragma omp parallel for reduction(^ : checksum)
    for (int64_t block = 0; block < count * row_blocks; ++block) {
      const T* from = row_of<T>(x, rows[block / row_blocks]) + block % row_blocks * kBlock;
      Words bits{};
      for (int64_t i = 0; i < kBlock; i += sizeof(Words) / sizeof(T))
        bits ^= load_bits<Words>(from + i);
      for (int lane = 0; lane < kLanes; ++lane) checksum ^= bits[lane];
    }
  });
  return checksum;
}
