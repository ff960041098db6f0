// A few rows times a large matrix, as in generation. BLAS first repacks the matrix, which at this shape takes as long
// as the product. Here the matrix is read once, where it lies, and in the type in which it is held.
#ifdef __AVX2__
#include <immintrin.h>
#endif
#include <cstring>
#include <numeric>

#include "generation.h"
#include "int8.h"

// A tile's sums are held in registers, of which AVX2 has half as many as the others.
constexpr int OUTPUTS = 4, ROWS = LANES == 8 ? 3 : 6;
constexpr int64_t BLOCK_BYTES = 256 << 10;  // rows are taken in blocks that stay in the second-level cache
constexpr int64_t AHEAD_BYTES = 4096;       // how far before their use weights are fetched from memory
constexpr float SMALLEST_TERNARY_RANGE = 1e-5f;

#define INLINE __attribute__((always_inline)) static inline
#define UNROLLED _Pragma("GCC unroll 8")

typedef float Four __attribute__((vector_size(16), aligned(4)));
typedef int32_t FourIntegers __attribute__((vector_size(16), aligned(4)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int32_t Sums __attribute__((vector_size(4 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

template <Kind KIND>
constexpr int64_t SIZE = KIND == FP32 ? 4 : KIND == BF16 || KIND == FP16 ? 2 : 1;

template <Kind KIND>
INLINE Floats widened(const char* from) {
  if constexpr (KIND == FP32) return at(reinterpret_cast<const float*>(from));
  const Halves halves = *reinterpret_cast<const Halves*>(from);
#if defined(__AVX512F__)
  if constexpr (KIND == FP16) return _mm512_cvtph_ps((__m256i)halves);
  const Words words = (Words)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(__AVX2__) && defined(__F16C__)
  if constexpr (KIND == FP16) return _mm256_cvtph_ps((__m128i)halves);
  const Words words = (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  const Words words = __builtin_convertvector(halves, Words);
#endif
  if constexpr (KIND == BF16) return (Floats)(words << 16);
  return (Floats)((Words)((Floats)((words & 0x7fff) << 13) * 0x1p112f) | (words & 0x8000) << 16);  // for finite values
}

// Adds to each lane the four products of an unsigned weight, of at most 7 bits, and a signed input.
INLINE Sums add_products(Sums sums, Bytes weights, Bytes x) {
#if defined(__AVX512VNNI__)
  return (Sums)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
#elif defined(__AVX512BW__)
  return sums + (Sums)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)weights, (__m512i)x), _mm512_set1_epi16(1));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  sums += (Sums)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)weights, (__m256i)x), _mm256_set1_epi16(1));
  asm("" : "+x"(sums));  // or GCC regroups the sums, and runs out of registers
  return sums;
#else
  UNROLLED for (int shift = 0; shift < 32; shift += 8)
    sums += (Sums)((Words)weights << shift >> 24) * ((Sums)((Words)x << shift) >> 24);
  return sums;
#endif
}

// The totals of four vectors, side by side.
template <typename Result, typename Vector>
INLINE Result totals_of(const Vector (&vectors)[OUTPUTS]) {
  Words lane;
  for (int i = 0; i < LANES; i++) lane[i] = i;
  const Words even = (lane & ~3u) + (lane & 1) * 2 + (lane & 2) / 2 * LANES;
  auto pairs = [even](Vector a, Vector b) {
    return (Vector)shuffle((Floats)a, (Floats)b, even) + (Vector)shuffle((Floats)a, (Floats)b, even + 1);
  };
  const Vector mixed = pairs(pairs(vectors[0], vectors[1]), pairs(vectors[2], vectors[3]));
  Result parts[LANES / 4];
  std::memcpy(parts, &mixed, sizeof(mixed));
  for (int i = 1; i < LANES / 4; i++) parts[0] += parts[i];
  return parts[0];
}

// One plain product: out = scale * x weightᵀ, with `adds` added to what `out` holds. Integer products leave their
// sums in `out` as they are.
struct Job {
  const void* weight;
  int64_t inputs, outputs;
  Table& x;
  float* out;
  int64_t stride;
  float scale = 1;
  bool adds = false;
  const int32_t* level_sums = nullptr;
};

// The weights of four outputs, and the memory to fetch while they are used.
struct Panel {
  const char* rows[OUTPUTS];
  int64_t output;
  const char* ahead;
  int64_t step;
};

INLINE void store(const Job& job, int64_t row, int64_t output, Four values) {
  float* to = job.out + row * job.stride + output;
  if (output + OUTPUTS <= job.outputs)
    *reinterpret_cast<Four*>(to) = job.adds ? *reinterpret_cast<Four*>(to) + job.scale * values : values;
  else
    for (int64_t o = 0; o < job.outputs - output; o++) to[o] = job.adds ? to[o] + job.scale * values[o] : values[o];
}

template <Kind KIND, int COUNT>
INLINE void float_tile(const Job& job, Panel& panel, int64_t row) {
  Floats sums[COUNT][OUTPUTS] = {};
  const float* x = job.x[row];
  const char* ahead = panel.ahead;
  for (int64_t k = 0, stride = job.x.stride; k < job.inputs; k += LANES, ahead += panel.step) {
    for (int line = 0; line < OUTPUTS * LANES * SIZE<KIND> && (!line || COUNT < ROWS); line += 64)
      __builtin_prefetch(ahead + line, 0, 2);
    Floats inputs[COUNT];
    UNROLLED for (int r = 0; r < COUNT; r++) inputs[r] = at(x + r * stride + k);
    UNROLLED for (int o = 0; o < OUTPUTS; o++) {
      Floats weights = widened<KIND>(panel.rows[o] + k * SIZE<KIND>);
#ifdef __AVX2__
      asm("" : "+v"(weights));  // or it is loaded again for each row
#endif
      UNROLLED for (int r = 0; r < COUNT; r++) sums[r][o] += weights * inputs[r];
    }
  }
  panel.ahead = ahead;
  UNROLLED for (int r = 0; r < COUNT; r++) store(job, row + r, panel.output, totals_of<Four>(sums[r]));
}

template <Kind KIND, int COUNT>
INLINE void integer_tile(const Job& job, Panel& panel, int64_t row) {
  constexpr uint8_t OFFSET = KIND == INT8 ? 64 : 1;  // by which the weights become unsigned
  Sums sums[COUNT][OUTPUTS] = {};
  const char *x = reinterpret_cast<const char*>(job.x[row]), *ahead = panel.ahead;
  for (int64_t k = 0, stride = 4 * job.x.stride; k < job.inputs; k += sizeof(Bytes), ahead += panel.step) {
    for (int line = 0; line < int((KIND == INT8 ? OUTPUTS : 1) * sizeof(Bytes)); line += 64)
      __builtin_prefetch(ahead + line, 0, 2);
    UNROLLED for (int o = 0; o < OUTPUTS; o++) {
      const Bytes held = *reinterpret_cast<const Bytes*>(panel.rows[KIND == INT8 ? o : 0] + k);
      const Bytes weights = KIND == INT8 ? held + OFFSET : (Bytes)((Words)held >> 2 * o) & 3;
      UNROLLED for (int r = 0; r < COUNT; r++)
        sums[r][o] = add_products(sums[r][o], weights, *reinterpret_cast<const Bytes*>(x + r * stride + k));
    }
  }
  panel.ahead = ahead;
  UNROLLED for (int r = 0; r < COUNT; r++)
    store(job, row + r, panel.output, (Four)(totals_of<FourIntegers>(sums[r]) - OFFSET * job.level_sums[row + r]));
}

template <Kind KIND, int COUNT = ROWS>
static void tiles(const Job& job, Panel& panel, int64_t row, int64_t stop) {
  for (; row + COUNT <= stop; row += COUNT)
    if constexpr (KIND == INT8 || KIND == TERNARY)
      integer_tile<KIND, COUNT>(job, panel, row);
    else
      float_tile<KIND, COUNT>(job, panel, row);
  if constexpr (COUNT > 1)
    if (row < stop) tiles<KIND, COUNT - 1>(job, panel, row, stop);
}

// Copies a panel's weights to `buffer` in fp32, padded with zeros to whole vectors.
template <Kind KIND>
static void widen(Panel& panel, int64_t inputs, float* buffer) {
  const int64_t whole = inputs / LANES * LANES;
  for (int o = 0; o < OUTPUTS; o++, buffer += padded(inputs, LANES)) {
    for (int64_t k = 0; k < whole; k += LANES) at(buffer + k) = widened<KIND>(panel.rows[o] + k * SIZE<KIND>);
    if (whole < inputs) {
      char rest[sizeof(Floats)] = {};
      std::memcpy(rest, panel.rows[o] + whole * SIZE<KIND>, (inputs - whole) * SIZE<KIND>);
      at(buffer + whole) = widened<KIND>(rest);
    }
    panel.rows[o] = reinterpret_cast<const char*>(buffer);
  }
}

// The threads share the job, and do not wait for each other at its end.
template <Kind KIND>
static void run(const Job& job, int64_t rows) {
  constexpr bool IS_FLOAT = KIND != INT8 && KIND != TERNARY;
  const int64_t row_bytes = job.inputs * SIZE<KIND>, panel_bytes = (KIND == TERNARY ? 1 : OUTPUTS) * row_bytes;
  const int64_t blocks = (rows * job.x.stride * 4 + BLOCK_BYTES - 1) / BLOCK_BYTES;
  const int64_t block_rows = padded((rows + blocks - 1) / blocks, 2 * ROWS), panels = padded(job.outputs, OUTPUTS) / OUTPUTS;
  // With many rows it pays to convert the weights once.
  const bool widens = IS_FLOAT && (job.inputs % LANES || (KIND != FP32 && rows > 2 * ROWS));
  Buffer buffer(widens ? OUTPUTS * padded(job.inputs, LANES) : 0);
  for (int64_t row = 0; row < rows; row += block_rows) {
    const int64_t stop = std::min(rows, row + block_rows), turns = (stop - row + ROWS - 1) / ROWS;
    const int64_t step = OUTPUTS * (IS_FLOAT ? LANES * SIZE<KIND> : KIND == INT8 ? sizeof(Bytes) : LANES) / turns + (turns > 1);
#pragma omp for schedule(guided, 8) nowait
    for (int64_t number = 0; number < panels; number++) {
      const char* first = static_cast<const char*>(job.weight) + number * panel_bytes;
      Panel panel = {{}, number * OUTPUTS, first + std::max(panel_bytes, AHEAD_BYTES), step};
      for (int o = 0; o < OUTPUTS; o++) panel.rows[o] = first + std::min<int64_t>(o, job.outputs - 1 - panel.output) * row_bytes;
      if constexpr (IS_FLOAT)
        if (widens) {
          widen<KIND>(panel, job.inputs, buffer.data());
          tiles<FP32>(job, panel, row, stop);
          continue;
        }
      tiles<KIND>(job, panel, row, stop);
    }
  }
}

static bool is_quantised(const Matrix& matrix) { return matrix.kind == INT8 || matrix.kind == TERNARY; }

static int64_t largest(const Matrix* matrices, int64_t count, int64_t (*size)(const Matrix&)) {
  return size(*std::max_element(matrices, matrices + count, [size](auto& a, auto& b) { return size(a) < size(b); }));
}

Scratch::Scratch(int64_t rows, const Matrix* matrices, int64_t count)
    : levels(rows, largest(matrices, count, [](auto& m) { return is_quantised(m) ? padded(m.inputs, ROW_UNIT) / 4 : 0; })),
      low(rows, largest(matrices, count, [](auto& m) { return m.rank; })),
      level_sizes(rows),
      level_sums(rows) {}

static Int8 int8_steps(const Product& p, Rows x, Rows out, const float* before, const float* after) {
  return {x, out, {}, p.scratch.level_sizes.data(), before, after, 0, p.matrix.inputs, p.matrix.outputs, 0};
}

static void quantise(const Product& p, Table& x, int64_t row, float* buffer) {
  const Matrix& matrix = p.matrix;
  int8_t* levels = reinterpret_cast<int8_t*>(p.scratch.levels[row]);
  if (matrix.kind == INT8) {
    const Int8 steps = int8_steps(p, {x[0], x.stride, 0, FP32}, {levels, 0, 0, INT8}, nullptr, nullptr);
    to_rotated_row(&steps, row, buffer);
  } else {
    const float scale = matrix.gain ? inverse_rms(x[row], matrix.inputs, matrix.eps) : 1, *from = x[row];
    for (int64_t i = 0; matrix.gain && i < matrix.inputs; i++) buffer[i] = from[i] * scale * matrix.gain[i];
    p.scratch.level_sizes[row] = to_level_row(matrix.gain ? buffer : from, matrix.inputs, SMALLEST_TERNARY_RANGE, levels);
    std::fill(levels + matrix.inputs, levels + padded(matrix.inputs, ROW_UNIT), 0);
  }
  p.scratch.level_sums[row] = std::accumulate(levels, levels + matrix.inputs, 0);
}

// Turns a row's integer sums into values, and adds any bias.
static void finish(const Product& p, int64_t row) {
  const Matrix& matrix = p.matrix;
  float* out = p.out + row * p.stride;
  const Int8 steps = int8_steps(p, {}, {p.out, p.stride, 0, FP32}, matrix.steps, matrix.lengths);
  for (int64_t first = 0; matrix.kind == INT8 && first < matrix.outputs; first += BLOCK)
    restore(&steps, row, first, reinterpret_cast<int32_t*>(out + first));
  const float level_size = p.scratch.level_sizes[row];
  if (matrix.kind == TERNARY)
    for (int64_t o = 0; o < matrix.outputs; o++) out[o] = __builtin_bit_cast(int32_t, out[o]) * (level_size * matrix.steps[o]);
  if (matrix.bias)
    for (int64_t o = 0; o < matrix.outputs; o++) out[o] += matrix.bias[o];
}

void multiply(Table& x, int64_t rows, std::initializer_list<Product> products) {
  const int64_t count = products.size();
  auto any = [&](auto test) { return std::any_of(products.begin(), products.end(), [&](auto& p) { return test(p.matrix); }); };
  if (any(is_quantised)) {
    Buffer buffer(x.stride);
#pragma omp for
    for (int64_t task = 0; task < rows * count; task++)
      if (const Product& p = products.begin()[task % count]; is_quantised(p.matrix)) quantise(p, x, task / count, buffer.data());
  }
  for (const auto& [matrix, scratch, out, stride] : products) {
    const Job floats = {matrix.weight, matrix.inputs, matrix.outputs, x, out, stride};
    const Job integers = {matrix.weight, padded(matrix.inputs, ROW_UNIT), matrix.outputs, scratch.levels, out, stride, 1, false, scratch.level_sums.data()};
    if (matrix.rank) run<FP32>({matrix.down, matrix.inputs, matrix.rank, x, scratch.low[0], scratch.low.stride}, rows);
    if (matrix.kind == FP32) run<FP32>(floats, rows);
    if (matrix.kind == BF16) run<BF16>(floats, rows);
    if (matrix.kind == FP16) run<FP16>(floats, rows);
    if (matrix.kind == INT8) run<INT8>(integers, rows);
    if (matrix.kind == TERNARY) run<TERNARY>(integers, rows);
  }
#pragma omp barrier
  if (any([](const Matrix& matrix) { return is_quantised(matrix) || matrix.bias; })) {
#pragma omp for
    for (int64_t task = 0; task < rows * count; task++) finish(products.begin()[task % count], task / count);
  }
  if (any([](const Matrix& matrix) { return matrix.rank; })) {
    for (const auto& [matrix, scratch, out, stride] : products)
      if (matrix.rank) run<FP32>({matrix.up, matrix.rank, matrix.outputs, scratch.low, out, stride, matrix.lora_scale, true}, rows);
#pragma omp barrier
  }
}

// `x` [rows, inputs] and `out` [rows, outputs] are contiguous.
extern "C" void few_rows_product(const Matrix* matrix, const float* x, float* out, int64_t rows, int threads) {
  Table inputs(rows, matrix->inputs);
  Scratch scratch(rows, matrix, 1);
  for (int64_t row = 0; row < rows; row++) std::copy_n(x + row * matrix->inputs, matrix->inputs, inputs[row]);
#pragma omp parallel num_threads(threads)
  multiply(inputs, rows, {{*matrix, scratch, out, matrix->outputs}});
}
