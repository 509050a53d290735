// A sum or a maximum across LANES neighbouring threads, which each get it. The whole block must call it together.
#pragma once
#include "element.cuh"

template <int LANES, bool MAXIMUM = false> inline float across(float value) {
  auto combined = [](float a, float b) { return MAXIMUM ? fmaxf(a, b) : a + b; };
#pragma unroll
  for (int distance = smaller(LANES, 32) / 2; distance; distance /= 2)
    value = combined(value, __shfl_xor_sync(~0u, value, distance));
  if constexpr (LANES > 32) {
    __shared__ float warps[THREADS / 32];
    __syncthreads();  // the last call's readers are done
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    const float* own = warps + threadIdx.x / LANES * (LANES / 32);
    value = own[0];
#pragma unroll
    for (int warp = 1; warp < LANES / 32; warp++) value = combined(value, own[warp]);
  }
  return value;
}
