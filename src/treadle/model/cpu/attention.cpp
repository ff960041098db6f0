// Causal attention within each example, block by block as in FlashAttention.
#include "vectors.h"

constexpr int ROWS = LANES == 8 ? 4 : 8;  // of a product, held in registers; AVX2 has half as many
constexpr int TILE = 2 * LANES;  // queries in a block
constexpr int KEYS = 64;         // keys in a block

// c [rows, TILE] = or += a [rows, depth] times b [depth, TILE]. `rows` is a multiple of ROWS.
template <bool ADDS>
static inline void multiply(float* c, int64_t c_row, const float* a, int64_t a_row, int64_t a_step, float* b,
                            int64_t b_row, int64_t rows, int64_t depth) {
  for (int64_t row = 0; row < rows; row += ROWS, c += ROWS * c_row, a += ROWS * a_row) {
    Floats left[ROWS], right[ROWS];
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; r++) {
      left[r] = ADDS ? at(c + r * c_row) : Floats{};
      right[r] = ADDS ? at(c + r * c_row + LANES) : Floats{};
    }
    for (int64_t k = 0; k < depth; k++) {
      Floats b_left = at(b + k * b_row), b_right = at(b + k * b_row + LANES);
#pragma GCC unroll 8
      for (int r = 0; r < ROWS; r++) {
        float factor = a[r * a_row + k * a_step];
        left[r] += factor * b_left, right[r] += factor * b_right;
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; r++) at(c + r * c_row) = left[r], at(c + r * c_row + LANES) = right[r];
  }
}

struct Attention {
  Rows q, k, v, out, grad_out, grad_q, grad_k, grad_v;  // the last two have as many heads as q
  float* log_sums;                                      // [tokens, heads]
  const int64_t *lengths, *shared;                      // an example has no queries for its shared tokens
  int64_t examples, heads, shared_heads, size, window;
  float scale;
};

// One head of one example. Scores are held as [keys, TILE], so a query has a lane, and softmax never crosses lanes.
struct Head {
  const Attention& a;
  int64_t key_start, start, shared, length, head;  // `start` is where its queries would begin, if it had them all
  int64_t width = padded(a.size, TILE), window = a.window ? a.window : length;
  Buffer k = gather(a.k, key_start, head / (a.heads / a.shared_heads), 0, padded(length, TILE), 1);
  Buffer v = gather(a.v, key_start, head / (a.heads / a.shared_heads), 0, padded(length, TILE), 1);
  Buffer q_columns = Buffer(width * TILE);
  alignas(64) float scores[KEYS * TILE];

  Buffer gather(const Rows& rows, int64_t from, int64_t of_head, int64_t first, int64_t count, float scale) const {
    Buffer values(count * width);
    for (int64_t i = 0; i < std::min(count, length - first); i++)
      read(rows, from + first + i, of_head, a.size, scale, &values[i * width]);
    return values;
  }

  // Calls `use` with each block of keys that the queries from `query` on can see, once its scores are ready.
  template <typename Use>
  void each_block(int64_t query, Use use) {
    int64_t end = padded(std::min(query + TILE, length), ROWS);
    for (int64_t key = std::max<int64_t>(0, query - window + 1) / ROWS * ROWS; key < end; key += KEYS) {
      int64_t keys = std::min<int64_t>(KEYS, end - key);
      multiply<false>(scores, TILE, &k[key * width], width, 1, q_columns.data(), TILE, keys, a.size);
      for (int64_t j = 0; j < keys; j++)
        if (int ahead = key + j - query; ahead > 0 || ahead + window < TILE)
          for (int i = 0, behind = std::min<int64_t>(TILE, ahead + window); i < TILE; i++)
            scores[j * TILE + i] = i < ahead || i >= behind ? HIDDEN : scores[j * TILE + i];
      use(key, keys);
    }
  }

  void forward() {
    Buffer columns(width * TILE), rows(width * TILE);
    for (int64_t query = shared; query < length; query += TILE) {
      transpose(gather(a.q, start, head, query, TILE, a.scale).data(), TILE, width, q_columns.data());
      std::fill(columns.begin(), columns.end(), 0.f);
      float top[TILE], total[TILE] = {};
      std::fill_n(top, TILE, HIDDEN / 2);
      each_block(query, [&](int64_t key, int64_t keys) {
        for (int lane = 0; lane < TILE; lane += LANES) {
          Floats most = at(top + lane), sum{};
          for (int64_t j = 0; j < keys; j++) most = larger(most, at(scores + j * TILE + lane));
          for (int64_t j = 0; j < keys; j++) {
            Floats& score = at(scores + j * TILE + lane);
            sum += score = exponential(score - most);
          }
          Floats fade = exponential(at(top + lane) - most);
          at(top + lane) = most, at(total + lane) = at(total + lane) * fade + sum;
          for (int64_t d = 0; d < width; d++) at(&columns[d * TILE + lane]) *= fade;
        }
        multiply<true>(columns.data(), TILE, &v[key * width], 1, width, scores, TILE, padded(a.size, ROWS), keys);
      });
      transpose(columns.data(), width, TILE, rows.data());
      for (int64_t i = 0; i < std::min<int64_t>(TILE, length - query); i++) {
        write(a.out, start + query + i, head, a.size, 1 / total[i], &rows[i * width]);
        a.log_sums[(start + query + i) * a.heads + head] = top[i] + std::log(total[i]);
      }
    }
  }

  void backward() {
    Buffer grad_k(k.size()), grad_v(k.size()), grad_columns(width * TILE), grad_q(width * TILE);
    alignas(64) float grad_scores[KEYS * TILE];
    for (int64_t query = shared; query < length; query += TILE) {
      int64_t queries = std::min<int64_t>(TILE, length - query);
      Buffer q = gather(a.q, start, head, query, TILE, a.scale), grad = gather(a.grad_out, start, head, query, TILE, 1);
      Buffer out = gather(a.out, start, head, query, TILE, 1);
      float log_sum[TILE], mean[TILE] = {};
      std::fill_n(log_sum, TILE, -HIDDEN);
      for (int64_t i = 0; i < queries; i++) {
        log_sum[i] = a.log_sums[(start + query + i) * a.heads + head];
        Floats sum{};
        for (int64_t d = i * width; d < (i + 1) * width; d += LANES) sum += at(&grad[d]) * at(&out[d]);
        mean[i] = total_of(sum);
      }
      transpose(q.data(), TILE, width, q_columns.data());
      transpose(grad.data(), TILE, width, grad_columns.data());
      std::fill(grad_q.begin(), grad_q.end(), 0.f);
      each_block(query, [&](int64_t key, int64_t keys) {
        multiply<false>(grad_scores, TILE, &v[key * width], width, 1, grad_columns.data(), TILE, keys, a.size);
        for (int64_t i = 0; i < keys * TILE; i += LANES) {
          at(scores + i) = exponential(at(scores + i) - at(log_sum + i % TILE));
          at(grad_scores + i) = at(scores + i) * (at(grad_scores + i) - at(mean + i % TILE));
        }
        multiply<true>(grad_q.data(), TILE, &k[key * width], 1, width, grad_scores, TILE, padded(a.size, ROWS), keys);
        for (int64_t d = 0; d < width; d += TILE) {
          multiply<true>(&grad_v[key * width + d], width, scores, TILE, 1, &grad[d], width, keys, queries);
          multiply<true>(&grad_k[key * width + d], width, grad_scores, TILE, 1, &q[d], width, keys, queries);
        }
      });
      transpose(grad_q.data(), width, TILE, out.data());
      for (int64_t i = 0; i < queries; i++) write(a.grad_q, start + query + i, head, a.size, a.scale, &out[i * width]);
    }
    for (int64_t j = 0; j < length; j++) {
      write(a.grad_k, key_start + j, head, a.size, 1, &grad_k[j * width]);
      write(a.grad_v, key_start + j, head, a.size, 1, &grad_v[j * width]);
    }
  }
};

extern "C" void attention(const Attention* a, int threads) {
  std::vector<int64_t> key_starts(a->examples), starts(a->examples, -a->shared[0]);
  for (int64_t i = 1; i < a->examples; i++) {
    key_starts[i] = key_starts[i - 1] + a->lengths[i - 1];
    starts[i] = starts[i - 1] + a->lengths[i - 1] - a->shared[i];
  }
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t task = 0; task < a->examples * a->heads; task++) {
    const int64_t i = task / a->heads;
    Head head{*a, key_starts[i], starts[i], a->shared[i], a->lengths[i], task % a->heads};
    a->grad_out.data ? head.backward() : head.forward();
  }
}
