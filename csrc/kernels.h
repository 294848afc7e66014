// The interface between the torch operators (ops.cpp and *_ops.cpp) and the kernels. Nothing here
// depends on torch.
#pragma once

// The standard library comes before any `#pragma GCC target`, so that its shared inline code
// never holds instructions that the processor may lack.
#include <omp.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

namespace ascend_spec {

enum class DType { kFloat32, kFloat16, kBFloat16 };

// A view of rows of floating-point values. The elements of a row are adjacent.
struct Matrix {
  void* data;
  DType dtype;
  int64_t rows, columns, stride;
};

// A step's requests, with their rows and their blocks of the KV cache.
struct PagedBatch {
  const int32_t* block_table;  // [requests, table_width]
  const bool* hidden;          // [requests, mask_rows, mask_width]; null means causal
  const int64_t *query_starts, *query_lens, *kv_lens;  // [requests]
  int64_t requests, block_size, table_width, mask_rows, mask_width, look_back;
};

struct Attention : PagedBatch {
  Matrix query, output;  // [tokens, heads * head_size]
  Matrix keys, values;   // [blocks * block_size, kv_heads * head_size]
  int64_t heads, kv_heads, head_size;
  float scale;
};

// Ascend's operators take only these sizes.
constexpr int64_t kLatentSize = 512, kRopeSize = 64, kIndexSize = 128;
constexpr int64_t kScaledTogether = 128;  // values of an int8 latent that share a scale

struct LatentAttention : PagedBatch {
  Matrix query, query_ropes, output;  // [tokens * heads, their size]
  // The parts of the cache's first token. Only int8 latents have scales, which lie in their rows.
  const char *latents, *ropes, *scales;
  int64_t latent_bytes, rope_bytes;  // from one token to the next
  const int32_t* chosen;             // [tokens, chosen_width]; null means that attention is dense
  int64_t chosen_width, heads;
  float scale;
};

struct KeySelection : PagedBatch {
  const void *query, *keys;      // [tokens, heads, kIndexSize] and [slots, kIndexSize]
  DType dtype;                   // of those two, unless they are int8
  const void* key_scales;        // [slots] of float16; null unless they are int8
  Matrix weights, query_scales;  // [tokens, heads]
  int64_t heads, count;
  int32_t* chosen;  // [tokens, count]
};

enum class Rule { kMatch, kRatio, kBlock };

struct Verification {
  Matrix logits;                         // [rows, vocab]
  Matrix draft_logits;                   // [slots * draft_steps, vocab]; no data means one-hot
  const int32_t* inputs;                 // [rows]; a row's draft token is the next row's input
  const int64_t* positions;              // [rows]
  const int32_t *first_rows, *end_rows;  // [requests]
  const int64_t* slots;                  // [requests]; index the per-slot settings below
  const float *temperature, *draft_temperature, *top_p, *min_p;
  const int32_t* top_k;
  const int64_t* seeds;
  const bool* seeded;
  int64_t requests, draft_steps, width;
  Rule rule;
  int64_t* tokens;                             // [requests, width]
  int32_t *num_tokens, *unusable, *rows_read;  // [requests]
};

// vllm_ascend_spec/ascend/attention/recurrent/delta_rule/batch.py describes these fields.
struct Span {
  int32_t slot, start, size, sure, settled, pending;
};

constexpr int64_t kStateStrip = 32;  // a state's columns that are worked on together

struct DeltaRule {
  const float *rows, *recent;  // [tokens, width] and [slots, ring, width]
  float* states;               // [slots, heads, key_size, value_size]
  float* output;               // [tokens, heads, value_size]
  const Span* spans;           // [requests]
  int64_t requests, width, ring, key_heads, heads, key_size, value_size;
};

struct Descending {
  bool operator()(float a, float b) const { return a > b; }
};

// Describes out = (x @ weight.T + integer_bias) * scales * token_scales + bias. A null pointer
// leaves its term out.
struct Int8Product {
  const int8_t *x, *packed;  // x is [rows, inputs]
  int64_t inputs;
  const void* scales;  // [groups, outputs]
  DType scale_type;
  const float *token_scales, *bias;
  const int32_t* integer_bias;  // [groups, outputs]
  Matrix out;
};

// Describes Ascend's out = ((x - 8) @ weight.T * scales + bias) * token_scales, for int4 weights.
struct Int4Product {
  const int8_t *x, *packed;  // x is [rows, inputs]
  int64_t inputs;
  const int64_t* scales;  // [groups, outputs]; each holds the bits of a float32
  const float* bias;      // [groups, outputs]
  const float* token_scales;
  Matrix out;
};

constexpr uint32_t kScaleBits = 0xffffe000;  // those of a float32 that an NPU reads from an int64

struct Int8Kernels {
  int64_t panel_width;
  void (*dynamic_quant)(const Matrix& x, int8_t* out, float* scales);
  void (*static_quant)(const Matrix& x, const void* factors, const void* offsets, int8_t* out);
  void (*pack)(const int8_t* weight, int64_t outputs, int64_t inputs, int8_t* packed);
  void (*matmul)(const Int8Product&, const int64_t* ends, int64_t groups);
  // The weight is [inputs, outputs / 2], with the even output in a byte's low half.
  void (*pack_int4)(const uint8_t* weight, int64_t outputs, int64_t inputs, int8_t* packed);
  void (*int4_matmul)(const Int4Product&, const int64_t* ends, int64_t groups);
};

// One instruction set's kernels.
struct Kernels {
  const char* name;
  int64_t panel_width;
  void (*pack)(const Matrix& weight, void* packed);
  void (*linear)(const Matrix& x, const void* packed, const void* bias, const Matrix& out);
  void (*add_linear)(const Matrix& x, const void* packed, const Matrix& out);
  void (*grouped_matmul)(const Matrix& x, const void* packed, const int64_t* ends, int64_t experts,
                         const Matrix& out);
  void (*mix_experts)(const Matrix& rows, const int32_t* places, const float* weights, int64_t k,
                      const Matrix& out);
  void (*attention)(const Attention&);
  void (*latent_attention)(const LatentAttention&);
  void (*head_matmul)(const Matrix& x, int64_t head_stride, int64_t heads, const void* packed,
                      const Matrix& out);
  void (*select_keys)(const KeySelection&);
  void (*rms_norm)(const Matrix& x, const Matrix* residual, const void* gamma, float epsilon,
                   const Matrix& out, const Matrix* sum);
  void (*rotary)(const Matrix& x, const int64_t* positions, const Matrix& cos_sin,
                 int64_t head_size, bool interleaved, const Matrix& out);
  void (*swiglu)(const Matrix& x, const Matrix& out);
  void (*delta_rule)(const DeltaRule&);
  void (*verify)(const Verification&);
  uint32_t (*read_rows)(const Matrix& x, const int64_t* rows, int64_t count);
  Int8Kernels int8;
};

// Returns the sets of kernels that this processor can run, fastest first.
std::vector<const Kernels*> available_kernels();

}  // namespace ascend_spec
