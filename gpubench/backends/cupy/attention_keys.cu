// The second half of attention's backward pass: dk and dv. A block owns keys, and streams the query rows that see them,
// of all the heads that share them. A wide head's columns are cut in two, to fit the registers.
#include "attention.cuh"

constexpr int WIDTH = C.padded > 128 ? C.padded / 2 : C.padded;

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_keys(const T* __restrict__ q, const T* __restrict__ k, const T* __restrict__ v, const float* __restrict__ lse,
                   const T* __restrict__ dy, const float* __restrict__ means, T* __restrict__ dk, T* __restrict__ dv) {
  extern __shared__ __align__(16) T keys[];
  T* values = keys + OWN * PITCH;
  const int head = blockIdx.x % C.heads, first = blockIdx.x / C.heads * OWN, count = min(OWN, C.keys - first);
  const int first_column = blockIdx.y * WIDTH, shift = C.keys - C.steps;
  fetch<OWN, false>(keys, k, head, first), fetch<OWN, false>(values, v, head, first);

  Fragments<WIDTH> key_sums = {}, value_sums = {};
  const int begin = max(first - C.after - shift, 0) * C.group;
  const int end = max(min(first + count + C.before - shift, C.steps), 0) * C.group;
  stream<true>(values + OWN * PITCH, q, dy, head, begin, end, [&](int row, const T* queries, const T* arriving) {
    if (threadIdx.x / 32 * 16 >= count) return;
    Fragments<C.step> shares = {}, slopes = {};
    add_dots(shares, keys, queries), add_dots(slopes, values, arriving);
    if (!all_see(row, C.step, first, OWN))
      each<C.step>(shares, [&](float& score, int half, int column) { score = sees(row + column, first + own_row(half)) ? score : HIDDEN; });
#pragma unroll
    for (int n = 0; n < C.step / 4; n++) {
      const unsigned at = query_at(head, min(row + own_column(n / 2, n), ROWS - 1));
      const float offset = -lse[at] * LOG2E, mean = means[at];
#pragma unroll
      for (int i = n % 2; i < 4; i += 2) {
        shares[n / 2][i] = exp2f(shares[n / 2][i] * EXPONENT + offset);
        slopes[n / 2][i] = shares[n / 2][i] * (slopes[n / 2][i] - mean);
      }
    }
    add_weighted<WIDTH>(value_sums, shares, arriving + first_column);
    add_weighted<WIDTH>(key_sums, slopes, queries + first_column);
  });

#pragma unroll
  for (int half = 0; half < 2; half++) {
    if (own_row(half) >= count) continue;
    const unsigned start = (head * C.keys + first + own_row(half)) * C.size;
    write_row<WIDTH>(dk + start, key_sums, half, C.scale, first_column);
    write_row<WIDTH>(dv + start, value_sums, half, 1.f, first_column);
  }
}
