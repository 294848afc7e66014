// Converts torch's tensors to what the kernels take. The kernels trust their arguments, so all
// checks happen here and in the operators.
#pragma once

#include <sys/mman.h>

#include <numeric>
#include <vector>

#include "kernels.h"
#include "torch_abi.h"

namespace ascend_spec {

using torch_abi::Integers, torch_abi::Tensor, torch_abi::Type, torch_abi::types;
using OptionalTensor = std::optional<Tensor>;

// The kernels in use. They are the fastest available until `use_instruction_set` picks others.
inline const Kernels* kernels = available_kernels().front();

inline DType float_type(const Tensor& tensor, const char* name) {
  const Type type = tensor.type();
  if (type == types().float32) return DType::kFloat32;
  if (type == types().float16) return DType::kFloat16;
  REQUIRE(type == types().bfloat16, name, " must be float32, float16 or bfloat16, not ", type.name);
  return DType::kBFloat16;
}

inline Matrix matrix(const Tensor& tensor, const char* name) {
  REQUIRE(tensor.dim() == 2, name, " must have 2 dimensions, not shape ", tensor.sizes());
  REQUIRE(tensor.stride(1) == 1 || tensor.size(1) <= 1 || tensor.size(0) == 0, name,
          " must have stride 1 along its rows");
  return {tensor.data(), float_type(tensor, name), tensor.size(0), tensor.size(1),
          tensor.stride(0)};
}

// Views a contiguous tensor as rows of `columns` values.
inline Matrix flat(const Tensor& tensor, int64_t columns, const char* name) {
  REQUIRE(tensor.is_contiguous(), name, " must be contiguous");
  REQUIRE(columns > 0, name, " must not have empty rows");
  return {tensor.data(), float_type(tensor, name), tensor.numel() / columns, columns, columns};
}

inline void expect(const Tensor& tensor, Integers shape, Type type, const char* name) {
  REQUIRE(std::ranges::equal(tensor.sizes(), shape), name, " must have shape ", shape, ", not ",
          tensor.sizes());
  REQUIRE(tensor.type() == type, name, " must be ", type.name, ", not ", tensor.type().name);
  REQUIRE(tensor.is_contiguous(), name, " must be contiguous");
}

inline void expect(const Tensor& tensor, std::initializer_list<int64_t> shape, Type type,
                   const char* name) {
  expect(tensor, Integers(shape), type, name);
}

inline Type type_of(float) { return types().float32; }
inline Type type_of(int32_t) { return types().int32; }
inline Type type_of(int64_t) { return types().int64; }
inline Type type_of(bool) { return types().boolean; }

// Returns the data of a tensor that must be a contiguous vector of `length` Ts.
template <class T>
const T* values(const Tensor& tensor, int64_t length, const char* name) {
  expect(tensor, {length}, type_of(T{}), name);
  return tensor.data<T>();
}

template <class T>
void expect_within(const T* indices, int64_t count, int64_t begin, int64_t end, const char* name) {
  for (int64_t i = 0; i < count; ++i)
    REQUIRE(begin <= indices[i] && indices[i] < end, name, " holds ", indices[i],
            ", out of the range [", begin, ", ", end, ")");
}

// Returns where each expert's rows end, after checking that their counts fit in `rows`.
inline std::vector<int64_t> ends_of(const Tensor& counts, int64_t rows) {
  const int64_t* count = values<int64_t>(counts, counts.numel(), "counts");
  expect_within(count, counts.numel(), 0, rows + 1, "counts");
  std::vector<int64_t> ends(counts.numel());
  std::inclusive_scan(count, count + counts.numel(), ends.begin());
  expect_within(&ends.back(), 1, 0, rows + 1, "the sum of counts");
  return ends;
}

// An NPU leaves the rows from `first` on unwritten. This fills them with bits that are NaN in every
// float type, so that a caller cannot rely on them.
inline void spoil_rows(const Tensor& out, int64_t first) {
  const int64_t bytes = out.size(1) * out.type().bytes;
  if (first < out.size(0) && bytes)
    std::memset(out.data<char>() + first * bytes, 0xff, (out.size(0) - first) * bytes);
}

// Asks for huge pages, which is only a hint. Every step streams the weights, and with small pages
// that costs a page walk every 4 KiB.
inline void prefer_huge_pages(const Tensor& untouched) {
  constexpr size_t kHugePage = 2 << 20;
  void* start = untouched.data();
  size_t bytes = untouched.nbytes();
  if (std::align(kHugePage, kHugePage, start, bytes))
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

void define_attention_operators(torch_abi::Library& library);
void define_delta_rule_operators(torch_abi::Library& library);
void define_expert_operators(torch_abi::Library& library);
void define_int8_operators(torch_abi::Library& library);
void define_lookup_operators(torch_abi::Library& library);

}  // namespace ascend_spec
