// Sums [rows][columns] down its columns, in a fixed order. A block owns a few columns of the first array or the second.
struct Constants { int columns; };
constexpr Constants C = CONSTANTS;

extern "C" __global__ void __launch_bounds__(THREADS)
    columns(const float* __restrict__ first, const float* __restrict__ second, float* first_sums, float* second_sums,
            unsigned rows, unsigned width) {
  constexpr int SLICES = THREADS / C.columns;
  __shared__ float sums[THREADS];
  const unsigned column = blockIdx.x * C.columns + threadIdx.x % C.columns;
  const float* parts = blockIdx.y ? second : first;
  float sum = 0.f;
#pragma unroll 8
  for (unsigned row = threadIdx.x / C.columns; row < (column < width ? rows : 0); row += SLICES) sum += parts[row * width + column];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= C.columns || column >= width) return;
  for (int slice = 1; slice < SLICES; slice++) sum += sums[slice * C.columns + threadIdx.x];
  (blockIdx.y ? second_sums : first_sums)[column] = sum;
}
