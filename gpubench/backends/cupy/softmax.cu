// Each frame's normaliser, and for softmax_loss its loss. A block owns `lanes` frames; a thread owns every SLICES-th
// class of one of them.
#include "loss.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    softmax(const T* __restrict__ x, const int* __restrict__ lengths, const int* __restrict__ labels,
            float* __restrict__ normaliser, T* __restrict__ y) {
  constexpr unsigned SLICES = THREADS / C.lanes;
  __shared__ float peaks[SLICES][C.lanes], sums[SLICES][C.lanes];
  const unsigned lane = threadIdx.x % C.lanes, slice = threadIdx.x / C.lanes, frame = blockIdx.x * C.lanes + lane;
  const bool live = frame < FRAMES && is_live(frame, lengths);
  const unsigned classes = live ? C.classes : 0;
  float peak = -3e38f, sum = 0.f;
#pragma unroll 8
  for (unsigned c = slice; c < classes; c += SLICES) peak = fmaxf(peak, widen(x[c * FRAMES + frame]));
#pragma unroll 8
  for (unsigned c = slice; c < classes; c += SLICES) sum += expf(widen(x[c * FRAMES + frame]) - peak);
  peaks[slice][lane] = peak;
  sums[slice][lane] = sum;
  __syncthreads();
  if (slice || frame >= FRAMES) return;
  sum = 0.f;
  for (int part = 0; part < SLICES; part++) peak = fmaxf(peak, peaks[part][lane]);
  for (int part = 0; part < SLICES; part++) sum += sums[part][lane] * expf(peaks[part][lane] - peak);
  const float total = peak + logf(sum);
  normaliser[frame] = live ? total : 0.f;
  if (!C.width) narrow(y[frame], live ? total - widen(x[labels[frame] * FRAMES + frame]) : 0.f);
}
