// The first half of attention's backward pass: dq. A block owns query rows, and streams the keys that they see. It also
// leaves each row's dy . y, the mean of its shares' gradients, for attention_keys.cu.
//
// Both halves work out the scores again. That costs two products more than one kernel would, but needs no atomics.
#include "attention.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_queries(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v, const T* __restrict__ y,
                      const float* __restrict__ lse, const T* __restrict__ dy, float* __restrict__ saved_means,
                      T* __restrict__ dq) {
  extern __shared__ __align__(16) T queries[];
  T* arriving = queries + OWN * PITCH;
  const int head = blockIdx.x % C.heads, first = (ceil_div(ROWS, OWN) - 1 - blockIdx.x / C.heads) * OWN;
  const int rows = min(OWN, ROWS - first);
  fetch<OWN, true>(queries, q, head, first), fetch<OWN, true>(arriving, dy, head, first);

  float offsets[2], means[2] = {};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const unsigned at = query_at(head, first + min(own_row(half), rows - 1));
    for (int column = lane() % 4 * C.vector; column < C.size; column += 4 * C.vector) {
      float outputs[C.vector], gradients[C.vector];
      load<C.vector>(outputs, y + at * C.size + column), load<C.vector>(gradients, dy + at * C.size + column);
#pragma unroll
      for (int i = 0; i < C.vector; i++) means[half] += outputs[i] * gradients[i];
    }
    means[half] = row_sum(means[half]), offsets[half] = -lse[at] * LOG2E;
    if (own_row(half) < rows && lane() % 4 == 0) saved_means[at] = means[half];
  }

  Fragments<C.padded> results = {};
  const int begin = first_key(first), end = end_key(first + rows - 1);
  stream<false>(arriving + OWN * PITCH, k, v, head, begin, end, [&](int key, const T* keys, const T* values) {
    if (threadIdx.x / 32 * 16 >= rows) return;
    Fragments<C.step> scores = {}, slopes = {};
    add_dots(scores, queries, keys), add_dots(slopes, arriving, values);
    if (rows < OWN || !all_see(first, rows, key, C.step))
      each<C.step>(scores, [&](float& score, int half, int column) { score = sees(first + own_row(half), key + column) ? score : HIDDEN; });
#pragma unroll
    for (int n = 0; n < C.step / 8; n++)
#pragma unroll
      for (int i = 0; i < 4; i++) slopes[n][i] = exp2f(scores[n][i] * EXPONENT + offsets[i / 2]) * (slopes[n][i] - means[i / 2]);
    add_weighted<C.padded>(results, slopes, keys);
  });

#pragma unroll
  for (int half = 0; half < 2; half++)
    if (own_row(half) < rows) write_row<C.padded>(dq + query_at(head, first + own_row(half)) * C.size, results, half, C.scale);
}
