// The operators of W8A8 and W4A8.
#include <numeric>

#include "arguments.h"

namespace ascend_spec {
namespace {

constexpr int64_t kMostInputs = 65535;  // as on Ascend; longer sums could overflow int32

std::tuple<Tensor, Tensor> dynamic_quant(const Tensor& x) {
  const Matrix from = matrix(x, "x");
  Tensor out = Tensor::empty(x.sizes(), types().int8);
  Tensor scales = Tensor::empty({from.rows}, types().float32);
  kernels->int8.dynamic_quant(from, out.data<int8_t>(), scales.data<float>());
  return {std::move(out), std::move(scales)};
}

Tensor static_quant(const Tensor& x, const Tensor& factors, const Tensor& offsets) {
  const Matrix from = matrix(x, "x");
  expect(factors, {from.columns}, x.type(), "factors");
  expect(offsets, {from.columns}, x.type(), "offsets");
  Tensor out = Tensor::empty(x.sizes(), types().int8);
  kernels->int8.static_quant(from, factors.data(), offsets.data(), out.data<int8_t>());
  return out;
}

std::array<int64_t, 4> packed_shape(int64_t groups, int64_t outputs, int64_t inputs) {
  const int64_t width = kernels->int8.panel_width;
  REQUIRE(outputs > 0 && 0 < inputs && inputs <= kMostInputs,
          "a weight must have outputs, and 1 to ", kMostInputs, " inputs");
  return {groups, (outputs + width - 1) / width, (inputs + 3) / 4, 4 * width};
}

Tensor pack_int8(const Tensor& weight) {
  REQUIRE(weight.dim() == 3, "weight must be [groups, outputs, inputs]");
  expect(weight, weight.sizes(), types().int8, "weight");
  const int64_t groups = weight.size(0), outputs = weight.size(1), inputs = weight.size(2);
  Tensor packed = Tensor::empty(packed_shape(groups, outputs, inputs), types().int8);
  prefer_huge_pages(packed);
  for (int64_t group = 0; group < groups; ++group)
    kernels->int8.pack(weight.data<int8_t>() + group * outputs * inputs, outputs, inputs,
                       packed.data<int8_t>() + group * packed.stride(0));
  return packed;
}

// Checks the two operands, and returns a product that still lacks its scales, biases and output.
Int8Product product(const Tensor& x, const Tensor& packed, int64_t groups, int64_t outputs) {
  REQUIRE(x.dim() == 2, "x must have 2 dimensions");
  expect(x, x.sizes(), types().int8, "x");
  expect(packed, packed_shape(groups, outputs, x.size(1)), types().int8, "packed");
  Int8Product p{};
  p.x = x.data<int8_t>();
  p.packed = packed.data<int8_t>();
  p.inputs = x.size(1);
  return p;
}

Type result_type(int64_t code) {
  const Type type = types().of(int32_t(code));
  REQUIRE(type == types().float32 || type == types().float16 || type == types().bfloat16,
          "dtype must be float32, float16 or bfloat16, not ", type.name);
  return type;
}

Tensor quant_matmul(const Tensor& x, const Tensor& packed, const Tensor& scales,
                    const OptionalTensor& token_scales, const OptionalTensor& bias, int64_t dtype) {
  const int64_t outputs = scales.numel();
  Int8Product p = product(x, packed, 1, outputs);
  const int64_t rows = x.size(0);
  std::vector<float> decoded;
  if (scales.type() == types().int64) {
    for (int64_t bits : std::span(values<int64_t>(scales, outputs, "scales"), outputs))
      decoded.push_back(std::bit_cast<float>(uint32_t(bits & kScaleBits)));
    p.scales = decoded.data();
  } else {
    p.scales = values<float>(scales, outputs, "scales");
  }
  p.scale_type = DType::kFloat32;
  if (token_scales) p.token_scales = values<float>(*token_scales, rows, "token_scales");
  if (bias && bias->type() == types().int32)
    p.integer_bias = values<int32_t>(*bias, outputs, "bias");
  else if (bias)
    p.bias = values<float>(*bias, outputs, "bias");
  Tensor out = Tensor::empty({rows, outputs}, result_type(dtype));
  p.out = matrix(out, "out");
  kernels->int8.matmul(p, &rows, 1);
  return out;
}

Tensor quant_grouped_matmul(const Tensor& x, const Tensor& packed, const Tensor& scales,
                            const Tensor& token_scales, const OptionalTensor& bias,
                            const Tensor& counts, int64_t dtype) {
  const int64_t experts = counts.numel();
  REQUIRE(scales.dim() == 2 && experts > 0, "scales must be [experts, outputs], with some experts");
  Int8Product p = product(x, packed, experts, scales.size(1));
  p.scale_type = float_type(scales, "scales");
  expect(scales, {experts, scales.size(1)}, scales.type(), "scales");
  p.scales = scales.data();
  p.token_scales = values<float>(token_scales, x.size(0), "token_scales");
  if (bias) expect(*bias, scales.sizes(), types().int32, "bias");
  if (bias) p.integer_bias = bias->data<int32_t>();
  const std::vector<int64_t> ends = ends_of(counts, x.size(0));
  Tensor out = Tensor::empty({x.size(0), scales.size(1)}, result_type(dtype));
  p.out = matrix(out, "out");
  kernels->int8.matmul(p, ends.data(), experts);
  spoil_rows(out, ends.back());
  return out;
}

std::array<int64_t, 4> int4_shape(int64_t groups, int64_t outputs, int64_t inputs) {
  const auto [_, panels, quads, bytes] = packed_shape(groups, outputs, inputs);
  return {groups, panels, quads + 2, bytes / 2};  // The last two steps hold the columns' sums.
}

Tensor pack_int4(const Tensor& weight) {
  REQUIRE(weight.dim() == 3, "weight must be [groups, inputs, outputs / 8]");
  expect(weight, weight.sizes(), types().int32, "weight");
  const int64_t groups = weight.size(0), inputs = weight.size(1), outputs = 8 * weight.size(2);
  Tensor packed = Tensor::empty(int4_shape(groups, outputs, inputs), types().int8);
  prefer_huge_pages(packed);
  for (int64_t group = 0; group < groups; ++group)
    kernels->int8.pack_int4(weight.data<uint8_t>() + group * inputs * outputs / 2, outputs, inputs,
                            packed.data<int8_t>() + group * packed.stride(0));
  return packed;
}

Tensor int4_grouped_matmul(const Tensor& x, const Tensor& packed, const Tensor& scales,
                           const Tensor& bias, const Tensor& token_scales, const Tensor& counts,
                           int64_t dtype) {
  const int64_t experts = counts.numel();
  REQUIRE(x.dim() == 2 && scales.dim() == 3 && experts > 0,
          "x must be [rows, inputs] and scales [experts, 1, outputs], with some experts");
  const int64_t rows = x.size(0), outputs = scales.size(2);
  expect(x, x.sizes(), types().int8, "x");
  expect(packed, int4_shape(experts, outputs, x.size(1)), types().int8, "packed");
  expect(scales, {experts, 1, outputs}, types().int64, "scales");
  expect(bias, {experts, outputs}, types().float32, "bias");
  const std::vector<int64_t> ends = ends_of(counts, rows);
  const float* row_scales = values<float>(token_scales, rows, "token_scales");
  Tensor out = Tensor::empty({rows, outputs}, result_type(dtype));
  kernels->int8.int4_matmul(
      {x.data<int8_t>(), packed.data<int8_t>(), x.size(1), scales.data<int64_t>(),
       bias.data<float>(), row_scales, matrix(out, "out")},
      ends.data(), experts);
  spoil_rows(out, ends.back());
  // An NPU overwrites x. Rounding to int8 never gives a whole row of this value.
  if (x.numel()) std::memset(x.data(), 0x80, x.nbytes());
  return out;
}

}  // namespace

void define_int8_operators(torch_abi::Library& library) {
  library.define_recordable<dynamic_quant>("dynamic_quant(Tensor x) -> (Tensor, Tensor)");
  library.define_recordable<static_quant>(
      "static_quant(Tensor x, Tensor factors, Tensor offsets) -> Tensor");
  library.define<pack_int8>("pack_int8(Tensor weight) -> Tensor");
  library.define_recordable<quant_matmul>(
      "quant_matmul(Tensor x, Tensor packed, Tensor scales, Tensor? token_scales, Tensor? bias, "
      "ScalarType dtype) -> Tensor");
  library.define_recordable<quant_grouped_matmul>(
      "quant_grouped_matmul(Tensor x, Tensor packed, Tensor scales, Tensor token_scales, "
      "Tensor? bias, Tensor counts, ScalarType dtype) -> Tensor");
  library.define<pack_int4>("pack_int4(Tensor weight) -> Tensor");
  library.define_recordable<int4_grouped_matmul>(
      "int4_grouped_matmul(Tensor(a!) x, Tensor packed, Tensor scales, Tensor bias, "
      "Tensor token_scales, Tensor counts, ScalarType dtype) -> Tensor");
}

}  // namespace ascend_spec
