// The gradient of either loss: the softmax, less the label or CTC's occupancy, [position][frame]. A block owns `lanes`
// frames; a thread owns every SLICES-th class of one of them.
#include "loss.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    softmax_gradient(const T* __restrict__ x, const int* __restrict__ lengths, const int* __restrict__ labels,
                     const int* __restrict__ label_lengths, const float* __restrict__ normaliser,
                     const float* __restrict__ occupancy, const T* __restrict__ dy, T* __restrict__ dx) {
  constexpr unsigned SLICES = THREADS / C.lanes;
  const unsigned slice = threadIdx.x / C.lanes, frame = blockIdx.x * C.lanes + threadIdx.x % C.lanes;
  if (frame >= FRAMES) return;
  const unsigned sequence = frame % C.batch, count = C.width ? label_lengths[sequence] : 0;
  // The occupancy sums to 1 where the loss depends on the frame.
  const float certain = C.width ? occupancy[C.width * FRAMES + frame] : is_live(frame, lengths);
  float total = certain;
  for (unsigned i = 0; i < count && total <= 0.5f; i++) total += occupancy[i * FRAMES + frame];
  const bool live = total > 0.5f;
  const float scale = widen(dy[C.width ? sequence : frame]), shift = normaliser[frame];
  const unsigned target = C.width ? BLANK : labels[frame];
#pragma unroll 8
  for (unsigned c = slice; c < C.classes; c += SLICES)
    narrow(dx[c * FRAMES + frame],
           live ? scale * (expf(widen(x[c * FRAMES + frame]) - shift) - (c == target ? certain : 0.f)) : 0.f);
  for (unsigned i = 0; i < count && live; i++) {
    const unsigned c = labels[sequence * C.width + i];
    T& own = dx[c * FRAMES + frame];
    if (c % SLICES == slice) narrow(own, widen(own) - scale * occupancy[i * FRAMES + frame]);
  }
}
