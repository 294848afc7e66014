// Counter-based random numbers, on the streams that vLLM's sampler uses.

// Mixes one word into a MurmurHash3 state (x86, 32 bits). Word is uint32_t or a vector of them.
template <class Word>
ALWAYS_INLINE Word murmur_absorb(Word state, Word word) {
  word *= 0xcc9e2d51u;
  state ^= ((word << 15) | (word >> 17)) * 0x1b873593u;
  return ((state << 13) | (state >> 19)) * 5u + 0xe6546b64u;
}

// Returns the multiplicative inverse of an odd number modulo 2^32, by Newton's method.
consteval uint32_t reciprocal(uint32_t odd) {
  uint32_t result = odd;
  while (result * odd != 1) result *= 2 - odd * result;
  return result;
}

// Gumbel noise for every token at one position of one request.
class Noise {
 public:
  Noise(int64_t seed, int64_t position) {
    for (const int64_t word : {seed, seed >> 32, position})
      state_ = murmur_absorb(state_, uint32_t(word));
  }

  float at(int64_t token) const {
    const uint32_t bits = hash(uint32_t(token));
    const float uniform = float(bits >> 16) * 0x1p-16f + (float(bits & 0xffff) + 0.5f) * 0x1p-32f;
    return -std::log(-std::log1p(-std::min(uniform, 1 - 0x1p-24f)));
  }

  // Returns an upper bound on at(token) without taking a logarithm. The noise is below
  // -ln(uniform), and a float's bits, read as a scaled integer, never exceed its logarithm.
  ALWAYS_INLINE Floats bound(Words tokens) const {
    const Floats scaled = __builtin_convertvector(Ints(hash(tokens) >> 1), Floats);
    constexpr float kLn2 = 0.69314718f;
    return (158 * kLn2 + 0.01f) - __builtin_convertvector(Ints(scaled), Floats) * (kLn2 * 0x1p-23f);
  }

  // Calls body(token) for each token whose noise may exceed largest_of_rest(vocab). The smallest
  // hashes give the largest noise, and the hash can be inverted, so this finds those tokens without
  // looking at the others.
  template <class Body>
  void for_each_lucky(uint32_t vocab, Body body) const {
    static const std::vector<uint32_t> undone = undo_smallest_hashes();
    for (uint32_t first = 0; first < lucky_hashes(vocab); first += kLanes) {
      const Words word = (load_bits<Words>(&undone[first]) ^ state_) * reciprocal(0x1b873593u);
      const Words tokens = ((word >> 15) | (word << 17)) * reciprocal(0xcc9e2d51u);
      for (uint32_t lanes = below(tokens, vocab); lanes; lanes &= lanes - 1)
        body(tokens[std::countr_zero(lanes)]);
    }
  }

  // Returns an upper bound on the noise of the tokens that `for_each_lucky` does not visit.
  static float largest_of_rest(uint32_t vocab) {
    return 0.01f - std::log(lucky_hashes(vocab) * 0x1p-32f);
  }

 private:
  static constexpr uint32_t kMostLuckyHashes = 1 << 15;

  static uint32_t lucky_hashes(uint32_t vocab) { return std::min(vocab / 4 + 1, kMostLuckyHashes); }

  // Inverts the last steps of the hash, which do not depend on state_, for the smallest hashes.
  static std::vector<uint32_t> undo_smallest_hashes() {
    std::vector<uint32_t> undone;
    for (uint32_t hash = 0; hash < kMostLuckyHashes; ++hash) {
      uint32_t bits = (hash ^ (hash >> 16)) * reciprocal(0xc2b2ae35u);
      bits = (bits ^ (bits >> 13) ^ (bits >> 26)) * reciprocal(0x85ebca6bu);
      undone.push_back(std::rotr(((bits ^ (bits >> 16) ^ 16u) - 0xe6546b64u) * reciprocal(5), 13));
    }
    return undone;
  }

  template <class Word>
  ALWAYS_INLINE Word hash(Word token) const {
    Word bits = murmur_absorb<Word>(Word{} + state_, token) ^ 16u;
    bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
    return bits ^ (bits >> 16);
  }

  uint32_t state_ = 0;
};

// Returns a uniform number in (0, 1) from Philox 4x32-10, scaled as Triton's `rand` does.
inline float acceptance_uniform(int64_t seed, int64_t position) {
  uint32_t a = uint32_t(position), b = 0, c = 0, d = 0;
  uint32_t low_key = uint32_t(seed), high_key = uint32_t(seed >> 32);
  for (int round = 0; round < 10; ++round, low_key += 0x9e3779b9u, high_key += 0xbb67ae85u) {
    const uint64_t from_a = uint64_t(a) * 0xd2511f53u, from_c = uint64_t(c) * 0xcd9e8d57u;
    a = uint32_t(from_c >> 32) ^ b ^ low_key;
    c = uint32_t(from_a >> 32) ^ d ^ high_key;
    b = uint32_t(from_c);
    d = uint32_t(from_a);
  }
  return float(std::max(a >> 31 ? ~a : a, 1u)) * 4.6566127342e-10f;
}
