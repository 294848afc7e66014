// Tensors and operators through torch's stable C interface, which is looked up in the running
// torch. So one build serves every release, and building needs no torch. If it needed torch's
// headers, pip would first download a CUDA build of torch.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

// Calls a function of torch/csrc/stable/c/shim.h. Its signature is that of the arguments given.
#define TORCH_VALUE(name, ...)                                \
  [](auto... arguments) {                                     \
    using Function = int32_t (*)(decltype(arguments)...);     \
    static void* const address = torch_abi::look_up(#name);   \
    return reinterpret_cast<Function>(address)(arguments...); \
  }(__VA_ARGS__)
#define TORCH_CALL(name, ...) REQUIRE(TORCH_VALUE(name, __VA_ARGS__) == 0, #name " failed")

// Throws unless the condition holds. Python sees a RuntimeError.
#define REQUIRE(condition, ...) ((condition) ? void() : torch_abi::fail(__VA_ARGS__))

namespace torch_abi {

// The oldest torch that we run on. Newer ones pass values as this one does.
constexpr uint64_t kVersion = uint64_t(2) << 56 | uint64_t(13) << 48;

using Integers = std::span<const int64_t>;
using Slot = uint64_t;  // one argument or result on the dispatcher's stack

inline std::ostream& operator<<(std::ostream& out, Integers shape) {
  out << '[';
  for (size_t i = 0; i < shape.size(); ++i) out << (i ? ", " : "") << shape[i];
  return out << ']';
}

[[noreturn]] void fail(const auto&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

inline void* look_up(const char* name) {
  static void* const torch = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
  void* address = torch ? dlsym(torch, name) : nullptr;
  REQUIRE(address, "this torch has no ", name, ": install torch 2.13 or later");
  return address;
}

struct Type {
  int32_t code;
  const char* name;
  int64_t bytes;
  bool operator==(const Type& other) const { return code == other.code; }
};

struct Types {
  Type float32{TORCH_VALUE(aoti_torch_dtype_float32), "float32", 4};
  Type float16{TORCH_VALUE(aoti_torch_dtype_float16), "float16", 2};
  Type bfloat16{TORCH_VALUE(aoti_torch_dtype_bfloat16), "bfloat16", 2};
  Type int8{TORCH_VALUE(aoti_torch_dtype_int8), "int8", 1};
  Type int32{TORCH_VALUE(aoti_torch_dtype_int32), "int32", 4};
  Type int64{TORCH_VALUE(aoti_torch_dtype_int64), "int64", 8};
  Type boolean{TORCH_VALUE(aoti_torch_dtype_bool), "bool", 1};

  Type of(int32_t code) const {
    for (const Type* type : {&float32, &float16, &bfloat16, &int8, &int32, &int64, &boolean})
      if (type->code == code) return *type;
    return {code, "another type", 0};
  }
};

inline const Types& types() {
  static const Types known;
  return known;
}

// Owns one reference to a CPU tensor.
class Tensor {
 public:
  explicit Tensor(void* handle) : handle_(handle) {
    int64_t dim, *sizes;
    int32_t code;
    TORCH_CALL(aoti_torch_get_dim, handle, &dim);
    TORCH_CALL(aoti_torch_get_sizes, handle, &sizes);
    TORCH_CALL(aoti_torch_get_strides, handle, &strides_);
    TORCH_CALL(aoti_torch_get_dtype, handle, &code);
    TORCH_CALL(aoti_torch_get_data_ptr, handle, &data_);
    sizes_ = Integers(sizes, dim);
    type_ = types().of(code);
  }

  // While a recorded call runs, `empty` hands out these tensors in order instead of allocating.
  static inline thread_local std::optional<std::span<const Tensor>> destinations;

  static Tensor empty(Integers sizes, Type type) {
    if (destinations) return next_destination(sizes, type);
    std::vector<int64_t> strides(sizes.size(), 1);
    for (size_t i = sizes.size(); i > 1; --i)
      strides[i - 2] = strides[i - 1] * std::max<int64_t>(sizes[i - 1], 1);
    void* handle;
    TORCH_CALL(aoti_torch_empty_strided, int64_t(sizes.size()), sizes.data(), strides.data(),
               type.code, TORCH_VALUE(aoti_torch_device_type_cpu), int32_t(0), &handle);
    return Tensor(handle);
  }
  static Tensor empty(std::initializer_list<int64_t> sizes, Type type) {
    return empty(Integers(sizes), type);
  }

  Type type() const { return type_; }
  Integers sizes() const { return sizes_; }
  int64_t dim() const { return sizes_.size(); }
  int64_t size(int64_t axis) const { return sizes_[axis < 0 ? axis + dim() : axis]; }
  int64_t stride(int64_t axis) const { return strides_[axis]; }
  int64_t nbytes() const { return numel() * type_.bytes; }
  int64_t numel() const {
    int64_t count = 1;
    for (int64_t size : sizes_) count *= size;
    return count;
  }
  bool is_contiguous() const {
    bool answer;
    TORCH_CALL(aoti_torch_is_contiguous, handle_.get(), &answer);
    return answer;
  }
  template <class T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }
  void* release() { return handle_.release(); }

 private:
  static Tensor next_destination(Integers sizes, Type type) {
    REQUIRE(!destinations->empty(), "each result must have a destination");
    const Tensor& next = destinations->front();
    destinations = destinations->subspan(1);
    REQUIRE(std::ranges::equal(next.sizes(), sizes) && next.type() == type && next.is_contiguous(),
            "a destination must be contiguous ", type.name, " of shape ", sizes);
    void* handle;
    TORCH_CALL(aoti_torch_new_tensor_handle, next.handle_.get(), &handle);
    return Tensor(handle);
  }

  struct Drop {
    void operator()(void* handle) const { TORCH_VALUE(aoti_torch_delete_tensor_object, handle); }
  };
  std::unique_ptr<void, Drop> handle_;
  Integers sizes_;
  int64_t* strides_;
  void* data_;
  Type type_;
};

// Reads a value from a slot, and takes ownership of what the slot points to.
template <class T>
T take(Slot slot) {
  void* const handle = std::bit_cast<void*>(slot);
  if constexpr (std::is_same_v<T, Tensor>) {
    return Tensor(handle);
  } else if constexpr (std::is_same_v<T, std::optional<Tensor>>) {
    if (!handle) return std::nullopt;
    const Slot inner = *static_cast<Slot*>(handle);
    TORCH_CALL(torch_delete_stable_ivalue, handle);
    return take<Tensor>(inner);
  } else if constexpr (std::is_same_v<T, std::vector<int64_t>> ||
                       std::is_same_v<T, std::vector<Tensor>>) {
    size_t size;
    TORCH_CALL(torch_list_size, handle, &size);
    T values;
    values.reserve(size);
    for (size_t i = 0; i < size; ++i) {
      TORCH_CALL(torch_list_get_item, handle, i, &slot);
      values.push_back(take<typename T::value_type>(slot));
    }
    TORCH_CALL(torch_delete_list, handle);
    return values;
  } else if constexpr (std::is_same_v<T, std::string>) {
    const char* characters;
    TORCH_CALL(torch_string_c_str, handle, &characters);
    const std::string text = characters;
    TORCH_CALL(torch_delete_string, handle);
    return text;
  } else if constexpr (std::is_same_v<T, bool>) {
    return uint8_t(slot);
  } else {
    return std::bit_cast<T>(slot);
  }
}

// Each `give` writes a result to the dispatcher's stack, which takes ownership of it.
inline void give(Slot* slot, int64_t value) { *slot = value; }
inline void give(Slot* slot, Tensor tensor) { *slot = std::bit_cast<Slot>(tensor.release()); }

inline void give(Slot* slot, const std::vector<std::string>& texts) {
  void *list, *item;
  TORCH_CALL(torch_new_list_reserve_size, texts.size(), &list);
  for (const std::string& text : texts) {
    TORCH_CALL(torch_new_string_handle, text.data(), text.size(), &item);
    TORCH_CALL(torch_list_push_back, list, std::bit_cast<Slot>(item));
  }
  *slot = std::bit_cast<Slot>(list);
}

template <class... Results>
void give(Slot* stack, std::tuple<Results...> results) {
  std::apply([&](auto&... each) { (give(stack++, std::move(each)), ...); }, results);
}

template <class Result, class... Parameters>
auto take_arguments(Result (*)(Parameters...), Slot* stack) {
  return [&]<size_t... places>(std::index_sequence<places...>) {
    return std::tuple(take<std::decay_t<Parameters>>(stack[places])...);
  }(std::index_sequence_for<Parameters...>());
}

template <auto function>
void call(Slot* stack, uint64_t, uint64_t) {
  const auto arguments = take_arguments(function, stack);
  if constexpr (std::is_void_v<decltype(std::apply(function, arguments))>)
    std::apply(function, arguments);
  else
    give(stack, std::apply(function, arguments));
}

// An operator with its arguments, to be run again and again without Python or the dispatcher.
using RecordedCall = std::function<void()>;

// Takes the destinations and then the operator's arguments from the stack, and leaves the address
// of a new RecordedCall there.
template <auto function>
void record(Slot* stack, uint64_t, uint64_t) {
  auto taken = std::pair(take<std::vector<Tensor>>(stack[0]), take_arguments(function, stack + 1));
  const auto kept = std::make_shared<decltype(taken)>(std::move(taken));
  *stack = std::bit_cast<Slot>(new RecordedCall([kept] {
    struct Reset {
      ~Reset() { Tensor::destinations.reset(); }
    } at_the_end;
    Tensor::destinations = kept->first;
    std::apply(function, kept->second);
  }));
}

// A namespace under torch.ops. It lasts as long as the process.
class Library {
 public:
  explicit Library(const char* name) : name_(name) {
    TORCH_CALL(aoti_torch_library_init_def, name, __FILE__, uint32_t(__LINE__), &schemas_);
  }

  template <auto function>
  void define(const std::string& schema) {
    define(schema, call<function>);
  }

  // Defines the operator, and also record_<name>(Tensor[] destinations, <its parameters>) -> int.
  template <auto function>
  void define_recordable(const std::string& schema) {
    define<function>(schema);
    std::string recorder = "record_" + schema.substr(0, schema.find("->")) + "-> int";
    define(recorder.insert(recorder.find('(') + 1, "Tensor[] destinations, "), record<function>);
  }

 private:
  void define(const std::string& schema, void (*boxed)(Slot*, uint64_t, uint64_t)) {
    const bool has_tensors = schema.find("Tensor") != schema.npos;
    const char* key = has_tensors ? "CPU" : "CompositeExplicitAutograd";
    const std::string name = schema.substr(0, schema.find('('));
    void* bodies;
    TORCH_CALL(aoti_torch_library_def, schemas_, schema.c_str());
    TORCH_CALL(aoti_torch_library_init_impl, name_, key, __FILE__, uint32_t(__LINE__), &bodies);
    TORCH_CALL(torch_library_impl, bodies, name.c_str(), boxed, kVersion);
  }

  const char* name_;
  void* schemas_;
};

}  // namespace torch_abi
