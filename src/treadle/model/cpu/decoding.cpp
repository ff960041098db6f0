// Attention for one new token of each sequence, over that sequence's range of the KV cache.
#include "vectors.h"

struct Decoding {
  Rows q, k, v, out;
  const int64_t *firsts, *lasts;  // by sequence: the slots that its query sees
  const float* sinks;             // by head, or null
  int64_t sequences, heads, shared_heads, key_size, value_size;
  float scale, softcap;
};

constexpr int AHEAD = 16;  // rows that are fetched from memory while the ones before them are used

// Rows `first` to `last` of one head, but no more than LANES. A shorter block repeats its last row.
static inline void read_block(const Rows& rows, int64_t first, int64_t last, int64_t head, int64_t size, float* to) {
  const int64_t bytes = rows.kind == FP32 ? 4 : 2;
  for (int j = 0; j < LANES; j++) {
    const int64_t later = std::min(first + j + AHEAD, last) * rows.row_stride + head * rows.head_stride;
    for (int64_t i = 0; i < size * bytes; i += 64) __builtin_prefetch(static_cast<char*>(rows.data) + later * bytes + i);
    read(rows, std::min(first + j, last), head, size, 1, to + j * padded(size, LANES));
  }
}

extern "C" void cached_attention(const Decoding* a, int threads) {
  const int64_t group = a->heads / a->shared_heads;
  const int64_t key_width = padded(a->key_size, LANES), value_width = padded(a->value_size, LANES);
#pragma omp parallel num_threads(threads)
  {
    Buffer q(group * key_width), keys(LANES * key_width), values(LANES * value_width), out(group * value_width);
    Buffer scores, totals(group);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < a->sequences * a->shared_heads; task++) {
      const int64_t sequence = task / a->shared_heads, shared = task % a->shared_heads;
      const int64_t first = a->firsts[sequence], last = a->lasts[sequence];
      const int64_t length = last + 1 - first, room = padded(length, LANES);
      scores.resize(group * room);
      for (int64_t h = 0; h < group; h++) read(a->q, sequence, shared * group + h, a->key_size, a->scale, &q[h * key_width]);

      for (int64_t key = 0; key < length; key += LANES) {
        read_block(a->k, first + key, last, shared, a->key_size, keys.data());
        for (int64_t h = 0; h < group; h++) {
          Floats by_key[LANES] = {}, by_lane[LANES], sum{};
          for (int64_t d = 0; d < key_width; d += LANES)
#pragma GCC unroll 16
            for (int j = 0; j < LANES; j++) by_key[j] += at(&q[h * key_width + d]) * at(&keys[j * key_width + d]);
          transpose(reinterpret_cast<float*>(by_key), LANES, LANES, reinterpret_cast<float*>(by_lane));
          for (int j = 0; j < LANES; j++) sum += by_lane[j];
          at(&scores[h * room + key]) = sum;
        }
      }

      for (int64_t h = 0; h < group; h++) {
        float *own = &scores[h * room], sink = a->sinks ? a->sinks[shared * group + h] : HIDDEN;
        for (int64_t j = 0; a->softcap && j < length; j++) own[j] = a->softcap * std::tanh(own[j] / a->softcap);
        std::fill(own + length, own + room, HIDDEN);
        Floats most = Floats{} + sink, sum{};
        for (int64_t j = 0; j < room; j += LANES) most = larger(most, at(own + j));
        const float top = largest_of(most);
        for (int64_t j = 0; j < room; j += LANES) sum += at(own + j) = exponential(at(own + j) - top);
        totals[h] = total_of(sum) + std::exp(sink - top);
      }

      std::fill(out.begin(), out.end(), 0.f);
      for (int64_t key = 0; key < length; key += LANES) {
        read_block(a->v, first + key, last, shared, a->value_size, values.data());
        for (int64_t h = 0; h < group; h++)
          for (int64_t d = 0; d < value_width; d += LANES) {
            Floats sum{};
#pragma GCC unroll 16
            for (int j = 0; j < LANES; j++) sum += scores[h * room + key + j] * at(&values[j * value_width + d]);
            at(&out[h * value_width + d]) += sum;
          }
      }
      for (int64_t h = 0; h < group; h++)
        write(a->out, sequence, shared * group + h, a->value_size, 1 / totals[h], &out[h * value_width]);
    }
  }
}
