// A product with few rows (see backends/thin.py). A block owns EXTENT indices of the wide side over one split of the
// depth, and reads that part of the wide operand once, straight into registers. A thread sums `owned` of those indices
// against every row of the thin operand, which is staged in shared memory, over one of `slices` slices of the depth.
#include "element.cuh"

struct Strides { int problem, index, depth; };
struct Constants {
  DType dtype, out_dtype;
  int few, many, depth;
  Strides thin, wide, out;
  int out_size;
  bool along_depth, masked, bias, relu;
  int owned, run, slices, chunk;
  bool by_index;
  int thin_vector;
};
constexpr Constants C = CONSTANTS;
using In = Element<C.dtype>;
using Out = Element<C.out_dtype>;

constexpr int COLUMNS = THREADS / C.slices, EXTENT = COLUMNS * C.owned, BLOCKS = ceil_div(C.many, EXTENT);
constexpr int PITCH = C.chunk + 4, LINE = EXTENT + 1;  // both keep neighbouring rows in different banks

inline void stage(float* staged, const In* __restrict__ thin, const In* __restrict__ mask, unsigned start, unsigned end) {
  constexpr int V = C.thin_vector;
#pragma unroll 2
  for (unsigned i = threadIdx.x * V; i < C.few * C.chunk; i += THREADS * V) {
    const unsigned row = C.by_index ? i % C.few : i / C.chunk, k = C.by_index ? i / C.few : i % C.chunk;
    const unsigned at = row * C.thin.index + (start + k) * C.thin.depth;
    float values[V], kept[V];
    load_or<V>(values, thin + at, start + k < end, 0.f);
    if (C.masked) load_or<V>(kept, mask + at, start + k < end, 0.f);
#pragma unroll
    for (int v = 0; v < V; v++) {
      if (C.masked) values[v] = kept[v] > 0.f ? values[v] : 0.f;
      if (C.by_index) staged[(row + v) * PITCH + k] = values[v];
    }
    if (!C.by_index) store<V>(staged + row * PITCH + k, values);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    thin(const In* __restrict__ thin, const In* __restrict__ mask, const In* __restrict__ wide,
         const In* __restrict__ bias, Out* __restrict__ out, unsigned split_depth) {
  __shared__ __align__(16) float staged[C.few * (PITCH > LINE ? PITCH : LINE)];
  __shared__ float parts[C.slices * LINE];
  const unsigned problem = blockIdx.x / BLOCKS, first = blockIdx.x % BLOCKS * EXTENT;
  const unsigned begin = blockIdx.y * split_depth, end = min(begin + split_depth, unsigned(C.depth));
  // Neighbouring threads read neighbouring memory, whichever way that runs.
  const unsigned slice = C.along_depth ? threadIdx.x % C.slices : threadIdx.x / COLUMNS;
  const unsigned column = C.along_depth ? threadIdx.x / C.slices : threadIdx.x % COLUMNS;
  auto owned = [&](int j) { return C.along_depth ? column + j * COLUMNS : column * C.owned + j; };
  wide += problem * C.wide.problem + first * C.wide.index;

  float sums[C.few][C.owned] = {};
#pragma unroll 1
  for (unsigned start = begin; start < end; start += C.chunk) {
    __syncthreads();
    stage(staged, thin + problem * C.thin.problem, mask + problem * C.thin.problem, start, end);
    __syncthreads();
#pragma unroll 2
    for (unsigned k = slice * C.run; k < min(C.chunk, end - start); k += C.slices * C.run) {
      float values[C.owned * C.run];
      if constexpr (C.along_depth) {
#pragma unroll
        for (int j = 0; j < C.owned; j++)
          load_or<C.run>(values + j * C.run, wide + (owned(j) * C.wide.index + start + k), first + owned(j) < C.many, 0.f);
      } else {
#pragma unroll
        for (int r = 0; r < C.run; r++)
          load_or<C.owned>(values + r * C.owned, wide + (owned(0) + (start + k + r) * C.wide.depth),
                           first + owned(0) < C.many && start + k + r < end, 0.f);
      }
#pragma unroll
      for (int row = 0; row < C.few; row++) {
        float factors[C.run];
        load<C.run>(factors, staged + row * PITCH + k);
#pragma unroll
        for (int r = 0; r < C.run; r++)
#pragma unroll
          for (int j = 0; j < C.owned; j++)
            sums[row][j] = fmaf(factors[r], values[C.along_depth ? j * C.run + r : r * C.owned + j], sums[row][j]);
      }
    }
  }

  // The slices are added up a row at a time, and the results written in the order in which they lie in memory.
#pragma unroll
  for (int row = 0; row < C.few; row++) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < C.owned; j++) parts[slice * LINE + owned(j)] = sums[row][j];
    __syncthreads();
    for (unsigned i = threadIdx.x; i < EXTENT; i += THREADS) {
      float total = parts[i];
#pragma unroll
      for (int other = 1; other < C.slices; other++) total += parts[other * LINE + i];
      staged[row * LINE + i] = total;
    }
  }
  __syncthreads();
  out += blockIdx.y * C.out_size + problem * C.out.problem;
  for (unsigned i = threadIdx.x; i < C.few * EXTENT; i += THREADS) {
    const unsigned row = C.out.index == 1 ? i / EXTENT : i % C.few, j = C.out.index == 1 ? i % EXTENT : i / C.few;
    if (first + j >= C.many) continue;
    const float value = C.bias ? staged[row * LINE + j] + widen(bias[first + j]) : staged[row * LINE + j];
    narrow(out[row * C.out.depth + (first + j) * C.out.index], C.relu ? rectify(value) : value);
  }
}
