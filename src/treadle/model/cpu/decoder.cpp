// All the blocks of a model of Llama's kind in one call, reading and extending the KV cache.
#include "generation.h"

enum { Q, K, V, O, GATE, UP, DOWN, MATRICES };

struct Block {
  const float *attention_gain, *mlp_gain, *query_gain, *key_gain;  // the last two may be null
  int64_t window;
  float scale, eps;
};

struct Decoder {
  float* hidden;             // [tokens, width]: the embeddings, which become the last block's output
  const float *cos, *sin;    // [tokens, head_size]
  const int64_t *starts, *slots;  // by token: its sequence's first slot in the cache, and its own
  const Block* blocks;
  const Matrix* matrices;  // those of each block in turn
  const Rows* pools;       // each block's keys and values in turn
  int64_t tokens, depth, head_size;
};

// Adds a row of `change` to one of `hidden`, and writes the normalised sum to `normed`.
static void add_and_normalise(float* hidden, const float* change, const float* gain, int64_t size, float eps, float* normed) {
  for (int64_t i = 0; i < size; i++) normed[i] = hidden[i] += change[i];
  const float scale = inverse_rms(normed, size, eps);
  for (int64_t i = 0; i < size; i++) normed[i] = normed[i] * scale * gain[i];
}

// Normalises one head if it has a gain, and applies the rotary embedding to it. `buffer` is padded with zeros.
static void rotate(float* head, const float* gain, float eps, const float* cos, const float* sin, int64_t size, float* buffer) {
  std::copy_n(head, size, buffer);
  if (gain) {
    const float scale = inverse_rms(buffer, size, eps);
    for (int64_t i = 0; i < size; i++) buffer[i] = buffer[i] * scale * gain[i];
  }
  const int64_t half = size / 2;
  for (int64_t i = 0; i < half; i++) head[i] = buffer[i] * cos[i] - buffer[half + i] * sin[i];
  for (int64_t i = half; i < size; i++) head[i] = buffer[i] * cos[i] + buffer[i - half] * sin[i];
}

extern "C" void decode(const Decoder* a, int threads) {
  const int64_t tokens = a->tokens, size = a->head_size, width = a->matrices[Q].inputs, inner = a->matrices[UP].outputs;
  const int64_t heads = a->matrices[Q].outputs / size, shared_heads = a->matrices[K].outputs / size;
  Table normed(tokens, width), change(tokens, width), q(tokens, heads * size), attended(tokens, heads * size);
  Table k(tokens, shared_heads * size), v(tokens, shared_heads * size), gate(tokens, inner), up(tokens, inner);
  std::vector<Scratch> scratch(3, Scratch(tokens, a->matrices, a->depth * MATRICES));
  std::vector<int64_t> firsts(tokens);
#pragma omp parallel num_threads(threads)
  {
    Buffer buffer(padded(size, LANES));
    for (int64_t number = 0; number < a->depth; number++) {
      const Block& block = a->blocks[number];
      const Rows keys = a->pools[2 * number], values = a->pools[2 * number + 1];
      auto product = [&](int matrix, int place, Table& out) {
        return Product{a->matrices[number * MATRICES + matrix], scratch[place], out[0], out.stride};
      };
#pragma omp for
      for (int64_t t = 0; t < tokens; t++)
        add_and_normalise(a->hidden + t * width, change[t], block.attention_gain, width, block.eps, normed[t]);
      multiply(normed, tokens, {product(Q, 0, q), product(K, 1, k), product(V, 2, v)});
#pragma omp for
      for (int64_t t = 0; t < tokens; t++) {
        const float *cos = a->cos + t * size, *sin = a->sin + t * size;
        for (int64_t h = 0; h < heads; h++) rotate(q[t] + h * size, block.query_gain, block.eps, cos, sin, size, buffer.data());
        for (int64_t h = 0; h < shared_heads; h++) {
          rotate(k[t] + h * size, block.key_gain, block.eps, cos, sin, size, buffer.data());
          write(keys, a->slots[t], h, size, 1, k[t] + h * size);
          write(values, a->slots[t], h, size, 1, v[t] + h * size);
        }
        firsts[t] = block.window ? std::max(a->starts[t], a->slots[t] + 1 - block.window) : a->starts[t];
      }
      const Decoding attention = {{q[0], q.stride, size, FP32}, keys, values, {attended[0], attended.stride, size, FP32},
                                  a->starts, firsts.data(), a->slots, nullptr,
                                  tokens, heads, shared_heads, size, size, block.scale, 0};
      attend_to_cache(&attention);
      multiply(attended, tokens, {product(O, 0, change)});
#pragma omp for
      for (int64_t t = 0; t < tokens; t++)
        add_and_normalise(a->hidden + t * width, change[t], block.mlp_gain, width, block.eps, normed[t]);
      multiply(normed, tokens, {product(GATE, 0, gate), product(UP, 1, up)});
#pragma omp for
      for (int64_t i = 0; i < tokens * up.stride; i += LANES)
        at(up[0] + i) *= at(gate[0] + i) * sigmoid_of(at(gate[0] + i));
      multiply(up, tokens, {product(DOWN, 0, change)});
    }
#pragma omp for
    for (int64_t t = 0; t < tokens; t++)
      for (int64_t i = 0; i < width; i++) a->hidden[t * width + i] += change[t][i];
  }
}
