// The quantisers of quantize.py, each in one pass over memory.
#include "vectors.h"

struct Quantizing {
  Rows x, out, signs;
  float* by_row;
  int64_t rows, size;
  float scale, strength;
};

template <typename Work>
static void each_row(const Quantizing* a, int threads, Work work) {
#pragma omp parallel num_threads(threads)
  {
    Buffer x(padded(a->size, LANES));
#pragma omp for
    for (int64_t row = 0; row < a->rows; row++) {
      read(a->x, row, 0, a->size, 1, x.data());
      work(row, x);
    }
  }
}

// `by_row` gets the size of a level. `scale` is the smallest range.
extern "C" void to_levels(const Quantizing* a, int threads) {
  each_row(a, threads, [a](int64_t row, Buffer& x) {
    a->by_row[row] = to_level_row(x.data(), a->size, a->scale, static_cast<int8_t*>(a->out.data) + row * a->out.row_stride);
  });
}

extern "C" void scale_rows(const Quantizing* a, int threads) {
  each_row(a, threads, [a](int64_t row, Buffer& x) { write(a->out, row, 0, a->size, a->by_row[row], x.data()); });
}

extern "C" void absolute_sums(const Quantizing* a, int threads) {
  each_row(a, threads, [a](int64_t row, Buffer& x) {
    Floats sum{};
    for (int64_t i = 0; i < a->size; i += LANES) sum += larger(at(&x[i]), -at(&x[i]));
    a->by_row[row] = total_of(sum);
  });
}

// `out` gets the weights, `strength` of the way to their ternary values. `signs` is for a strength of 1.
extern "C" void to_ternary(const Quantizing* a, int threads) {
  each_row(a, threads, [a](int64_t row, Buffer& x) {
    for (int64_t i = 0; i < a->size; i += LANES) {
      Floats steps = at(&x[i]) / a->scale, one = Floats{} + 1;
      Floats sign = steps > 0.5f ? one : steps < -0.5f ? -one : Floats{};
      at(&x[i]) = a->strength * sign + (1 - a->strength) * steps;
    }
    if (a->out.data) write(a->out, row, 0, a->size, a->scale, x.data());
    if (a->signs.data) write(a->signs, row, 0, a->size, 1, x.data());
  });
}
