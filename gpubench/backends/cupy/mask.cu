// Prepares dy for the tensor-core product: writes it with the ReLU mask applied, and sums it for the bias gradient.
// dy is [rows][length]. A block owns a chunk of one row, and writes its sum to sums[chunk][row].
#include "element.cuh"

struct Constants { DType dtype; int vector; bool masked, sums, copies; };
constexpr Constants C = CONSTANTS;
using T = Element<C.dtype>;
constexpr int LOADS = 8;  // a thread; mirrors masking.py

extern "C" __global__ void __launch_bounds__(THREADS)
    mask(const T* __restrict__ dy, const T* __restrict__ y, T* __restrict__ masked, float* __restrict__ sums,
         unsigned rows, unsigned length) {
  const unsigned row = blockIdx.x % rows, chunk = blockIdx.x / rows;
  float total = 0.f;
#pragma unroll
  for (int turn = 0; turn < LOADS; turn++) {
    const unsigned within = ((chunk * LOADS + turn) * THREADS + threadIdx.x) * C.vector, at = row * length + within;
    float values[C.vector], outputs[C.vector];
    load_or<C.vector>(values, dy + at, within < length, 0.f);
    if (C.masked) load_or<C.vector>(outputs, y + at, within < length, 0.f);
#pragma unroll
    for (int i = 0; i < C.vector; i++) {
      if (C.masked) values[i] = outputs[i] > 0.f ? values[i] : 0.f;
      total += values[i];
    }
    if (C.copies && within < length) store<C.vector>(masked + at, values);
  }
  if constexpr (C.sums) {
    __shared__ float totals[THREADS / 32];
    for (int distance = 16; distance; distance /= 2) total += __shfl_xor_sync(~0u, total, distance);
    if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = total;
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int warp = 1; warp < THREADS / 32; warp++) total += totals[warp];
      sums[blockIdx.x] = total;
    }
  }
}
