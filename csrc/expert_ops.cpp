// The operators of a mixture of experts. Choosing and sorting are too little work to need
// vectorized kernels.
#include <numeric>

#include "arguments.h"

namespace ascend_spec {
namespace {

// Puts the indices of the `count` largest keys first in `order`. The earlier one wins a tie.
void rank(const std::vector<float>& keys, int64_t count, std::vector<int32_t>& order) {
  order.resize(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::partial_sort(order, order.begin() + count, [&](int32_t a, int32_t b) {
    return keys[a] > keys[b] || (keys[a] == keys[b] && a < b);
  });
}

void score(const float* logits, bool sigmoid, std::vector<float>& scores) {
  const float peak = *std::max_element(logits, logits + scores.size());
  float total = 0;
  for (size_t e = 0; e < scores.size(); ++e)
    total += scores[e] = sigmoid ? 1 / (1 + std::exp(-logits[e])) : std::exp(logits[e] - peak);
  if (!sigmoid)
    for (float& each : scores) each /= total;
}

std::tuple<Tensor, Tensor> choose_experts(const Tensor& logits, const OptionalTensor& bias,
                                          int64_t k, int64_t groups, int64_t kept_groups,
                                          bool sigmoid) {
  constexpr float kOut = -std::numeric_limits<float>::infinity();
  const Matrix x = matrix(logits, "logits");
  expect(logits, logits.sizes(), types().float32, "logits");
  const float* offsets = bias ? values<float>(*bias, x.columns, "bias") : nullptr;
  REQUIRE(0 < kept_groups && kept_groups <= groups && x.columns % groups == 0,
          "groups must divide the experts, and kept_groups must be some of them");
  const int64_t size = x.columns / groups;
  REQUIRE(size > 1 && 0 < k && k <= kept_groups * size, "the kept groups must hold k experts");
  Tensor weights = Tensor::empty({x.rows, k}, types().float32);
  Tensor ids = Tensor::empty({x.rows, k}, types().int32);
  std::vector<float> scores(x.columns), keys(x.columns), group_keys(groups);
  std::vector<int32_t> order;
  for (int64_t row = 0; row < x.rows; ++row) {
    score(logits.data<float>() + row * x.columns, sigmoid, scores);
    for (int64_t e = 0; e < x.columns; ++e)  // fmax drops a NaN, which cannot be ordered
      keys[e] = std::fmax(scores[e] + (offsets ? offsets[e] : 0), kOut);
    if (kept_groups < groups) {
      for (int64_t group = 0; group < groups; ++group) {
        float best = kOut, second = kOut;
        for (float key : std::span(&keys[group * size], size)) {
          second = std::max(second, std::min(best, key));
          best = std::max(best, key);
        }
        group_keys[group] = std::fmax(offsets ? best + second : best, kOut);
      }
      rank(group_keys, kept_groups, order);
      for (int64_t i = kept_groups; i < groups; ++i)
        std::fill_n(&keys[order[i] * size], size, kOut);
    }
    rank(keys, k, order);
    float total = 1e-20f;
    for (int64_t i = 0; i < k; ++i) total += scores[order[i]];
    for (int64_t i = 0; i < k; ++i) {
      ids.data<int32_t>()[row * k + i] = order[i];
      weights.data<float>()[row * k + i] = scores[order[i]] / (sigmoid ? total : 1);
    }
  }
  return {std::move(weights), std::move(ids)};
}

std::tuple<Tensor, Tensor, Tensor> sort_by_expert(const Tensor& x, const Tensor& ids,
                                                  int64_t experts, int64_t first, int64_t end) {
  const Matrix from = matrix(x, "x");
  REQUIRE(ids.dim() == 2, "ids must be [tokens, k]");
  REQUIRE(0 <= first && first < end && end <= experts, "first and end must be among the experts");
  const int64_t k = ids.size(1), choices = from.rows * k, bytes = x.type().bytes;
  expect(ids, {from.rows, k}, types().int32, "ids");
  const int32_t* id = ids.data<int32_t>();
  expect_within(id, choices, 0, experts, "ids");
  Tensor rows = Tensor::empty({choices, from.columns}, x.type());
  Tensor places = Tensor::empty({choices}, types().int32);
  Tensor counts = Tensor::empty({end - first}, types().int64);
  const auto is_here = [&](int64_t i) { return first <= id[i] && id[i] < end; };
  // This holds each expert's count, then its start, then its end, and last its count again.
  int64_t* next = counts.data<int64_t>();
  std::fill_n(next, end - first, 0);
  for (int64_t i = 0; i < choices; ++i)
    if (is_here(i)) ++next[id[i] - first];
  std::exclusive_scan(next, next + end - first, next, int64_t(0));
  for (int64_t i = 0; i < choices; ++i) {
    const int64_t place = places.data<int32_t>()[i] = is_here(i) ? next[id[i] - first]++ : -1;
    if (place >= 0 && from.columns)
      std::memcpy(rows.data<char>() + place * from.columns * bytes,
                  x.data<char>() + i / k * from.stride * bytes, from.columns * bytes);
  }
  spoil_rows(rows, next[end - first - 1]);
  std::adjacent_difference(next, next + end - first, next);
  return {std::move(rows), std::move(places), std::move(counts)};
}

Tensor pack_experts(const Tensor& weight) {
  REQUIRE(weight.dim() == 3, "weight must be [experts, outputs, inputs]");
  Matrix from = flat(weight, weight.size(2), "weight");
  from.rows = weight.size(1);
  const int64_t width = kernels->panel_width, panels = (from.rows + width - 1) / width;
  const int64_t row_bytes = from.columns * weight.type().bytes;
  Tensor packed = Tensor::empty({weight.size(0), panels, from.columns, width}, weight.type());
  prefer_huge_pages(packed);
  for (int64_t expert = 0; expert < weight.size(0); ++expert) {
    from.data = weight.data<char>() + expert * from.rows * row_bytes;
    kernels->pack(from, packed.data<char>() + expert * panels * width * row_bytes);
  }
  return packed;
}

Tensor grouped_matmul(const Tensor& x, const Tensor& packed, const Tensor& counts,
                      int64_t outputs) {
  const Matrix inputs = matrix(x, "x");
  const int64_t width = kernels->panel_width, experts = counts.numel();
  REQUIRE(outputs >= 0 && experts > 0, "outputs must not be negative, nor counts empty");
  expect(packed, {experts, (outputs + width - 1) / width, inputs.columns, width}, x.type(),
         "packed");
  const std::vector<int64_t> ends = ends_of(counts, inputs.rows);
  Tensor out = Tensor::empty({inputs.rows, outputs}, x.type());
  kernels->grouped_matmul(inputs, packed.data(), ends.data(), experts, matrix(out, "out"));
  spoil_rows(out, ends.back());
  return out;
}

Tensor mix_experts(const Tensor& rows, const Tensor& places, const Tensor& weights) {
  const Matrix from = matrix(rows, "rows");
  REQUIRE(weights.dim() == 2, "weights must be [tokens, k]");
  expect(weights, weights.sizes(), types().float32, "weights");
  const int32_t* place = values<int32_t>(places, weights.numel(), "places");
  expect_within(place, weights.numel(), 0, from.rows, "places");
  Tensor out = Tensor::empty({weights.size(0), from.columns}, rows.type());
  kernels->mix_experts(from, place, weights.data<float>(), weights.size(1), matrix(out, "out"));
  return out;
}

}  // namespace

void define_expert_operators(torch_abi::Library& library) {
  library.define_recordable<choose_experts>(
      "choose_experts(Tensor logits, Tensor? bias, int k, int groups, int kept_groups, "
      "bool sigmoid) -> (Tensor, Tensor)");
  library.define_recordable<sort_by_expert>(
      "sort_by_expert(Tensor x, Tensor ids, int experts, int first, int end) "
      "-> (Tensor, Tensor, Tensor)");
  library.define<pack_experts>("pack_experts(Tensor weight) -> Tensor");
  library.define_recordable<grouped_matmul>(
      "grouped_matmul(Tensor x, Tensor packed, Tensor counts, int outputs) -> Tensor");
  library.define_recordable<mix_experts>(
      "mix_experts(Tensor rows, Tensor places, Tensor weights) -> Tensor");
}

}  // namespace ascend_spec
