// The parts from which generation's kernels are put together. Every thread of a parallel region calls them alike.
// A row's result has the same bits whatever other rows are computed with it.
#pragma once
#include <initializer_list>

#include "vectors.h"

constexpr int64_t ROW_UNIT = 64;  // rows of inputs are padded with zeros to a multiple of this many values

// A linear layer, with its weights in the type in which they are held. `Matrix` in few_rows.py mirrors it.
struct Matrix {
  const void* weight;  // [outputs, inputs]; for ternary weights, one byte holds an input's codes for four outputs
  Kind kind;
  int64_t inputs, outputs;
  const float* bias;             // or null
  const float *steps, *lengths;  // by output: int8's two scales, or in `steps` that of ternary weights
  const float* gain;             // of an RMSNorm on a ternary layer's input, or null
  const float *down, *up;        // LoRA's A [rank, inputs] and B [outputs, rank], if the rank is not 0
  int64_t rank;
  float lora_scale, eps;
};

// Rows of floats, each padded with zeros.
struct Table {
  int64_t stride;
  Buffer values;
  Table(int64_t rows, int64_t size) : stride(padded(size, ROW_UNIT)), values(rows * stride) {}
  float* operator[](int64_t row) { return values.data() + row * stride; }
};

// What the threads share during one product: its quantised inputs, and the result of LoRA's first product.
struct Scratch {
  Table levels, low;
  Buffer level_sizes;
  std::vector<int32_t> level_sums;
  // It is large enough for any of the `count` matrices.
  Scratch(int64_t rows, const Matrix* matrices, int64_t count);
};

struct Product {
  const Matrix& matrix;
  Scratch& scratch;
  float* out;
  int64_t stride;
};

// Multiplies the rows of `x` by each matrix.
void multiply(Table& x, int64_t rows, std::initializer_list<Product> products);

struct Decoding {
  Rows q, k, v, out;
  const int64_t *starts, *firsts, *lasts;  // by query: its sequence's first slot, and the slots that it sees
  const float* sinks;                      // by head, or null
  int64_t queries, heads, shared_heads, key_size, value_size;
  float scale, softcap;
};

void attend_to_cache(const Decoding* a);
