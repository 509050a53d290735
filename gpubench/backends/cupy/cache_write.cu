// Copies new keys and values, [token][head][feature], to their slots in the cache, [page][head][slot][feature].
// A thread owns `items` vectors of each, a block's width apart.
#include "element.cuh"

struct Constants { DType dtype; unsigned rows, heads, page, size, value_size; int vector, items; };
constexpr Constants C = CONSTANTS;
using T = Element<C.dtype>;
using Bytes = Vector<T, C.vector>;

template <unsigned SIZE> inline void copy(const T* __restrict__ source, const int* __restrict__ slots, T* __restrict__ cache) {
#pragma unroll
  for (int item = 0; item < C.items; item++) {
    const unsigned at = ((blockIdx.x * C.items + item) * THREADS + threadIdx.x) * C.vector, row = at / SIZE;
    if (row >= C.rows) continue;
    const unsigned slot = slots[row / C.heads], line = (slot / C.page * C.heads + row % C.heads) * C.page + slot % C.page;
    *reinterpret_cast<Bytes*>(cache + line * SIZE + at % SIZE) = *reinterpret_cast<const Bytes*>(source + at);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    cache_write(const T* __restrict__ k, const T* __restrict__ v, const int* __restrict__ slots, T* __restrict__ k_cache,
                T* __restrict__ v_cache) {
  copy<C.size>(k, slots, k_cache);
  if constexpr (C.value_size > 0) copy<C.value_size>(v, slots, v_cache);
}
