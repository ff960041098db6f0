// Attention of new tokens to their sequences' ranges of the KV cache.
#include "generation.h"

constexpr int AHEAD = 32;         // rows that are fetched from memory while the ones before them are used
constexpr int MOST_QUERIES = 16;  // of one sequence, which share each block of keys that is read

static inline const char* address_of(const Rows& rows, int64_t row, int64_t head) {
  return static_cast<char*>(rows.data) + (row * rows.row_stride + head * rows.head_stride) * (rows.kind == FP32 ? 4 : 2);
}

// Fetches a later block of rows from memory, a few lines at a time, so that the arithmetic between them never waits.
struct Fetcher {
  const char *next, *end;
  Fetcher(const Rows& rows, int64_t row, int64_t head) : next(address_of(rows, row, head)), end(address_of(rows, row + LANES, head)) {}
  void some() {
    for (int line = 0; line < LANES / 4 && next < end; line++, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

// Returns rows `first` to `last` of one head, but no more than LANES, end to end and each padded to whole vectors.
// A shorter block repeats its last row. `buffer` is used unless the cache holds the rows in just that form.
static inline const float* block_of(const Rows& rows, int64_t first, int64_t last, int64_t head, int64_t size, float* buffer) {
  if (rows.kind == FP32 && rows.row_stride == size && size % LANES == 0 && first + LANES - 1 <= last)
    return reinterpret_cast<const float*>(address_of(rows, first, head));
  for (int j = 0; j < LANES; j++) read(rows, std::min(first + j, last), head, size, 1, buffer + j * padded(size, LANES));
  return buffer;
}

// Turns scores into weights that are yet to be divided by the total, which it returns. Only `first` to `last` are seen.
static float to_weights(float* scores, int64_t first, int64_t last, int64_t room, float softcap, float sink) {
  for (int64_t j = first; softcap && j <= last; j++) scores[j] = softcap * std::tanh(scores[j] / softcap);
  std::fill(scores, scores + first, HIDDEN);
  std::fill(scores + last + 1, scores + room, HIDDEN);
  Floats most = Floats{} + sink, sum{};
  for (int64_t j = 0; j < room; j += LANES) most = larger(most, at(scores + j));
  const float top = largest_of(most);
  for (int64_t j = 0; j < room; j += LANES) sum += at(scores + j) = exponential(at(scores + j) - top);
  return total_of(sum) + std::exp(sink - top);
}

void attend_to_cache(const Decoding* a) {
  const int64_t group = a->heads / a->shared_heads, most_rows = MOST_QUERIES * group;
  const int64_t key_width = padded(a->key_size, LANES), value_width = padded(a->value_size, LANES);
  std::vector<int64_t> tiles;  // the first query of each tile, and then the number of queries
  for (int64_t query = 0; query < a->queries; query++)
    if (!query || a->starts[query] != a->starts[query - 1] || query - tiles.back() == MOST_QUERIES) tiles.push_back(query);
  tiles.push_back(a->queries);
  Buffer q(most_rows * key_width), keys(LANES * key_width), values(LANES * value_width), out(most_rows * value_width);
  Buffer scores, totals(most_rows);
#pragma omp for schedule(dynamic)
  for (int64_t task = 0; task < int64_t(tiles.size() - 1) * a->shared_heads; task++) {
    const int64_t query = tiles[task / a->shared_heads], stop = tiles[task / a->shared_heads + 1];
    const int64_t shared = task % a->shared_heads, rows = (stop - query) * group, last = a->lasts[stop - 1];
    // Blocks are counted from the sequence's start, so that a sum has the same order in any tile.
    const int64_t first = a->firsts[query] - (a->firsts[query] - a->starts[query]) % LANES, room = padded(last + 1 - first, LANES);
    scores.resize(rows * room);
    for (int64_t r = 0; r < rows; r++) read(a->q, query + r / group, shared * group + r % group, a->key_size, a->scale, &q[r * key_width]);

    for (int64_t key = 0; key < room; key += LANES) {
      const float* block = block_of(a->k, first + key, last, shared, a->key_size, keys.data());
      Fetcher fetch = key + AHEAD < room ? Fetcher(a->k, first + key + AHEAD, shared) : Fetcher(a->v, first + key + AHEAD - room, shared);
      for (int64_t r = 0; r < rows; r++) {
        Floats by_key[LANES] = {}, by_lane[LANES], sum{};
        for (int64_t d = 0; d < key_width; d += LANES, fetch.some())
#pragma GCC unroll 16
          for (int j = 0; j < LANES; j++) by_key[j] += at(&q[r * key_width + d]) * at(block + j * key_width + d);
        transpose(reinterpret_cast<float*>(by_key), LANES, LANES, reinterpret_cast<float*>(by_lane));
        for (int j = 0; j < LANES; j++) sum += by_lane[j];
        at(&scores[r * room + key]) = sum;
      }
    }

    for (int64_t r = 0; r < rows; r++) {
      const int64_t own = query + r / group;
      const float sink = a->sinks ? a->sinks[shared * group + r % group] : HIDDEN;
      totals[r] = to_weights(&scores[r * room], a->firsts[own] - first, a->lasts[own] - first, room, a->softcap, sink);
    }

    std::fill_n(out.begin(), rows * value_width, 0.f);
    for (int64_t key = 0; key < room; key += LANES) {
      const float* block = block_of(a->v, first + key, last, shared, a->value_size, values.data());
      Fetcher fetch(a->v, first + key + AHEAD, shared);
      for (int64_t r = 0; r < rows; r++) {
        float weights[LANES];
        std::copy_n(&scores[r * room + key], LANES, weights);
        for (int64_t d = 0; d < value_width; d += LANES, fetch.some()) {
          Floats sum{};
#pragma GCC unroll 16
          for (int j = 0; j < LANES; j++) sum += weights[j] * at(block + j * value_width + d);
          at(&out[r * value_width + d]) += sum;
        }
      }
    }
    for (int64_t r = 0; r < rows; r++)
      write(a->out, query + r / group, shared * group + r % group, a->value_size, 1 / totals[r], &out[r * value_width]);
  }
}

extern "C" void cached_attention(const Decoding* a, int threads) {
#pragma omp parallel num_threads(threads)
  attend_to_cache(a);
}
