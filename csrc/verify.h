// The fused rejection sampling kernel. vllm_ascend_spec/ascend/ops/verify/torch_body.py defines
// what it computes. p is the target's distribution, and q is the drafter's.

// Verifies one request's draft tokens a row at a time, and reads only the rows that it needs.
class RequestVerifier {
 public:
  RequestVerifier(const Verification& batch, int64_t request, bool threaded, Distribution& target,
                  Distribution& draft)
      : batch_(batch),
        request_(request),
        slot_(batch.slots[request]),
        first_row_(batch.first_rows[request]),
        temperature_(batch.temperature[slot_]),
        threaded_(threaded),
        target_(target),
        draft_(draft) {
    const int64_t offered = batch.end_rows[request] - first_row_ - 1;
    while (drafts_ < offered && draft_at(drafts_) >= 0) ++drafts_;
  }

  void run() {
    const bool match = batch_.rule == Rule::kMatch || temperature_ == 0 || batch_.seeded[slot_];
    const Outcome outcome = match                         ? by_matching()
                            : batch_.rule == Rule::kRatio ? by_ratio()
                                                          : by_block();
    int64_t* tokens = batch_.tokens + request_ * batch_.width;
    std::fill_n(tokens, batch_.width, -1);
    for (int64_t step = 0; step < outcome.accepted; ++step) tokens[step] = draft_at(step);
    tokens[outcome.accepted] = outcome.last_token;
    batch_.num_tokens[request_] = int32_t(outcome.accepted + 1);
    batch_.unusable[request_] = !target_.usable();
    batch_.rows_read[request_] = rows_read_;
  }

 private:
  struct Outcome {
    int64_t accepted, last_token;
  };

  int64_t draft_at(int64_t step) const { return batch_.inputs[first_row_ + step + 1]; }
  int64_t position(int64_t step) const { return batch_.positions[first_row_ + step]; }
  bool one_hot() const { return !batch_.draft_logits.data; }
  Noise noise(int64_t step) const { return Noise(batch_.seeds[slot_], position(step)); }

  // Opens the target's row for this step, and returns whether it has a draft token to verify.
  bool open(int64_t step) {
    ++rows_read_;
    target_.open(batch_.logits, first_row_ + step, temperature_, threaded_);
    if (target_.usable() && temperature_ != 0)
      target_.filter(batch_.top_k[slot_], batch_.top_p[slot_], batch_.min_p[slot_]);
    return step < drafts_ && target_.usable();
  }

  // Returns log(p / q) of the open row's draft token.
  float log_ratio(int64_t step) {
    target_.normalize();
    if (one_hot()) return target_.log_probability(draft_at(step));
    draft_.open(batch_.draft_logits, slot_ * batch_.draft_steps + step,
                batch_.draft_temperature[slot_], threaded_);
    draft_.normalize();
    const float ratio =
        target_.log_probability(draft_at(step)) - draft_.log_probability(draft_at(step));
    return std::isnan(ratio) ? -kInfinity : ratio;
  }

  int64_t sample(int64_t step) const {
    if (temperature_ == 0 || !target_.usable()) return target_.argmax();
    return target_.draw(noise(step), [](int64_t) { return 0.0f; });
  }

  // Draws a token from the residual, max(weight * p - q, 0).
  int64_t sample_residual(int64_t step, float log_weight) const {
    return target_.draw(noise(step), [&](int64_t token) {
      if (one_hot()) return token == draft_at(step) ? -kInfinity : 0.0f;
      const float ratio =
          std::exp(draft_.log_probability(token) - target_.log_probability(token) - log_weight);
      return ratio < 1 ? std::log1p(-ratio) : -kInfinity;
    });
  }

  Outcome by_matching() {
    for (int64_t step = 0;; ++step) {
      const bool has_draft = open(step);
      const int64_t token = sample(step);
      if (!has_draft || token != draft_at(step)) return {step, token};
    }
  }

  Outcome by_ratio() {
    for (int64_t step = 0;; ++step) {
      if (!open(step)) return {step, sample(step)};
      if (log_ratio(step) <= std::log(acceptance_uniform(batch_.seeds[slot_], position(step))))
        return {step, sample_residual(step, 0)};
    }
  }

  // Block verification may accept a prefix after a shorter one has failed. So it reads on until the
  // draft ends or has an impossible token, and then reopens the row after the accepted prefix.
  Outcome by_block() {
    int64_t accepted = 0, step = 0;
    float log_weight = 0, accepted_log_weight = 0;
    bool has_draft;
    for (;; ++step) {
      has_draft = open(step);
      const float ratio = has_draft ? log_ratio(step) : 0;
      if (step > 0) {
        const float weight = std::exp(log_weight);
        float threshold = weight;
        if (has_draft) {
          const float excess =
              one_hot() ? weight * (1 - std::exp(ratio)) : target_.excess_over(draft_, weight);
          threshold = excess + 1 - weight > 0 ? excess / (excess + 1 - weight) : 1;
        }
        const int64_t seed = batch_.seeds[slot_] ^ ((step - 1) << 32);
        if (acceptance_uniform(seed, position(step - 1)) <= threshold) {
          accepted = step;
          accepted_log_weight = log_weight;
        }
      }
      log_weight = std::min(log_weight + ratio, 0.0f);
      if (!has_draft || log_weight == -kInfinity) break;
    }
    if (accepted < step) {
      has_draft = open(accepted);
      log_ratio(accepted);
    }
    return {accepted,
            has_draft ? sample_residual(accepted, accepted_log_weight) : sample(accepted)};
  }

  const Verification& batch_;
  const int64_t request_, slot_, first_row_;
  const float temperature_;
  const bool threaded_;
  Distribution &target_, &draft_;
  int64_t drafts_ = 0;
  int32_t rows_read_ = 0;
};

inline void verify(const Verification& batch) {
  const auto run = [&](int64_t request, bool threaded) {
    thread_local Distribution target, draft;  // the only scratch memory: a row or two a thread
    RequestVerifier(batch, request, threaded, target, draft).run();
  };
  const int threads = omp_get_max_threads();
  // With few requests the threads share each row. Otherwise each thread takes whole requests.
  if (2 * batch.requests <= std::min(threads, kThreadsPerRow)) {
    for (int64_t request = 0; request < batch.requests; ++request) run(request, true);
    return;
  }
#pragma omp parallel for schedule(dynamic)
  for (int64_t request = 0; request < batch.requests; ++request) run(request, false);
}
