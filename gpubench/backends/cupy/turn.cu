// Copies an activation from [channel][position] to [position][channel], and applies a ReLU's mask if it has one.
// A block owns 32 channels by 64 positions, which cross in shared memory so that both sides are coalesced.
#include "element.cuh"

struct Constants { DType dtype; int channels, positions; bool masked; };
constexpr Constants C = CONSTANTS;
using T = Element<C.dtype>;
constexpr int CHANNELS = 32, POSITIONS = 64;  // mirrors turning.py

extern "C" __global__ void __launch_bounds__(THREADS)
    turn(const T* __restrict__ source, const T* __restrict__ mask, T* __restrict__ target) {
  __shared__ float tile[CHANNELS][POSITIONS + 1];
  constexpr int ACROSS = ceil_div(C.channels, CHANNELS);
  const unsigned channel = blockIdx.x % ACROSS * CHANNELS, position = blockIdx.x / ACROSS * POSITIONS;
#pragma unroll
  for (int turn = 0; turn < CHANNELS * POSITIONS / THREADS; turn++) {
    const unsigned i = turn * THREADS + threadIdx.x, c = i / POSITIONS, p = i % POSITIONS;
    const unsigned at = (channel + c) * C.positions + position + p;
    if (channel + c >= C.channels || position + p >= C.positions) continue;
    const float value = widen(source[at]);
    tile[c][p] = !C.masked || widen(mask[at]) > 0.f ? value : 0.f;
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < CHANNELS * POSITIONS / THREADS; turn++) {
    const unsigned i = turn * THREADS + threadIdx.x, c = i % CHANNELS, p = i / CHANNELS;
    if (channel + c < C.channels && position + p < C.positions)
      narrow(target[(position + p) * C.channels + channel + c], tile[c][p]);
  }
}
