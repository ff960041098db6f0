// A few rows times a large fp32 matrix, as in generation. BLAS first repacks the matrix, which at this shape takes as
// long as the product. Here the rows are packed, one to a lane, and the matrix is read once, where it lies.
#include "vectors.h"

struct FewRows {
  float *x, *weight, *out;  // all contiguous
  int64_t rows, inputs, outputs;
  float *down, *up;  // LoRA's A [rank, inputs] and B [outputs, rank], if the rank is not 0
  int64_t rank;
  float scale;
};

constexpr int OUTPUTS = LANES == 8 ? 6 : 12;  // whose sums are held in registers; AVX2 has half as many

// Adds the products of some rows of `matrix` [outputs, inputs] with `columns` [inputs, VECTORS * LANES].
template <int VECTORS>
__attribute__((always_inline)) static inline void add_products(Floats (&sums)[OUTPUTS][VECTORS], const float* matrix,
                                                               int64_t outputs, int64_t inputs, int64_t output,
                                                               float* columns) {
  const float *weights[OUTPUTS], *ahead = matrix + (output + OUTPUTS) * inputs;
  for (int r = 0; r < OUTPUTS; r++) weights[r] = matrix + std::min(output + r, outputs - 1) * inputs;
#pragma GCC unroll 2
  for (int64_t k = 0; k < inputs; k++) {
    __builtin_prefetch(ahead + k * OUTPUTS, 0, 2);
#pragma GCC unroll 12
    for (int r = 0; r < OUTPUTS; r++)
#pragma GCC unroll 2
      for (int v = 0; v < VECTORS; v++) sums[r][v] += weights[r][k] * at(columns + (k * VECTORS + v) * LANES);
  }
}

// LoRA's first product, scaled, and laid out as the columns of its second.
template <int VECTORS>
static void project_down(const FewRows* a, float* columns, float* low) {
  for (int64_t output = 0; output < a->rank; output += OUTPUTS) {
    Floats sums[OUTPUTS][VECTORS] = {};
    add_products(sums, a->down, a->rank, a->inputs, output, columns);
#pragma GCC unroll 12
    for (int r = 0; r < OUTPUTS; r++)
#pragma GCC unroll 2
      for (int v = 0; v < VECTORS; v++) at(low + ((output + r) * VECTORS + v) * LANES) = a->scale * sums[r][v];
  }
}

template <int VECTORS>
static inline void tile(const FewRows* a, float* columns, float* low, int64_t row, int64_t output) {
  Floats sums[OUTPUTS][VECTORS] = {};
  add_products(sums, a->weight, a->outputs, a->inputs, output, columns);
  if (a->rank) add_products(sums, a->up, a->outputs, a->rank, output, low);
  float results[OUTPUTS][VECTORS * LANES];
#pragma GCC unroll 12
  for (int r = 0; r < OUTPUTS; r++)
#pragma GCC unroll 2
    for (int v = 0; v < VECTORS; v++) at(results[r] + v * LANES) = sums[r][v];
  for (int64_t i = 0; i < std::min<int64_t>(VECTORS * LANES, a->rows - row); i++)
    for (int64_t r = 0; r < std::min<int64_t>(OUTPUTS, a->outputs - output); r++)
      a->out[(row + i) * a->outputs + output + r] = results[r][i];
}

extern "C" void few_rows_product(const FewRows* a, int threads) {
  const int64_t width = padded(a->inputs, LANES), low_width = padded(a->rank + 1, OUTPUTS), step = 2 * LANES;
  auto lanes_from = [&](int64_t row) { return std::min(step, padded(a->rows - row, LANES)); };
  Buffer columns(padded(a->rows, LANES) * width), low(padded(a->rows, LANES) * low_width);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t row = 0; row < a->rows; row += step) {
      Buffer block(lanes_from(row) * width);
      for (int64_t i = 0; i < std::min(step, a->rows - row); i++)
        std::copy_n(a->x + (row + i) * a->inputs, a->inputs, &block[i * width]);
      transpose(block.data(), lanes_from(row), width, &columns[row * width]);
      (lanes_from(row) == step ? project_down<2> : project_down<1>)(a, &columns[row * width], &low[row * low_width]);
    }
#pragma omp for schedule(guided, 2)
    for (int64_t output = 0; output < a->outputs; output += OUTPUTS)
      for (int64_t row = 0; row < a->rows; row += step)
        (lanes_from(row) == step ? tile<2> : tile<1>)(a, &columns[row * width], &low[row * low_width], row, output);
  }
}
