// The searches of n-gram and suffix decoding. lookup.py and corpus.py in
// vllm_ascend_spec/ascend/ops/fallbacks/ define them, with hundreds of whole-batch torch operators.
// These versions stop at the first token that differs.
#include "arguments.h"

namespace ascend_spec {
namespace {

using Tokens = std::span<const int32_t>;
constexpr int kLongKey = 4, kShortKey = 2;

// Finds the longest earlier occurrence of each request's last tokens, up to `depth` of them.
// Returns its length and the position after it.
std::tuple<Tensor, Tensor> longest_match(const Tensor& token_ids, const Tensor& slots,
                                         const Tensor& total_len, int64_t depth) {
  REQUIRE(token_ids.dim() == 2, "token_ids must be [slots, length]");
  expect(token_ids, token_ids.sizes(), types().int32, "token_ids");
  const int64_t requests = slots.numel(), width = token_ids.size(1);
  const int64_t* slot = values<int64_t>(slots, requests, "slots");
  const int32_t* lengths = values<int32_t>(total_len, token_ids.size(0), "total_len");
  expect_within(slot, requests, 0, token_ids.size(0), "slots");
  Tensor sizes = Tensor::empty({requests}, types().int64);
  Tensor ends = Tensor::empty({requests}, types().int64);
  for (int64_t request = 0; request < requests; ++request) {
    const int32_t* text = token_ids.data<int32_t>() + slot[request] * width;
    const int64_t length = std::min<int64_t>(lengths[slot[request]], width);
    int64_t best = 0, best_end = 0;
    for (int64_t end = length - 1; end > best && best < depth; --end) {  // the latest wins a tie
      int64_t size = 0;
      while (size < std::min(depth, end) && text[end - 1 - size] == text[length - 1 - size]) ++size;
      if (size > best) best = size, best_end = end;
    }
    sizes.data<int64_t>()[request] = best;
    ends.data<int64_t>()[request] = best_end;
  }
  return {std::move(sizes), std::move(ends)};
}

int32_t token_at(Tokens corpus, int64_t place) {
  return 0 <= place && place < std::ssize(corpus) ? corpus[place] : -1;
}

// A position in the corpus whose preceding `size` tokens match the request's last ones. A more
// recent reply has a larger `entry`.
struct Match {
  int64_t entry, place, size;
};

// Returns the distinct matches that the index holds for `tail`, whose newest token comes first.
std::vector<Match> matches_of(Tokens tail, int64_t depth, Tokens corpus, const Tensor& table,
                              uint64_t multiplier) {
  const int64_t buckets = table.size(1), per_bucket = table.size(2);
  std::vector<Match> matches;
  for (int key : {kLongKey, kShortKey}) {
    uint64_t hash = 0;
    for (int64_t token : tail.first(key)) hash = (hash ^ token) * multiplier;
    const int64_t mixed = (static_cast<int64_t>(hash) >> 29) ^ hash;
    const int64_t bucket = (mixed & (buckets - 1)) + (key == kShortKey) * buckets;
    for (int64_t entry : std::span(table.data<int64_t>() + bucket * per_bucket, per_bucket)) {
      const int64_t place = entry & 0xFFFFFFFF;
      int64_t size = 0;
      while (size < depth && token_at(corpus, place - 1 - size) == tail[size]) ++size;
      if (entry >= 0 && size >= key && token_at(corpus, place) >= 0 &&
          !std::ranges::count(matches, place, &Match::place))
        matches.push_back({entry, place, size});
    }
  }
  return matches;
}

// Fills `chain` with draft tokens. Each is chosen by a vote among the matches that have agreed so
// far, and the newest match breaks a tie. Returns the total of the winning votes.
int64_t elect(std::vector<Match> voters, Tokens corpus, std::vector<int64_t>& chain) {
  int64_t votes = 0;
  std::ranges::fill(chain, -1);
  for (size_t step = 0; step < chain.size(); ++step) {
    const auto vote = [&](const Match& voter) { return token_at(corpus, voter.place + step); };
    std::erase_if(voters, [&](const Match& voter) { return vote(voter) < 0; });
    if (voters.empty()) break;
    chain[step] = vote(std::ranges::max(voters, {}, [&](const Match& voter) {
      return std::pair(std::ranges::count(voters, vote(voter), vote), voter.entry);
    }));
    std::erase_if(voters, [&](const Match& voter) { return vote(voter) != chain[step]; });
    votes += std::ssize(voters);
  }
  return votes;
}

std::tuple<Tensor, Tensor> draft_from_corpus(const Tensor& corpus, const Tensor& table,
                                             const Tensor& tail, int64_t depth, int64_t count,
                                             int64_t multiplier) {
  REQUIRE(table.dim() == 3 && table.size(1) > 0, "table must be [2, buckets, entries]");
  REQUIRE(tail.dim() == 2 && tail.size(1) >= std::max<int64_t>(depth, kLongKey) && count >= 0,
          "tail must hold a key and `depth` tokens of each request");
  expect(table, {2, table.size(1), table.size(2)}, types().int64, "table");
  expect(tail, tail.sizes(), types().int32, "tail");
  const Tokens text(values<int32_t>(corpus, corpus.numel(), "corpus"), corpus.numel());
  Tensor sizes = Tensor::empty({tail.size(0)}, types().int64);
  Tensor drafts = Tensor::empty({tail.size(0), count}, types().int64);
  std::vector<int64_t> chain(count);
  for (int64_t request = 0; request < tail.size(0); ++request) {
    const Tokens own(tail.data<int32_t>() + request * tail.size(1), tail.size(1));
    int64_t* best = drafts.data<int64_t>() + request * count;
    int64_t best_size = 0, best_votes = 0, best_voters = 1;
    std::fill_n(best, count, -1);
    // There is one election for each size of match, among the matches of at least that size. The
    // largest share of the votes wins, and then the longest match.
    for (auto voters = matches_of(own, depth, text, table, multiplier); !voters.empty();) {
      const int64_t size = std::ranges::min(voters, {}, &Match::size).size;
      const int64_t votes = elect(voters, text, chain);
      if (votes * best_voters >= best_votes * std::ssize(voters)) {
        best_size = size, best_votes = votes, best_voters = std::ssize(voters);
        std::ranges::copy(chain, best);
      }
      std::erase_if(voters, [&](const Match& voter) { return voter.size == size; });
    }
    sizes.data<int64_t>()[request] = best_size;
  }
  return {std::move(sizes), std::move(drafts)};
}

}  // namespace

void define_lookup_operators(torch_abi::Library& library) {
  library.define_recordable<longest_match>(
      "longest_match(Tensor token_ids, Tensor slots, Tensor total_len, int depth) "
      "-> (Tensor, Tensor)");
  library.define_recordable<draft_from_corpus>(
      "draft_from_corpus(Tensor corpus, Tensor table, Tensor tail, int depth, int count, "
      "int multiplier) -> (Tensor, Tensor)");
}

}  // namespace ascend_spec
