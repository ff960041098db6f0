// RMSNorm and SwiGLU, each in one pass over memory. With `grad_out`, a call is the backward pass.
#include "vectors.h"

struct Layer {
  Rows x, other, out, grad_out, grad_x, grad_other;
  int64_t rows, size, block;
  float eps;
};

// `other` is the gain, whose gradient comes in one row for each block of rows.
extern "C" void rms_norm(const Layer* a, int threads) {
  const int64_t size = a->size, room = padded(size, LANES);
#pragma omp parallel num_threads(threads)
  {
    Buffer x(room), gain(room), grad(room), grad_gain(room);
    read(a->other, 0, 0, size, 1, gain.data());
#pragma omp for
    for (int64_t first = 0; first < a->rows; first += a->block) {
      std::fill(grad_gain.begin(), grad_gain.end(), 0.f);
      for (int64_t row = first; row < std::min(a->rows, first + a->block); row++) {
        read(a->x, row, 0, size, 1, x.data());
        Floats overlap{};
        const float scale = inverse_rms(x.data(), size, a->eps);
        if (!a->grad_out.data) {
          for (int64_t i = 0; i < size; i += LANES) at(&x[i]) *= at(&gain[i]);
          write(a->out, row, 0, size, scale, x.data());
          continue;
        }
        read(a->grad_out, row, 0, size, 1, grad.data());
        for (int64_t i = 0; i < size; i += LANES) {
          at(&grad_gain[i]) += at(&grad[i]) * (at(&x[i]) *= scale);
          overlap += (at(&grad[i]) *= at(&gain[i])) * at(&x[i]);
        }
        float mean = total_of(overlap) / size;
        for (int64_t i = 0; i < size; i += LANES) at(&grad[i]) -= mean * at(&x[i]);
        write(a->grad_x, row, 0, size, scale, grad.data());
      }
      if (a->grad_out.data) write(a->grad_other, first / a->block, 0, size, 1, grad_gain.data());
    }
  }
}

// silu(x) times `other`.
extern "C" void swiglu(const Layer* a, int threads) {
  const int64_t size = a->size, room = padded(size, LANES);
#pragma omp parallel num_threads(threads)
  {
    Buffer gate(room), up(room), grad(room);
#pragma omp for
    for (int64_t row = 0; row < a->rows; row++) {
      read(a->x, row, 0, size, 1, gate.data());
      read(a->other, row, 0, size, 1, up.data());
      if (a->grad_out.data) read(a->grad_out, row, 0, size, 1, grad.data());
      for (int64_t i = 0; i < size; i += LANES) {
        Floats sigmoid = sigmoid_of(at(&gate[i])), silu = at(&gate[i]) * sigmoid;
        if (a->grad_out.data) at(&gate[i]) = at(&grad[i]) * at(&up[i]) * (sigmoid + silu * (1 - sigmoid));
        at(&up[i]) = silu * at(a->grad_out.data ? &grad[i] : &up[i]);
      }
      if (a->grad_out.data) write(a->grad_x, row, 0, size, 1, gate.data());
      write(a->grad_out.data ? a->grad_other : a->out, row, 0, size, 1, up.data());
    }
  }
}
