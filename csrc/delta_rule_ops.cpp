// The operator of the gated delta rule. Its arguments are described in
// vllm_ascend_spec/ascend/attention/recurrent/delta_rule/__init__.py.
#include "arguments.h"

namespace ascend_spec {
namespace {

void delta_rule(const Tensor& rows, const Tensor& recent, const Tensor& states, const Tensor& spans,
                const Tensor& output) {
  REQUIRE(rows.dim() == 2 && recent.dim() == 3 && states.dim() == 4 && spans.dim() == 2,
          "rows, recent, states and spans must have 2, 3, 4 and 2 dimensions");
  const int64_t tokens = rows.size(0), width = rows.size(1), slots = states.size(0);
  const int64_t heads = states.size(1), key_size = states.size(2), value_size = states.size(3);
  const int64_t ring = recent.size(1), requests = spans.size(0);
  expect(rows, rows.sizes(), types().float32, "rows");
  expect(states, states.sizes(), types().float32, "states");
  expect(recent, {slots, ring, width}, types().float32, "recent");
  expect(spans, {requests, sizeof(Span) / sizeof(int32_t)}, types().int32, "spans");
  REQUIRE(key_size > 0 && value_size % kStateStrip == 0, "a state's rows must be multiples of ",
          kStateStrip);
  const int64_t keys = width - heads * (value_size + 2), key_heads = keys / (2 * key_size);
  REQUIRE(key_heads > 0 && keys % (2 * key_size) == 0 && heads % key_heads == 0,
          "rows must hold whole heads of keys, which divide the heads of values");
  const Span* span = spans.data<Span>();
  for (const Span& each : std::span(span, requests)) {
    expect_within(&each.slot, 1, 0, slots, "a slot");
    expect_within(&each.start, 1, 0, tokens + 1, "a start");
    expect_within(&each.size, 1, 0, tokens - each.start + 1, "a size");
    expect_within(&each.sure, 1, 0, each.size + 1, "a count of sure rows");
    expect_within(&each.pending, 1, 0, ring + 1, "a count of pending rows");
    REQUIRE(each.settled >= 0, "a count of settled tokens must not be negative");
  }
  expect(output, {tokens, heads, value_size}, types().float32, "output");
  std::fill_n(output.data<float>(), output.numel(), 0.0f);
  kernels->delta_rule({rows.data<float>(), recent.data<float>(), states.data<float>(),
                       output.data<float>(), span, requests, width, ring, key_heads, heads,
                       key_size, value_size});
}

}  // namespace

void define_delta_rule_operators(torch_abi::Library& library) {
  library.define_recordable<delta_rule>(
      "delta_rule(Tensor rows, Tensor recent, Tensor(a!) states, Tensor spans, Tensor(b!) output) "
      "-> ()");
}

}  // namespace ascend_spec
