// Sparse rows times dense w, [feature][column]. A thread owns `vector` columns of one row, and reads along w's rows
// with its neighbours. A transposed output goes through shared memory, so that it too is written in whole sectors.
#include "sparse.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    gather(const int* __restrict__ starts, const int* __restrict__ indices, const float* __restrict__ values,
           const int* __restrict__ lengths, const T* __restrict__ w, const T* __restrict__ bias,
           T* __restrict__ y) {
  const unsigned down = threadIdx.x / C.lanes, across = threadIdx.x % C.lanes * C.vector;
  const unsigned row = first_row() + down, column = first_column() + across;
  float sums[C.vector] = {};
  if (row < C.rows && column < C.columns) {
    if (C.bias) load<C.vector>(sums, bias + column);
    const Span span = nonzeros(row, starts, lengths);
#pragma unroll 8
    for (unsigned j = span.begin; j < span.end; j++) {
      float part[C.vector];
      load<C.vector>(part, w + (indices[j] * unsigned(C.columns) + column));
#pragma unroll
      for (int v = 0; v < C.vector; v++) sums[v] = fmaf(C.csr ? values[j] : 1.f, part[v], sums[v]);
    }
    if (!C.transposed) store<C.vector>(y + (row * C.columns + column), sums);
  }
  if constexpr (C.transposed) {
    __shared__ float tile[C.block_rows][BLOCK_COLUMNS + 1];
#pragma unroll
    for (int v = 0; v < C.vector; v++) tile[down][across + v] = C.relu ? rectify(sums[v]) : sums[v];
    __syncthreads();
#pragma unroll
    for (int v = 0; v < C.vector; v++) {
      const unsigned i = threadIdx.x % C.block_rows, j = threadIdx.x / C.block_rows + v * C.lanes;
      if (first_row() + i < C.rows && first_column() + j < C.columns)
        narrow(y[(first_column() + j) * C.rows + first_row() + i], tile[i][j]);
    }
  }
}
