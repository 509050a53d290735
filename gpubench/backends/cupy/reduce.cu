// Adds up the splits of a product in a fixed order, then applies its epilogue. A thread owns `vector` neighbouring
// elements. `parts` is [splits][rows][pitch], and a row of `row_length` elements shares a bias.
// With no splits it zeroes `out`.
#include "element.cuh"

struct Constants { DType dtype; int vector; bool bias, relu; };
constexpr Constants C = CONSTANTS;
using T = Element<C.dtype>;

extern "C" __global__ void __launch_bounds__(THREADS)
    reduce(const float* __restrict__ parts, const T* __restrict__ bias, T* __restrict__ out, unsigned size,
           unsigned splits, unsigned row_length, unsigned pitch) {
  const unsigned at = (blockIdx.x * THREADS + threadIdx.x) * C.vector;
  if (at >= size) return;
  const unsigned first = at / row_length * pitch + at % row_length, each = size / row_length * pitch;
  float sums[C.vector] = {};
#pragma unroll 8
  for (unsigned split = 0; split < splits; split++) {
    float part[C.vector];
    load<C.vector>(part, parts + (split * each + first));
#pragma unroll
    for (int i = 0; i < C.vector; i++) sums[i] += part[i];
  }
#pragma unroll
  for (int i = 0; i < C.vector; i++) {
    if (C.bias) sums[i] += widen(bias[at / row_length]);
    if (C.relu) sums[i] = rectify(sums[i]);
  }
  store<C.vector>(out + at, sums);
}
