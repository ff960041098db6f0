// What the kernels share, in the portable vectors of GCC and clang. All arithmetic is fp32. Each result is summed by
// one thread in a fixed order, so it does not depend on the number of threads.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <new>
#include <utility>
#include <vector>

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
constexpr float HIDDEN = -1e30f;

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

template <typename T>
struct Aligned {  // or most vectors would straddle two cache lines
  using value_type = T;
  T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), std::align_val_t(64))); }
  void deallocate(T* values, size_t) { operator delete(values, std::align_val_t(64)); }
};
using Buffer = std::vector<float, Aligned<float>>;

enum Kind : int64_t { FP32, BF16, INT8, INT32, FP16, TERNARY };  // the last two are only for weights
struct Rows {  // a tensor of [rows, heads, values], whose values are neighbours
  void* data;
  int64_t row_stride, head_stride;
  Kind kind;
};

static inline Floats& at(float* values) { return *reinterpret_cast<Floats*>(values); }
static inline Floats at(const float* values) { return *reinterpret_cast<const Floats*>(values); }
static inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
static inline float total_of(Floats values) {
  float total = 0;
  for (int lane = 0; lane < LANES; lane++) total += values[lane];
  return total;
}
static inline float largest_of(Floats values) {
  float most = values[0];
  for (int lane = 1; lane < LANES; lane++) most = std::max(most, values[lane]);
  return most;
}
static inline int64_t padded(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

// Lane i of the result is lane picks[i] of `a` and `b` laid end to end.
static inline Floats shuffle(Floats a, Floats b, Words picks) {
#ifdef __clang__  // it has no __builtin_shuffle, but makes one of this loop where the picks are constant
  Floats result;
#pragma unroll
  for (int i = 0; i < LANES; i++) result[i] = picks[i] < LANES ? a[picks[i]] : b[picks[i] - LANES];
  return result;
#else
  return __builtin_shuffle(a, b, picks);
#endif
}

// Both sizes are multiples of LANES. In each square, ever smaller squares swap across the diagonal.
static inline void transpose(float* from, int64_t rows, int64_t columns, float* to) {
  Words lane;
  for (int i = 0; i < LANES; i++) lane[i] = i;
  for (int64_t row = 0; row < rows; row += LANES)
    for (int64_t column = 0; column < columns; column += LANES) {
      Floats square[LANES];
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++) square[i] = at(from + (row + i) * columns + column);
#pragma GCC unroll 4
      for (uint32_t size = LANES / 2; size; size /= 2)
#pragma GCC unroll 16
        for (uint32_t i = 0; i < LANES; i++)
          if (!(i & size)) {
            Words picks = (lane & size) ? lane - size + LANES : lane;
            Floats upper = square[i], lower = square[i + size];
            square[i] = shuffle(upper, lower, picks);
            square[i + size] = shuffle(upper, lower, picks + size);
          }
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++) at(to + (column + i) * rows + row) = square[i];
    }
}

static inline Floats exponential(Floats x) {  // for x up to about 0, to the last bit or two
  Floats shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats p = ((((r * 1.9875691e-4f + 1.3981999e-3f) * r + 8.3334519e-3f) * r + 4.1665796e-2f) * r + 0.16666665f) * r;
  Floats result = ((p + 0.5f) * r * r + r + 1.f) * (Floats)(((Words)shifted + 127) << 23);
  return x < -60.f ? Floats{} : result;  // well clear of denormals, which are slow
}

static inline Floats sigmoid_of(Floats x) {
  Floats small = exponential(-larger(x, -x));
  return (x < 0 ? small : Floats{} + 1) / (1 + small);
}

// The factor by which RMSNorm scales a row, which must be padded with zeros to whole vectors.
static inline float inverse_rms(const float* x, int64_t size, float eps) {
  Floats squares{};
  for (int64_t i = 0; i < size; i += LANES) squares += at(x + i) * at(x + i);
  return 1 / std::sqrt(total_of(squares) / size + eps);
}

// Quantises a padded row to int8 by its largest magnitude, into `out`, and returns the size of a level.
static inline float to_level_row(const float* x, int64_t size, float smallest_range, int8_t* out) {
  Floats most{}, spoiled{};
  for (int64_t i = 0; i < size; i += LANES) most = larger(most, larger(at(x + i), -at(x + i))), spoiled += 0 * at(x + i);
  const float levels_per_unit = 1 / std::max(largest_of(most), smallest_range) * 127;
  for (int64_t i = 0; i < size; i++) out[i] = int(std::rint(levels_per_unit * x[i]));
  return 1 / levels_per_unit + total_of(spoiled);  // int8 can't carry a NaN on, so this does
}

static inline void read(Rows rows, int64_t row, int64_t head, int64_t size, float scale, float* to) {
  int64_t start = row * rows.row_stride + head * rows.head_stride;
  if (rows.kind == FP32)
    for (int64_t i = 0; i < size; i++) to[i] = scale * static_cast<float*>(rows.data)[start + i];
  else if (rows.kind == INT8)
    for (int64_t i = 0; i < size; i++) to[i] = scale * static_cast<int8_t*>(rows.data)[start + i];
  else if (rows.kind == INT32)
    for (int64_t i = 0; i < size; i++) to[i] = scale * static_cast<int32_t*>(rows.data)[start + i];
  else
    for (int64_t i = 0; i < size; i++)
      to[i] = scale * __builtin_bit_cast(float, uint32_t(static_cast<uint16_t*>(rows.data)[start + i]) << 16);
}

static inline void write(Rows rows, int64_t row, int64_t head, int64_t size, float scale, const float* from) {
  int64_t start = row * rows.row_stride + head * rows.head_stride;
  if (rows.kind == FP32)
    for (int64_t i = 0; i < size; i++) static_cast<float*>(rows.data)[start + i] = scale * from[i];
  else if (rows.kind == INT8)
    for (int64_t i = 0; i < size; i++) static_cast<int8_t*>(rows.data)[start + i] = int(std::rint(scale * from[i]));
  else
    for (int64_t i = 0; i < size; i++) {
      uint32_t bits = __builtin_bit_cast(uint32_t, scale * from[i]);
      uint32_t nearest = (bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
      static_cast<uint16_t*>(rows.data)[start + i] = nearest >> 16;
    }
}
