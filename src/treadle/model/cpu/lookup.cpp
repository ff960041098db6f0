// Products with ternary weights, by looking up sums. Three neighbouring inputs have only 27 signed sums, so these are
// tabled for a tile of rows, and each output then takes one addition for every three weights. Only rounding differs
// from a matmul.
#include "vectors.h"

constexpr int GROUP = 3, SUMS = 27;
constexpr int TABLES = 12, BLOCK = GROUP * TABLES;  // inputs whose tables fit in the first cache together
constexpr int TILE = 2 * LANES;                     // rows that share a table
constexpr int SPAN = 32767 / 128 / BLOCK * BLOCK;   // int8 inputs whose sum fits in 16 bits

typedef int32_t Integers __attribute__((vector_size(4 * LANES), aligned(4)));

struct Lookup {
  Rows x, out;
  uint16_t* codes;  // [blocks, outputs, TABLES]: where each group of weights finds its sum, in eighths of an entry
  const float* by_row;
  int64_t rows, inputs, outputs, transposed;
};

// `x` is the signs: [outputs, inputs], or the reverse if `transposed`.
extern "C" void to_codes(const Lookup* a, int threads) {
  const int64_t inputs = a->inputs, outputs = a->outputs;
  const int64_t by_input = a->transposed ? a->x.row_stride : 1, by_output = a->transposed ? 1 : a->x.row_stride;
#pragma omp parallel for num_threads(threads)
  for (int64_t first = 0; first < inputs; first += BLOCK) {
    const int8_t* signs = static_cast<int8_t*>(a->x.data) + first * by_input;
    uint16_t* codes = a->codes + first / GROUP * outputs;
    int count = std::min<int64_t>(BLOCK, inputs - first);
    for (int64_t output = 0; output < outputs; output++, signs += by_output) {
      auto digit = [&](int i) { return i < count ? (signs[i * by_input] >= 0) + (signs[i * by_input] > 0) : 1; };
      for (int i = 0; i < BLOCK; i += GROUP)
        *codes++ = 8 * (i / GROUP * SUMS + 9 * digit(i) + 3 * digit(i + 1) + digit(i + 2));
    }
  }
}

// Adds the part of the inputs from `first` to `end`. Both `x` and `totals` are by column: two vectors for each.
template <typename Vector>
static void add_sums(const Lookup* a, int64_t first, int64_t end, const Vector* x, Vector* totals) {
  alignas(64) Vector tables[TABLES * SUMS][2];
  const uint16_t* codes = a->codes + first / GROUP * a->outputs;
  for (int64_t block = first; block < end; block += BLOCK) {
    for (int table = 0; table < TABLES; table++)
      for (int half = 0; half < 2; half++) {
        const Vector* group = x + 2 * (block + GROUP * table) + half;
        Vector terms[][3] = {{-group[0], {}, group[0]}, {-group[2], {}, group[2]}, {-group[4], {}, group[4]}};
#pragma GCC unroll 27
        for (int sum = 0; sum < SUMS; sum++)
          tables[table * SUMS + sum][half] = terms[0][sum / 9] + terms[1][sum / 3 % 3] + terms[2][sum % 3];
      }
    for (Vector *total = totals, *last = totals + 2 * a->outputs; total < last; total += 2) {
      Vector left = total[0], right = total[1];
#pragma GCC unroll 12
      for (int table = 0; table < TABLES; table++) {
        auto sum = reinterpret_cast<Vector*>(reinterpret_cast<char*>(tables) + *codes++ * (sizeof tables[0] / 8));
        left += sum[0], right += sum[1];
      }
      total[0] = left, total[1] = right;
    }
  }
}

// Two tiles of int8 rows at the cost of one, each in one half of a word. `x` is spoiled.
static void add_level_sums(const Lookup* a, Buffer (&x)[2], Buffer (&totals)[2], Buffer& scratch) {
  auto words = [](float* values) { return reinterpret_cast<Words*>(values); };
  auto whole = [](float& values) { return (Words) __builtin_convertvector(at(&values), Integers); };
  auto upper_half = [](Words both) { return __builtin_convertvector((Integers)both >> 16, Floats); };
  for (size_t i = 0; i < x[0].size(); i += LANES) *words(&x[0][i]) = whole(x[0][i]) + (whole(x[1][i]) << 16);
  for (int64_t first = 0; first < a->inputs; first += SPAN) {
    add_sums(a, first, std::min(first + SPAN, a->inputs), words(x[0].data()), words(scratch.data()));
    for (int64_t i = 0; i < a->outputs * TILE; i += LANES) {
      Words both = std::exchange(*words(&scratch[i]), Words{});
      at(&totals[0][i]) += upper_half(both << 16), at(&totals[1][i]) += upper_half(both + 0x8000);
    }
  }
}

// out = x times the weights, and each row times its factor.
extern "C" void look_up(const Lookup* a, int threads) {
  const int64_t inputs = padded(padded(a->inputs, BLOCK), LANES), outputs = padded(a->outputs, LANES);
  const int tiles = a->x.kind == INT8 ? 2 : 1;
#pragma omp parallel num_threads(threads)
  {
    Buffer x(TILE * inputs), out(TILE * outputs), scratch(out), columns[] = {x, x}, totals[] = {out, out};
#pragma omp for schedule(dynamic)
    for (int64_t first = 0; first < a->rows; first += tiles * TILE) {
      for (int64_t tile = 0, row = first; tile < tiles; tile++) {
        for (int i = 0; i < TILE && row < a->rows; i++, row++) read(a->x, row, 0, a->inputs, 1, &x[i * inputs]);
        transpose(x.data(), TILE, inputs, columns[tile].data());
        std::fill(totals[tile].begin(), totals[tile].end(), 0.f);
      }
      if (tiles == 2) add_level_sums(a, columns, totals, scratch);
      else add_sums(a, 0, a->inputs, &at(columns[0].data()), &at(totals[0].data()));
      for (int64_t tile = 0, row = first; tile < tiles; tile++) {
        transpose(totals[tile].data(), outputs, TILE, out.data());
        for (int i = 0; i < TILE && row < a->rows; i++, row++)
          write(a->out, row, 0, a->outputs, a->by_row[row], &out[i * outputs]);
      }
    }
  }
}
