// Attention's forward pass, with an online softmax. A block owns query rows, and streams one split of the keys that they
// see. With several splits it leaves a float32 result for each, which attention_merge.cu combines.
#include "attention.cuh"

using Out = Choose<(C.splits > 1), float, T>::type;

extern "C" __global__ void __launch_bounds__(THREADS)
    attention(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v, float* __restrict__ lse,
              Out* __restrict__ y) {
  extern __shared__ __align__(16) T queries[];
  // The last rows of a causal head see the most keys, so they start first.
  const int head = blockIdx.x % C.heads, first = (ceil_div(ROWS, OWN) - 1 - blockIdx.x / C.heads) * OWN;
  const int rows = min(OWN, ROWS - first), seen = end_key(first + rows - 1) - first_key(first);
  const int each_split = ceil_div(seen, C.step * C.splits) * C.step, begin = first_key(first) + blockIdx.y * each_split;
  const int end = min(begin + each_split, first_key(first) + seen);
  fetch<OWN, true>(queries, q, head, first);

  Fragments<C.padded> results = {};
  float peaks[2] = {HIDDEN / 2, HIDDEN / 2}, sums[2] = {};
  stream<false>(queries + OWN * PITCH, k, v, head, begin, end, [&](int key, const T* keys, const T* values) {
    if (threadIdx.x / 32 * 16 >= rows) return;  // this warp only helps to fetch
    Fragments<C.step> scores = {};
    add_dots(scores, queries, keys);
    if (!all_see(first, rows, key, C.step))
      each<C.step>(scores, [&](float& score, int half, int column) { score = sees(first + own_row(half), key + column) ? score : HIDDEN; });
    float highest[2] = {peaks[0], peaks[1]}, shrink[2];
    each<C.step>(scores, [&](float& score, int half, int) { highest[half] = fmaxf(highest[half], score); });
#pragma unroll
    for (int half = 0; half < 2; half++) {
      highest[half] = fmaxf(highest[half], __shfl_xor_sync(~0u, highest[half], 1));
      highest[half] = fmaxf(highest[half], __shfl_xor_sync(~0u, highest[half], 2));
      shrink[half] = exp2f((peaks[half] - highest[half]) * EXPONENT);
      peaks[half] = highest[half], sums[half] *= shrink[half];
    }
    each<C.step>(scores, [&](float& score, int half, int) { sums[half] += score = exp2f((score - peaks[half]) * EXPONENT); });
    each<C.padded>(results, [&](float& result, int half, int) { result *= shrink[half]; });
    add_weighted<C.padded>(results, scores, values);
  });

#pragma unroll
  for (int half = 0; half < 2; half++) {
    const float sum = row_sum(sums[half]);  // zero where the row sees none of this split
    if (own_row(half) >= rows) continue;
    const unsigned at = blockIdx.y * (C.heads * ROWS) + query_at(head, first + own_row(half));
    if (lane() % 4 == 0) lse[at] = sum == 0.f ? HIDDEN : peaks[half] * C.scale + logf(sum);
    write_row<C.padded>(y + at * C.size, results, half, sum == 0.f ? 0.f : 1.f / sum);
  }
}
