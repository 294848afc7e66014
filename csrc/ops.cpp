// Defines the operators torch.ops.ascend_spec.*, which the CPU back end runs. Each one checks its
// arguments and then calls a kernel.
#include "arguments.h"

namespace ascend_spec {
namespace {

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* set : available_kernels()) names.push_back(set->name);
  return names;
}

void use_instruction_set(std::string name) {
  for (const Kernels* set : available_kernels())
    if (name == set->name) {
      kernels = set;
      return;
    }
  torch_abi::fail("this processor has no instruction set named ", name);
}

// Returns a weight of [outputs, inputs] as the panels that `linear` reads (see linear.h).
Tensor pack(const Tensor& weight) {
  const Matrix from = matrix(weight, "weight");
  const int64_t width = kernels->panel_width;
  Tensor packed =
      Tensor::empty({(from.rows + width - 1) / width, from.columns, width}, weight.type());
  prefer_huge_pages(packed);
  kernels->pack(from, packed.data());
  return packed;
}

void expect_panels(const Tensor& packed, int64_t outputs, int64_t inputs, Type type,
                   const char* name) {
  const int64_t width = kernels->panel_width;
  expect(packed, {(outputs + width - 1) / width, inputs, width}, type, name);
}

Tensor linear(const Tensor& x, const Tensor& packed, int64_t outputs, const OptionalTensor& bias) {
  const Matrix inputs = matrix(x, "x");
  REQUIRE(outputs >= 0, "outputs must not be negative");
  expect_panels(packed, outputs, inputs.columns, x.type(), "packed");
  if (bias) expect(*bias, {outputs}, x.type(), "bias");
  Tensor out = Tensor::empty({inputs.rows, outputs}, x.type());
  kernels->linear(inputs, packed.data(), bias ? bias->data() : nullptr, matrix(out, "out"));
  return out;
}

void add_adapters(const Tensor& y, const Tensor& x, const Tensor& a, const Tensor& b,
                  const Tensor& is_other, int64_t rank) {
  const Matrix out = matrix(y, "y"), inputs = matrix(x, "x");
  REQUIRE(inputs.rows == out.rows && x.type() == y.type(), "x must have the rows and type of y");
  REQUIRE(is_other.dim() == 2, "is_other must have 2 dimensions");
  REQUIRE(rank > 0, "rank must be positive");
  const int64_t adapters = is_other.size(1), columns = adapters * rank;
  expect(is_other, {out.rows, adapters}, types().boolean, "is_other");
  expect_panels(a, columns, inputs.columns, y.type(), "a");
  expect_panels(b, out.columns, columns, y.type(), "b");
  const int64_t bytes = rank * y.type().bytes;
  std::vector<char> values(is_other.numel() * bytes);
  const Matrix inner{values.data(), out.dtype, out.rows, columns, columns};
  kernels->linear(inputs, a.data(), nullptr, inner);
  for (int64_t i = 0; i < is_other.numel(); ++i)
    if (is_other.data<bool>()[i]) std::memset(values.data() + i * bytes, 0, bytes);
  kernels->add_linear(inner, b.data(), out);
}

Tensor rms_norm(const Tensor& x, const Tensor& gamma, double epsilon) {
  REQUIRE(x.dim() >= 1, "x must have a dimension");
  expect(gamma, {x.size(-1)}, x.type(), "gamma");
  Tensor out = Tensor::empty(x.sizes(), x.type());
  kernels->rms_norm(flat(x, x.size(-1), "x"), nullptr, gamma.data(), float(epsilon),
                    flat(out, x.size(-1), "out"), nullptr);
  return out;
}

std::tuple<Tensor, Tensor> add_rms_norm(const Tensor& x, const Tensor& residual,
                                        const Tensor& gamma, double epsilon) {
  REQUIRE(x.dim() >= 1, "x must have a dimension");
  const int64_t size = x.size(-1);
  expect(gamma, {size}, x.type(), "gamma");
  expect(residual, x.sizes(), x.type(), "residual");
  Tensor out = Tensor::empty(x.sizes(), x.type()), sum = Tensor::empty(x.sizes(), x.type());
  const Matrix residuals = flat(residual, size, "residual"), sums = flat(sum, size, "sum");
  kernels->rms_norm(flat(x, size, "x"), &residuals, gamma.data(), float(epsilon),
                    flat(out, size, "out"), &sums);
  return {std::move(out), std::move(sum)};
}

std::tuple<Tensor, Tensor> rotary(const Tensor& positions, const Tensor& query, const Tensor& key,
                                  const Tensor& cos_sin, int64_t head_size, bool interleaved) {
  const Matrix table = matrix(cos_sin, "cos_sin");
  REQUIRE(table.columns > 0 && table.columns % 32 == 0 && table.columns <= head_size,
          "the rotary size must be a multiple of 32, at most the head size");
  const auto rotate = [&](const Tensor& tensor, const char* name) {
    const Matrix x = matrix(tensor, name);
    REQUIRE(x.dtype == table.dtype, name, " must have the type of cos_sin");
    REQUIRE(x.columns % head_size == 0, name, " must hold whole heads");
    const int64_t* position = values<int64_t>(positions, x.rows, "positions");
    expect_within(position, x.rows, 0, table.rows, "positions");
    Tensor out = Tensor::empty(tensor.sizes(), tensor.type());
    kernels->rotary(x, position, table, head_size, interleaved, matrix(out, "out"));
    return out;
  };
  return {rotate(query, "query"), rotate(key, "key")};
}

Tensor swiglu(const Tensor& x) {
  const Matrix inputs = matrix(x, "x");
  REQUIRE(inputs.columns % 2 == 0, "x must have an even number of columns");
  Tensor out = Tensor::empty({inputs.rows, inputs.columns / 2}, x.type());
  kernels->swiglu(inputs, matrix(out, "out"));
  return out;
}

// vllm_ascend_spec/ascend/ops/verify/batch.py describes the arguments and the results.
std::tuple<Tensor, Tensor, Tensor, Tensor> verify(
    const Tensor& logits, const OptionalTensor& draft_logits, const Tensor& inputs,
    const Tensor& positions, const Tensor& first_rows, const Tensor& end_rows, const Tensor& slots,
    const Tensor& temperature, const Tensor& top_k, const Tensor& top_p, const Tensor& min_p,
    const Tensor& seeds, const Tensor& seeded, int64_t rule, int64_t width,
    const OptionalTensor& draft_temperature) {
  Verification v{};
  v.logits = matrix(logits, "logits");
  const int64_t rows = v.logits.rows, vocab = v.logits.columns, num_slots = temperature.numel();
  REQUIRE(0 < vocab && vocab < int64_t(1) << 30, "logits must have 1 to 2^30 - 1 columns");
  REQUIRE(0 <= rule && rule <= int64_t(Rule::kBlock), "rule must be 0, 1 or 2");
  REQUIRE(width > 0, "width must be positive");
  v.requests = slots.numel();
  v.rule = Rule(rule);
  v.width = width;
  v.inputs = values<int32_t>(inputs, rows, "inputs");
  v.positions = values<int64_t>(positions, rows, "positions");
  v.first_rows = values<int32_t>(first_rows, v.requests, "first_rows");
  v.end_rows = values<int32_t>(end_rows, v.requests, "end_rows");
  v.slots = values<int64_t>(slots, v.requests, "slots");
  v.temperature = values<float>(temperature, num_slots, "temperature");
  v.draft_temperature = draft_temperature
                            ? values<float>(*draft_temperature, num_slots, "draft_temperature")
                            : v.temperature;
  v.top_k = values<int32_t>(top_k, num_slots, "top_k");
  v.top_p = values<float>(top_p, num_slots, "top_p");
  v.min_p = values<float>(min_p, num_slots, "min_p");
  v.seeds = values<int64_t>(seeds, num_slots, "seeds");
  v.seeded = values<bool>(seeded, num_slots, "seeded");
  if (draft_logits) {
    REQUIRE(draft_logits->dim() == 3, "draft_logits must be [slots, steps, vocab]");
    v.draft_steps = std::max(draft_logits->size(1), width - 1);
    expect(*draft_logits, {num_slots, v.draft_steps, vocab}, draft_logits->type(), "draft_logits");
    v.draft_logits = flat(*draft_logits, vocab, "draft_logits");
  }
  expect_within(v.inputs, rows, -1, vocab, "inputs");
  expect_within(v.slots, v.requests, 0, num_slots, "slots");
  expect_within(v.first_rows, v.requests, 0, rows, "first_rows");
  for (int64_t i = 0; i < v.requests; ++i) {
    const int64_t first = v.first_rows[i], slot = v.slots[i];
    expect_within(v.end_rows + i, 1, first + 1, first + std::min(rows - first, width) + 1,
                  "end_rows");
    REQUIRE(
        v.temperature[slot] == 0 || (v.temperature[slot] > 0 && std::isnormal(v.temperature[slot])),
        "temperature must be finite and not negative");
    REQUIRE(!draft_logits || v.temperature[slot] == 0 ||
                (v.draft_temperature[slot] > 0 && std::isnormal(v.draft_temperature[slot])),
            "draft_temperature must be finite and positive where temperature is");
    REQUIRE(v.top_p[slot] >= 0 && v.top_p[slot] <= 1, "top_p must be in [0, 1]");
    REQUIRE(v.min_p[slot] >= 0 && v.min_p[slot] <= 1, "min_p must be in [0, 1]");
  }
  const auto per_request = [&] { return Tensor::empty({v.requests}, inputs.type()); };
  Tensor tokens = Tensor::empty({v.requests, width}, slots.type());
  Tensor num_tokens = per_request(), unusable = per_request(), rows_read = per_request();
  v.tokens = tokens.data<int64_t>();
  v.num_tokens = num_tokens.data<int32_t>();
  v.unusable = unusable.data<int32_t>();
  v.rows_read = rows_read.data<int32_t>();
  kernels->verify(v);
  return {std::move(tokens), std::move(num_tokens), std::move(unusable), std::move(rows_read)};
}

Tensor copy_rows(const Tensor& x) {
  const Matrix from = matrix(x, "x");
  Tensor out = Tensor::empty(x.sizes(), x.type());
  const int64_t bytes = x.type().bytes;
  for (int64_t row = 0; row < from.rows && from.columns > 0; ++row)
    std::memmove(out.data<char>() + row * from.columns * bytes,
                 x.data<char>() + row * from.stride * bytes, from.columns * bytes);
  return out;
}

int64_t read_rows(const Tensor& x, const Tensor& rows) {
  const Matrix from = matrix(x, "x");
  const int64_t* row = values<int64_t>(rows, rows.numel(), "rows");
  expect_within(row, rows.numel(), 0, from.rows, "rows");
  return kernels->read_rows(from, row, rows.numel());
}

void define_operators() {
  torch_abi::Library library("ascend_spec");
  library.define<instruction_sets>("instruction_sets() -> str[]");
  library.define<use_instruction_set>("use_instruction_set(str name) -> ()");
  library.define<pack>("pack(Tensor weight) -> Tensor");
  library.define_recordable<linear>(
      "linear(Tensor x, Tensor packed, int outputs, Tensor? bias) -> Tensor");
  library.define_recordable<add_adapters>(
      "add_adapters(Tensor(a!) y, Tensor x, Tensor a, Tensor b, Tensor is_other, int rank) -> ()");
  library.define_recordable<rms_norm>("rms_norm(Tensor x, Tensor gamma, float epsilon) -> Tensor");
  library.define_recordable<add_rms_norm>(
      "add_rms_norm(Tensor x, Tensor residual, Tensor gamma, float epsilon) -> (Tensor, Tensor)");
  library.define_recordable<rotary>(
      "rotary(Tensor positions, Tensor query, Tensor key, Tensor cos_sin, int head_size, "
      "bool interleaved) -> (Tensor, Tensor)");
  library.define_recordable<swiglu>("swiglu(Tensor x) -> Tensor");
  library.define_recordable<verify>(
      "verify(Tensor logits, Tensor? draft_logits, Tensor inputs, Tensor positions, "
      "Tensor first_rows, Tensor end_rows, Tensor slots, Tensor temperature, Tensor top_k, "
      "Tensor top_p, Tensor min_p, Tensor seeds, Tensor seeded, int rule, int width, "
      "Tensor? draft_temperature=None) -> (Tensor, Tensor, Tensor, Tensor)");
  library.define_recordable<copy_rows>("copy_rows(Tensor x) -> Tensor");
  library.define<read_rows>("read_rows(Tensor x, Tensor rows) -> int");
  define_attention_operators(library);
  define_delta_rule_operators(library);
  define_expert_operators(library);
  define_int8_operators(library);
  define_lookup_operators(library);
}

// Runs `work`. Returns null if it succeeds, and otherwise the message of its exception.
const char* problem_of(auto work) {
  thread_local std::string problem;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (problem = error.what()).c_str();
  }
}

}  // namespace
}  // namespace ascend_spec

// Python calls these three functions through ctypes.
extern "C" const char* ascend_spec_define_operators() {
  return ascend_spec::problem_of(ascend_spec::define_operators);
}

extern "C" const char* ascend_spec_run(torch_abi::RecordedCall* const* calls, int count) {
  return ascend_spec::problem_of([=] {
    for (const torch_abi::RecordedCall* call : std::span(calls, count)) (*call)();
  });
}

extern "C" void ascend_spec_forget(torch_abi::RecordedCall* call) { delete call; }
