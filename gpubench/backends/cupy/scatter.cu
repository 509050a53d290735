// The gradient of w, [feature][column], for the features present and no others; dy and y are [column][row]. A thread
// owns one column of block_rows rows. One launch clears what the next adds to.
#include "sparse.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    scatter(const int* __restrict__ starts, const int* __restrict__ indices, const float* __restrict__ values,
            const int* __restrict__ lengths, const T* __restrict__ dy, const T* __restrict__ y,
            float* __restrict__ dw, float* __restrict__ db) {
  const unsigned column = first_column() + threadIdx.x, end = min(first_row() + C.block_rows, C.rows);
  if (column >= C.columns) return;
  float total = 0.f;
  for (unsigned row = first_row(); row < end; row++) {
    const unsigned at = column * C.rows + row;
    const float slope = C.clears || (C.relu && !(widen(y[at]) > 0.f)) ? 0.f : widen(dy[at]);
    const Span span = nonzeros(row, starts, lengths);
    total += slope;
#pragma unroll 4
    for (unsigned j = span.begin; j < span.end; j++) {
      float* target = dw + (indices[j] * unsigned(C.columns) + column);
      if (C.clears) *target = 0.f;
      else atomicAdd(target, C.csr ? values[j] * slope : slope);
    }
  }
  if (C.bias && !C.clears) atomicAdd(db + column, total);
  if (C.bias && C.clears && first_row() == 0) db[column] = 0.f;
}
