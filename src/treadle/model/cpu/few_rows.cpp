// A few rows times a large fp32 matrix, as in generation. BLAS first repacks the matrix, which at this shape takes as
// long as the product. Here the rows are packed, one to a lane, and the matrix is read once, where it lies.
#include "vectors.h"

struct FewRows {
  float *x, *weight, *out;  // all contiguous
  int64_t rows, inputs, outputs;
};

constexpr int OUTPUTS = LANES == 8 ? 6 : 12;  // whose sums are held in registers; AVX2 has half as many

// `columns` is [inputs, VECTORS * LANES]. `ahead` is the weights that are needed next.
template <int VECTORS>
static inline void tile(const FewRows* a, float* columns, int64_t row, int64_t output, const float* ahead) {
  const float* weights[OUTPUTS];
  for (int r = 0; r < OUTPUTS; r++)
    weights[r] = a->weight + std::min(output + r, a->outputs - 1) * a->inputs;
  Floats sums[OUTPUTS][VECTORS] = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < a->inputs; k++) {
    __builtin_prefetch(ahead + k * OUTPUTS, 0, 2);
#pragma GCC unroll 12
    for (int r = 0; r < OUTPUTS; r++)
#pragma GCC unroll 2
      for (int v = 0; v < VECTORS; v++) sums[r][v] += weights[r][k] * at(columns + (k * VECTORS + v) * LANES);
  }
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
  const int64_t width = padded(a->inputs, LANES), step = 2 * LANES;
  auto lanes_from = [&](int64_t row) { return std::min(step, padded(a->rows - row, LANES)); };
  Buffer columns(padded(a->rows, LANES) * width);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t row = 0; row < a->rows; row += step) {
      Buffer block(lanes_from(row) * width);
      for (int64_t i = 0; i < std::min(step, a->rows - row); i++)
        std::copy_n(a->x + (row + i) * a->inputs, a->inputs, &block[i * width]);
      transpose(block.data(), lanes_from(row), width, &columns[row * width]);
    }
#pragma omp for schedule(guided, 2)
    for (int64_t output = 0; output < a->outputs; output += OUTPUTS) {
      const float* ahead = a->weight + (output + OUTPUTS) * a->inputs;
      for (int64_t row = 0; row < a->rows; row += step)
        (lanes_from(row) == step ? tile<2> : tile<1>)(a, &columns[row * width], row, output, ahead);
    }
  }
}
