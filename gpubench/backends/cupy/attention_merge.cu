// Combines the splits of attention's keys, each weighted by its share of the softmax. A thread owns one element of y.
#include "attention.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_merge(const float* __restrict__ split_lse, const float* __restrict__ split_y, float* __restrict__ lse,
                    T* __restrict__ y) {
  constexpr unsigned ALL_ROWS = C.heads * ROWS;
  const unsigned at = blockIdx.x * THREADS + threadIdx.x, row = at / C.size;
  if (row >= ALL_ROWS) return;
  float peak = HIDDEN, sum = 0.f, result = 0.f;
  for (int split = 0; split < C.splits; split++) peak = fmaxf(peak, split_lse[split * ALL_ROWS + row]);
  for (int split = 0; split < C.splits; split++) {
    const float share = expf(split_lse[split * ALL_ROWS + row] - peak);
    sum += share, result += share * split_y[split * ALL_ROWS * C.size + at];
  }
  narrow(y[at], result / sum);
  if (at % C.size == 0) lse[row] = peak + logf(sum);
}
