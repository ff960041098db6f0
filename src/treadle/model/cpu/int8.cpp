// The steps of int8.py. The product itself is here only for x86 without VNNI, as torch has one for CPUs with it.
#ifdef __AVX2__
#include <immintrin.h>
#endif
#include <numeric>

#include "int8.h"

extern "C" void to_rotated_levels(const Int8* a, int threads) {
#pragma omp parallel num_threads(threads)
  {
    Buffer buffer(a->inputs);
#pragma omp for
    for (int64_t row = 0; row < a->rows; row++) to_rotated_row(a, row, buffer.data());
  }
}

// `x` is the sums of a product.
extern "C" void from_rotated_sums(const Int8* a, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < a->rows; row++)
    for (int64_t first = 0; first < a->outputs; first += BLOCK)
      restore(a, row, first, static_cast<int32_t*>(a->x.data) + row * a->x.row_stride + first);
}

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && defined(__AVX512F__) == defined(__AVX512BW__)
constexpr int ROWS = 4, COLUMNS = LANES / 4;  // tokens and vectors, whose sums are held in registers
constexpr int TASK_ROWS = 240;
constexpr int OFFSET = 64;  // makes the weights unsigned, as the instruction needs

typedef int32_t Register __attribute__((vector_size(4 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

// In each lane, the sum of four products of an unsigned and a signed byte.
static inline Register dot_products(Register weights, Register x) {
#ifdef __AVX512BW__
  return (Register)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)weights, (__m512i)x), _mm512_set1_epi16(1));
#else
  return (Register)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)weights, (__m256i)x), _mm256_set1_epi16(1));
#endif
}

// A block of outputs as [BLOCK / WIDTH, inputs / 4, WIDTH, 4], where WIDTH is a tile's.
static void pack(const Int8* a, int64_t first, int32_t* panel) {
  constexpr int WIDTH = COLUMNS * LANES;
  const int8_t* weight = static_cast<int8_t*>(a->weight.data);
  const int64_t stride = a->weight.row_stride, quads = a->inputs / 4;
  auto load = [&](int64_t row, int64_t column) {
    auto* from = reinterpret_cast<const __m256i*>(weight + row * stride + column);
    return _mm256_add_epi8(_mm256_loadu_si256(from), _mm256_set1_epi8(OFFSET));
  };
  auto place = [&](int64_t quad, int output) { return panel + (output / WIDTH * quads + quad) * WIDTH + output % WIDTH; };
  for (int64_t quad = 0; a->transposed && quad < quads; quad++)
    for (int half = 0; half < 2; half++) {
      __m256i in[4], pairs[4], fours[4];
      for (int i = 0; i < 4; i++) in[i] = load(4 * quad + i, first + 32 * half);
      for (int i = 0; i < 4; i += 2)
        pairs[i] = _mm256_unpacklo_epi8(in[i], in[i + 1]), pairs[i + 1] = _mm256_unpackhi_epi8(in[i], in[i + 1]);
      for (int i = 0; i < 2; i++) {
        fours[2 * i] = _mm256_unpacklo_epi16(pairs[i], pairs[i + 2]);
        fours[2 * i + 1] = _mm256_unpackhi_epi16(pairs[i], pairs[i + 2]);
        const int output = 32 * half + 8 * i;
        *(__m256i*)place(quad, output) = _mm256_permute2x128_si256(fours[2 * i], fours[2 * i + 1], 0x20);
        *(__m256i*)place(quad, output + 16) = _mm256_permute2x128_si256(fours[2 * i], fours[2 * i + 1], 0x31);
      }
    }
  for (int output = 0; !a->transposed && output < BLOCK; output += LANES)
    for (int64_t quad = 0; quad < quads; quad += LANES) {
      Floats square[LANES], turned[LANES];
      for (int i = 0; i < LANES; i++)
        square[i] = (Floats)(*(const Bytes*)(weight + (first + output + i) * stride + 4 * quad) + int8_t(OFFSET));
      transpose(reinterpret_cast<float*>(square), LANES, LANES, reinterpret_cast<float*>(turned));
      for (int i = 0; i < LANES; i++) *(Integers*)place(quad + i, output) = (Integers)turned[i];
    }
}

static inline void tile(const int8_t* const* x, const Register* panel, int64_t inputs, const int32_t* starts,
                        int32_t* sums) {
  Register totals[ROWS][COLUMNS];
#pragma GCC unroll 8
  for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
    for (int c = 0; c < COLUMNS; c++) totals[r][c] = Register{} + starts[r];
#pragma GCC unroll 2
  for (int64_t k = 0; k < inputs; k += 4, panel += COLUMNS)
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; r++) {
      Register four = Register{} + _mm_cvtsi128_si32(_mm_loadu_si32(x[r] + k));
#pragma GCC unroll 8
      for (int c = 0; c < COLUMNS; c++) {
        totals[r][c] += dot_products(panel[c], four);
        asm("" : "+v"(totals[r][c]));  // or GCC regroups the sums, and runs out of registers
      }
    }
#pragma GCC unroll 8
  for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 8
    for (int c = 0; c < COLUMNS; c++) *(Integers*)(sums + r * BLOCK + c * LANES) = totals[r][c];
}

// `x` in int8 times 7-bit weights [outputs, inputs], or the reverse if `transposed`. Each block of weights is packed as
// it is needed, so one copy of them serves both passes.
extern "C" void int8_product(const Int8* a, int threads) {
  const int64_t inputs = a->inputs, parts = (a->rows + TASK_ROWS - 1) / TASK_ROWS, blocks = a->outputs / BLOCK;
  const int64_t part_rows = padded((a->rows + parts - 1) / parts, ROWS);
  const int8_t* x = static_cast<int8_t*>(a->x.data);
  std::vector<int32_t> starts(a->rows + ROWS);  // which take the offset out again
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t row = 0; row < a->rows; row++)
      starts[row] = -OFFSET * std::accumulate(x + row * inputs, x + (row + 1) * inputs, 0);
    Buffer buffer(inputs * BLOCK / 4);
    int32_t* panel = reinterpret_cast<int32_t*>(buffer.data());
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < parts * blocks; task++) {
      const int64_t first = task % blocks * BLOCK, start = task / blocks * part_rows;
      const int64_t stop = std::min(a->rows, start + part_rows);
      pack(a, first, panel);
      for (int64_t row = start; row < stop; row += ROWS) {
        const int8_t* own[ROWS];
        for (int r = 0; r < ROWS; r++) own[r] = x + std::min(row + r, stop - 1) * inputs;
        int32_t sums[ROWS * BLOCK];
        for (int v = 0; v < VECTORS; v += COLUMNS)
          tile(own, (Register*)panel + v * inputs / 4, inputs, &starts[row], sums + v * LANES);
        for (int r = 0; r < ROWS && row + r < stop; r++) restore(a, row + r, first, sums + r * BLOCK);
      }
    }
  }
}
#endif
