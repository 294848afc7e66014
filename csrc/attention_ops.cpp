// The operators that write and read the paged KV cache.
#include "arguments.h"

namespace ascend_spec {
namespace {

constexpr int64_t kNoWindow = std::numeric_limits<int32_t>::max();

// Checks a step's requests, and holds the lists that its PagedBatch points to.
class Requests {
 public:
  // The query is [requests, rows, heads, head] with plain lengths, or [tokens, heads, head] with
  // cumulative ones. `cache` is [blocks, block, ...].
  Requests(const Tensor& query, const Tensor& cache, const Tensor& block_table,
           const OptionalTensor& hidden, const std::vector<int64_t>& lengths,
           std::vector<int64_t> kv_lens, int64_t look_back = kNoWindow)
      : starts_(kv_lens.size()), query_lens_(kv_lens.size()), kv_lens_(std::move(kv_lens)) {
    REQUIRE(query.dim() == 3 || query.dim() == 4, "query must have 3 or 4 dimensions");
    REQUIRE(cache.dim() >= 3, "a cache must be [blocks, block, ...]");
    REQUIRE(block_table.dim() == 2, "block_table must have 2 dimensions");
    const bool padded = query.dim() == 4;
    PagedBatch& b = batch;
    b.requests = kv_lens_.size();
    b.block_size = cache.size(1);
    b.table_width = block_table.size(1);
    REQUIRE(b.block_size > 0 && b.block_size % 32 == 0, "the block size must be a multiple of 32");
    expect(block_table, {b.requests, b.table_width}, types().int32, "block_table");
    REQUIRE(int64_t(lengths.size()) == b.requests && (!padded || query.size(0) == b.requests),
            "query and both lists of lengths must have one entry for each request");
    REQUIRE(look_back >= 0, "look_back must not be negative");
    b.block_table = block_table.data<int32_t>();
    expect_within(kv_lens_.data(), b.requests, 0, b.table_width * b.block_size + 1, "KV lengths");
    expect_within(lengths.data(), b.requests, 0, query.size(padded) + 1, "query lengths");
    for (int64_t i = 0; i < b.requests; ++i) {
      starts_[i] = padded ? i * query.size(1) : live_rows;
      live_rows += query_lens_[i] = padded ? lengths[i] : lengths[i] - live_rows;
      REQUIRE(query_lens_[i] >= 0, "cumulative query lengths must not fall");
      expect_within(b.block_table + i * b.table_width,
                    (kv_lens_[i] + b.block_size - 1) / b.block_size, 0, cache.size(0),
                    "block_table");
    }
    if (hidden) {
      REQUIRE(padded && hidden->dim() == 4, "a mask and its query must have 4 dimensions");
      b.mask_rows = query.size(1);
      b.mask_width = std::max(hidden->size(3), b.table_width * b.block_size);
      expect(*hidden, {b.requests, 1, b.mask_rows, b.mask_width}, types().boolean, "mask");
      b.hidden = hidden->data<bool>();
    }
    b.query_starts = starts_.data();
    b.query_lens = query_lens_.data();
    b.kv_lens = kv_lens_.data();
    b.look_back = look_back;
  }

  // Sparse attention takes packed rows, and both lengths as tensors.
  Requests(const Tensor& query, const Tensor& cache, const Tensor& block_table,
           const Tensor& query_ends, const Tensor& kv_lens)
      : Requests(query, cache, block_table, std::nullopt, listed(query_ends, "query_ends"),
                 listed(kv_lens, "kv_lens")) {
    REQUIRE(query.dim() == 3 && live_rows == query.size(0),
            "query must be [tokens, heads, head], and each token some request's");
  }

  Requests(const Requests&) = delete;

  PagedBatch batch{};
  int64_t live_rows = 0;

 private:
  static std::vector<int64_t> listed(const Tensor& lengths, const char* name) {
    const int32_t* first = values<int32_t>(lengths, lengths.numel(), name);
    return {first, first + lengths.numel()};
  }

  std::vector<int64_t> starts_, query_lens_, kv_lens_;
};

std::vector<int64_t> ending_in(const Tensor& tensor, int64_t size) {
  std::vector<int64_t> shape(tensor.sizes().begin(), tensor.sizes().end());
  shape.back() = size;
  return shape;
}

// Without a mask, attention is causal and a row sees `look_back` earlier tokens.
Tensor attention(const Tensor& query, const Tensor& keys, const Tensor& values,
                 const Tensor& block_table, const OptionalTensor& hidden,
                 const std::vector<int64_t>& lengths, double scale, int64_t look_back,
                 const std::vector<int64_t>& kv_lens) {
  const Requests requests(query, keys, block_table, hidden, lengths, kv_lens, look_back);
  Attention a{requests.batch};
  a.heads = query.size(-2);
  a.head_size = query.size(-1);
  REQUIRE(a.head_size > 0 && a.head_size % 32 == 0, "the head size must be a multiple of 32");
  a.kv_heads = keys.size(2) / a.head_size;
  REQUIRE(a.kv_heads > 0 && a.heads % a.kv_heads == 0, "KV heads must divide the query heads");
  const int64_t cache_shape[] = {keys.size(0), a.block_size, a.kv_heads * a.head_size};
  expect(keys, cache_shape, query.type(), "keys");
  expect(values, cache_shape, query.type(), "values");
  a.query = flat(query, a.heads * a.head_size, "query");
  Tensor output = Tensor::empty(query.sizes(), query.type());
  if (requests.live_rows < a.query.rows) std::memset(output.data(), 0, output.nbytes());
  a.output = flat(output, a.query.columns, "output");
  a.keys = flat(keys, keys.size(2), "keys");
  a.values = flat(values, keys.size(2), "values");
  a.scale = float(scale);
  kernels->attention(a);
  return output;
}

// Describes attention over latents and rotary parts that have a cache each, in the query's type.
LatentAttention over_float_latents(const Requests& requests, const Tensor& query,
                                   const Tensor& query_ropes, const Tensor& latents,
                                   const Tensor& ropes) {
  LatentAttention a{requests.batch};
  expect(query, ending_in(query, kLatentSize), query.type(), "query");
  expect(query_ropes, ending_in(query, kRopeSize), query.type(), "query_ropes");
  expect(latents, {latents.size(0), a.block_size, kLatentSize}, query.type(), "latents");
  expect(ropes, ending_in(latents, kRopeSize), query.type(), "ropes");
  a.query = flat(query, kLatentSize, "query");
  a.query_ropes = flat(query_ropes, kRopeSize, "query_ropes");
  a.latents = latents.data<char>();
  a.ropes = ropes.data<char>();
  a.latent_bytes = kLatentSize * query.type().bytes;
  a.rope_bytes = kRopeSize * query.type().bytes;
  return a;
}

void attend_only_to(const Tensor& chosen, int64_t tokens, LatentAttention& a) {
  REQUIRE(chosen.dim() == 3, "chosen must be [tokens, 1, count]");
  expect(chosen, {tokens, 1, chosen.size(2)}, types().int32, "chosen");
  a.chosen = chosen.data<int32_t>();
  a.chosen_width = chosen.size(2);
  REQUIRE(a.chosen_width > 0, "chosen must have a column");
}

Tensor run(LatentAttention& a, const Requests& requests, const Tensor& query, double scale) {
  a.heads = query.size(-2);
  a.scale = float(scale);
  Tensor output = Tensor::empty(ending_in(query, kLatentSize), query.type());
  if (requests.live_rows * a.heads < a.query.rows) std::memset(output.data(), 0, output.nbytes());
  a.output = flat(output, kLatentSize, "output");
  if (a.query.rows) kernels->latent_attention(a);
  return output;
}

Tensor latent_attention(const Tensor& query, const Tensor& query_ropes, const Tensor& latents,
                        const Tensor& ropes, const Tensor& block_table,
                        const OptionalTensor& hidden, const std::vector<int64_t>& lengths,
                        double scale, const std::vector<int64_t>& kv_lens) {
  const Requests requests(query, latents, block_table, hidden, lengths, kv_lens);
  LatentAttention a = over_float_latents(requests, query, query_ropes, latents, ropes);
  return run(a, requests, query, scale);
}

Tensor sparse_attention(const Tensor& query, const Tensor& query_ropes, const Tensor& latents,
                        const Tensor& ropes, const Tensor& chosen, const Tensor& block_table,
                        const Tensor& query_ends, const Tensor& kv_lens, double scale) {
  const Requests requests(query, latents, block_table, query_ends, kv_lens);
  LatentAttention a = over_float_latents(requests, query, query_ropes, latents, ropes);
  attend_only_to(chosen, query.size(0), a);
  return run(a, requests, query, scale);
}

// A row of the cache holds a token's int8 latent, its rotary part and the latent's scales.
Tensor quant_sparse_attention(const Tensor& query, const Tensor& cache, const Tensor& chosen,
                              const Tensor& block_table, const Tensor& query_ends,
                              const Tensor& kv_lens, double scale) {
  const Requests requests(query, cache, block_table, query_ends, kv_lens);
  LatentAttention a{requests.batch};
  expect(query, ending_in(query, kLatentSize + kRopeSize), query.type(), "query");
  a.query = a.query_ropes = flat(query, kLatentSize + kRopeSize, "query");
  a.query_ropes.data = query.data<char>() + kLatentSize * query.type().bytes;
  const int64_t before_scales = kLatentSize + kRopeSize * query.type().bytes;
  a.latent_bytes = a.rope_bytes = before_scales + kLatentSize / kScaledTogether * sizeof(float);
  expect(cache, {cache.size(0), a.block_size, a.latent_bytes}, types().int8, "cache");
  a.latents = cache.data<char>();
  a.ropes = a.latents + kLatentSize;
  a.scales = a.latents + before_scales;
  attend_only_to(chosen, query.size(0), a);
  return run(a, requests, query, scale);
}

KeySelection selection(const Requests& requests, const Tensor& query, const Tensor& keys,
                       const Tensor& weights) {
  KeySelection s{requests.batch};
  s.heads = query.size(1);
  REQUIRE(s.heads > 0, "query must have a head");
  expect(query, ending_in(query, kIndexSize), query.type(), "query");
  expect(keys, {keys.size(0), s.block_size, kIndexSize}, query.type(), "keys");
  expect(weights, {query.size(0), s.heads}, weights.type(), "weights");
  s.query = query.data();
  s.keys = keys.data();
  s.weights = matrix(weights, "weights");
  return s;
}

Tensor run(KeySelection& s, int64_t count) {
  REQUIRE(count > 0, "count must be positive");
  Tensor chosen = Tensor::empty({s.weights.rows, 1, count}, types().int32);
  s.count = count;
  s.chosen = chosen.data<int32_t>();
  kernels->select_keys(s);
  return chosen;
}

Tensor select_keys(const Tensor& query, const Tensor& keys, const Tensor& weights,
                   const Tensor& block_table, const Tensor& query_ends, const Tensor& kv_lens,
                   int64_t count) {
  const Requests requests(query, keys, block_table, query_ends, kv_lens);
  KeySelection s = selection(requests, query, keys, weights);
  s.dtype = float_type(query, "query");
  return run(s, count);
}

Tensor quant_select_keys(const Tensor& query, const Tensor& keys, const Tensor& weights,
                         const Tensor& query_scales, const Tensor& key_scales,
                         const Tensor& block_table, const Tensor& query_ends, const Tensor& kv_lens,
                         int64_t count) {
  const Requests requests(query, keys, block_table, query_ends, kv_lens);
  KeySelection s = selection(requests, query, keys, weights);
  REQUIRE(query.type() == types().int8, "query must be int8");
  expect(query_scales, weights.sizes(), weights.type(), "query_scales");
  expect(key_scales, ending_in(keys, 1), types().float16, "key_scales");
  s.query_scales = matrix(query_scales, "query_scales");
  s.key_scales = key_scales.data();
  return run(s, count);
}

Tensor head_matmul(const Tensor& x, const Tensor& packed, int64_t outputs) {
  REQUIRE(x.dim() == 3 && x.stride(2) == 1,
          "x must be [rows, heads, inputs], with adjacent inputs");
  REQUIRE(outputs >= 0, "outputs must not be negative");
  const int64_t rows = x.size(0), heads = x.size(1), width = kernels->panel_width;
  const DType dtype = float_type(x, "x");
  expect(packed, {heads, (outputs + width - 1) / width, x.size(2), width}, x.type(), "packed");
  Tensor out = Tensor::empty({rows, heads, outputs}, x.type());
  kernels->head_matmul({x.data(), dtype, rows, x.size(2), x.stride(0)}, x.stride(1), heads,
                       packed.data(), {out.data(), dtype, rows, outputs, heads * outputs});
  return out;
}

void write_kv(const Tensor& key, const Tensor& value, const Tensor& key_cache,
              const Tensor& value_cache, const Tensor& slots) {
  REQUIRE(key.dim() == 3 && key_cache.dim() == 4,
          "key must be [tokens, heads, head] and its cache [blocks, block, heads, head]");
  const int64_t tokens = key.size(0), blocks = key_cache.size(0), block_size = key_cache.size(1);
  const int64_t* slot = values<int64_t>(slots, tokens, "slots");
  expect_within(slot, tokens, 0, blocks * block_size, "slots");
  for (const Tensor* rows : {&key, &value}) expect(*rows, key.sizes(), key.type(), "key and value");
  for (const Tensor* cache : {&key_cache, &value_cache})
    expect(*cache, {blocks, block_size, key.size(1), key.size(2)}, key.type(), "each cache");
  const int64_t bytes = key.size(1) * key.size(2) * key.type().bytes;
  for (const auto& [from, to] : {std::pair(&key, &key_cache), std::pair(&value, &value_cache)})
    for (int64_t i = 0; i < tokens && bytes > 0; ++i)
      std::memmove(static_cast<char*>(to->data()) + slot[i] * bytes,
                   static_cast<const char*>(from->data()) + i * bytes, bytes);
}

void write_rows(const Tensor& cache, const Tensor& slots, const Tensor& rows) {
  REQUIRE(cache.dim() == 2 && rows.dim() == 2, "cache and rows must have 2 dimensions");
  REQUIRE(rows.type().bytes > 0, "rows must be of a type that a cache may have");
  const int64_t tokens = rows.size(0), bytes = rows.size(1) * rows.type().bytes;
  expect(rows, rows.sizes(), rows.type(), "rows");
  expect(cache, {cache.size(0), rows.size(1)}, rows.type(), "cache");
  const int64_t* slot = values<int64_t>(slots, tokens, "slots");
  expect_within(slot, tokens, 0, cache.size(0), "slots");
  for (int64_t i = 0; i < tokens && bytes > 0; ++i)
    std::memmove(cache.data<char>() + slot[i] * bytes, rows.data<char>() + i * bytes, bytes);
}

}  // namespace

void define_attention_operators(torch_abi::Library& library) {
  // The last argument of these two has torch_npu's name, because a graph updates it by name.
  library.define_recordable<attention>(
      "attention(Tensor query, Tensor keys, Tensor values, Tensor block_table, Tensor? hidden, "
      "int[] lengths, float scale, int look_back, *, int[] actual_seq_lengths_kv) -> Tensor");
  library.define_recordable<latent_attention>(
      "latent_attention(Tensor query, Tensor query_ropes, Tensor latents, Tensor ropes, "
      "Tensor block_table, Tensor? hidden, int[] lengths, float scale, *, "
      "int[] actual_seq_lengths_kv) -> Tensor");
  library.define_recordable<sparse_attention>(
      "sparse_attention(Tensor query, Tensor query_ropes, Tensor latents, Tensor ropes, "
      "Tensor chosen, Tensor block_table, Tensor query_ends, Tensor kv_lens, float scale) "
      "-> Tensor");
  library.define_recordable<quant_sparse_attention>(
      "quant_sparse_attention(Tensor query, Tensor cache, Tensor chosen, Tensor block_table, "
      "Tensor query_ends, Tensor kv_lens, float scale) -> Tensor");
  library.define_recordable<select_keys>(
      "select_keys(Tensor query, Tensor keys, Tensor weights, Tensor block_table, "
      "Tensor query_ends, Tensor kv_lens, int count) -> Tensor");
  library.define_recordable<quant_select_keys>(
      "quant_select_keys(Tensor query, Tensor keys, Tensor weights, Tensor query_scales, "
      "Tensor key_scales, Tensor block_table, Tensor query_ends, Tensor kv_lens, int count) "
      "-> Tensor");
  library.define_recordable<head_matmul>(
      "head_matmul(Tensor x, Tensor packed, int outputs) -> Tensor");
  library.define_recordable<write_kv>(
      "write_kv(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
      "Tensor slots) -> ()");
  library.define_recordable<write_rows>(
      "write_rows(Tensor(a!) cache, Tensor slots, Tensor rows) -> ()");
}

}  // namespace ascend_spec
