// The steps of int8.py that work on one row, which training's product and generation's share.
#pragma once
#include "vectors.h"

constexpr int BLOCK = 64, VECTORS = BLOCK / LANES;

typedef int32_t Integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

struct Int8 {
  Rows x, out, weight;
  float* by_row;
  const float *before, *after;  // these scale each value around the rotation, and may be null
  int64_t rows, inputs, outputs, transposed;
};

// One block of Hadamard's transform, without its factor of 1/8.
static inline void rotate(const Int8* a, int64_t first, Floats (&values)[VECTORS]) {
  Words lane;
  for (int i = 0; i < LANES; i++) lane[i] = i;
#pragma GCC unroll 16
  for (int v = 0; v < VECTORS; v++) {
    if (a->before) values[v] *= at(a->before + first + v * LANES);
#pragma GCC unroll 4
    for (uint32_t step = 1; step < LANES; step *= 2)
      values[v] = shuffle(values[v], values[v], lane ^ step) + values[v] * ((lane & step) ? Floats{} - 1 : Floats{} + 1);
  }
#pragma GCC unroll 4
  for (int step = 1; step < VECTORS; step *= 2)
#pragma GCC unroll 16
    for (int v = 0; v < VECTORS; v++)
      if (!(v & step)) {
        Floats sum = values[v] + values[v + step];
        values[v + step] = values[v] - values[v + step], values[v] = sum;
      }
#pragma GCC unroll 16
  for (int v = 0; v < VECTORS; v++)
    if (a->after) values[v] *= at(a->after + first + v * LANES);
}

// Rotates and quantises one row of `x` into `out`, and gives `by_row` the size of a level. `buffer` holds one row.
static inline void to_rotated_row(const Int8* a, int64_t row, float* buffer) {
  const int64_t size = a->inputs;
  float* from = a->x.kind == FP32 ? static_cast<float*>(a->x.data) + row * a->x.row_stride : buffer;
  if (from == buffer) read(a->x, row, 0, size, 1, buffer);
  Floats most{}, spoiled{};
  for (int64_t first = 0; first < size; first += BLOCK) {
    Floats values[VECTORS], largest{};
#pragma GCC unroll 16
    for (int v = 0; v < VECTORS; v++) values[v] = at(from + first + v * LANES);
    rotate(a, first, values);
#pragma GCC unroll 16
    for (int v = 0; v < VECTORS; v++)
      at(buffer + first + v * LANES) = values[v], largest = larger(largest, larger(values[v], -values[v]));
    most = larger(most, largest), spoiled += 0 * values[0];
  }
  float range = std::max(largest_of(most), 1e-30f);
  write(a->out, row, 0, size, 127 / range, buffer);
  a->by_row[row] = range / (127 * 8) + total_of(spoiled);  // int8 can't carry a NaN on, so this does
}

// Turns one block of a product's integer sums into its values in `out`.
static inline void restore(const Int8* a, int64_t row, int64_t first, const int32_t* sums) {
  Floats values[VECTORS];
  const float factor = a->by_row[row] / 8;
#pragma GCC unroll 16
  for (int v = 0; v < VECTORS; v++)
    values[v] = __builtin_convertvector(*reinterpret_cast<const Integers*>(sums + v * LANES), Floats) * factor;
  rotate(a, first, values);
  if (a->out.kind != FP32) return write(a->out, row, first, BLOCK, 1, reinterpret_cast<float*>(values));
#pragma GCC unroll 16
  for (int v = 0; v < VECTORS; v++)
    at(static_cast<float*>(a->out.data) + row * a->out.row_stride + first + v * LANES) = values[v];
}
