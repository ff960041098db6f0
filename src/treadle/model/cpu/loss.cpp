// Cross-entropy, divergence from a teacher, and their gradient.
#include "vectors.h"

// Turns `values` into log-probabilities, and fills `probabilities`. Both are padded to whole vectors.
static void softmax(Buffer& values, int64_t size, Buffer& probabilities) {
  std::fill(values.begin() + size, values.end(), HIDDEN);
  Floats most = at(&values[0]);
  for (int64_t i = 0; i < size; i += LANES) most = larger(most, at(&values[i]));
  float top = largest_of(most);
  double total = 0;
  for (int64_t block = 0; block < size; block += 1024) {
    Floats sum{};
    for (int64_t i = block; i < std::min(size, block + 1024); i += LANES)
      sum += at(&probabilities[i]) = exponential(at(&values[i]) -= top);
    total += total_of(sum);
  }
  float log_total = std::log(total), share = 1 / total;
  for (int64_t i = 0; i < size; i += LANES) at(&values[i]) -= log_total, at(&probabilities[i]) *= share;
}

struct Loss {
  Rows logits, teacher;
  const int64_t* targets;
  float* terms;  // [rows, 2]: cross-entropy and divergence
  int64_t rows, size, with_gradient;
  float scale, weight, temperature;
};

// As `chunk_loss` in loss.py, while each row is in the cache. The gradient replaces the logits.
extern "C" void cross_entropy(const Loss* loss, int threads) {
  const int64_t size = loss->size, room = padded(size, LANES), taught = loss->teacher.data ? room : 0;
  const float weight = loss->weight, temperature = loss->temperature;
#pragma omp parallel num_threads(threads)
  {
    Buffer logs(room), given(room), log_wanted(taught), wanted(taught), softened(taught);
#pragma omp for
    for (int64_t row = 0; row < loss->rows; row++) {
      int64_t target = loss->targets[row];
      read(loss->logits, row, 0, size, loss->scale, logs.data());
      softmax(logs, size, given);
      float chosen = logs[target], divergence = 0;
      if (taught) {
        read(loss->teacher, row, 0, size, 1 / temperature, log_wanted.data());
        softmax(log_wanted, size, wanted);
        if (temperature != 1) {
          for (float& value : logs) value /= temperature;
          softmax(logs, size, softened);
        }
        Floats sum{};
        for (int64_t i = 0; i < size; i += LANES) {
          sum += at(&wanted[i]) * (at(&log_wanted[i]) - at(&logs[i]));
          Floats gap = at(temperature != 1 ? &softened[i] : &given[i]) - at(&wanted[i]);
          at(&given[i]) = (1 - weight) * at(&given[i]) + weight * temperature * gap;
        }
        divergence = total_of(sum);
      }
      given[target] = taught ? given[target] - (1 - weight) : std::expm1(chosen);
      loss->terms[2 * row] = -chosen, loss->terms[2 * row + 1] = temperature * temperature * divergence;
      if (loss->with_gradient) write(loss->logits, row, 0, size, loss->scale, given.data());
    }
  }
}
