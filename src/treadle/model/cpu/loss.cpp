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
  float* terms;  // [rows, 3]: the mixed loss, the cross-entropy and the divergence
  int64_t rows, size, with_gradient;
  float scale, weight, temperature;
};

// All of it is done while a row is in the cache. The gradient replaces the logits.
extern "C" void cross_entropy(const Loss* loss, int threads) {
  const int64_t size = loss->size, room = padded(size, LANES), teacher_room = loss->teacher.data ? room : 0;
  const float weight = loss->weight, temperature = loss->temperature;
#pragma omp parallel num_threads(threads)
  {
    Buffer logprobs(room), probs(room);
    Buffer teacher_logprobs(teacher_room), teacher_probs(teacher_room), softened(teacher_room);
#pragma omp for
    for (int64_t row = 0; row < loss->rows; row++) {
      int64_t target = loss->targets[row];
      read(loss->logits, row, 0, size, loss->scale, logprobs.data());
      softmax(logprobs, size, probs);
      float chosen = logprobs[target], divergence = 0;
      if (teacher_room) {
        read(loss->teacher, row, 0, size, 1 / temperature, teacher_logprobs.data());
        softmax(teacher_logprobs, size, teacher_probs);
        if (temperature != 1) {
          for (float& value : logprobs) value /= temperature;
          softmax(logprobs, size, softened);
        }
        Floats sum{};
        for (int64_t i = 0; i < size; i += LANES) {
          sum += at(&teacher_probs[i]) * (at(&teacher_logprobs[i]) - at(&logprobs[i]));
          Floats gap = at(temperature != 1 ? &softened[i] : &probs[i]) - at(&teacher_probs[i]);
          at(&probs[i]) = (1 - weight) * at(&probs[i]) + weight * temperature * gap;
        }
        divergence = total_of(sum);
      }
      probs[target] = teacher_room ? probs[target] - (1 - weight) : std::expm1(chosen);
      float* terms = loss->terms + 3 * row;
      terms[1] = -chosen, terms[2] = temperature * temperature * divergence;
      terms[0] = (1 - weight) * terms[1] + weight * terms[2];
      if (loss->with_gradient) write(loss->logits, row, 0, size, loss->scale, probs.data());
    }
  }
}
