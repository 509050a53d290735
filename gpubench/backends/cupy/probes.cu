// Writes and checks the data of the health probes. A thread takes every (grid size)-th element.
// `faults` is how many were wrong, and the least of their places.

using Word = unsigned long long;

__device__ unsigned pattern(Word place, unsigned key) { return unsigned(place * 0x9E3779B97F4A7C15ull >> 32) ^ key; }

__device__ void report(Word* faults, Word place) {
  atomicAdd(faults, 1);
  atomicMin(faults + 1, place);
}

// `first` is the place of memory[0], in words, so that no two parts of the memory hold the same.
extern "C" __global__ void write_pattern(uint4* memory, Word vectors, Word first, unsigned key) {
  for (Word i = Word(blockIdx.x) * blockDim.x + threadIdx.x; i < vectors; i += Word(gridDim.x) * blockDim.x) {
    const Word at = first + 4 * i;
    memory[i] = {pattern(at, key), pattern(at + 1, key), pattern(at + 2, key), pattern(at + 3, key)};
  }
}

extern "C" __global__ void check_pattern(const uint4* memory, Word vectors, Word first, unsigned key, Word* faults) {
  for (Word i = Word(blockIdx.x) * blockDim.x + threadIdx.x; i < vectors; i += Word(gridDim.x) * blockDim.x) {
    const uint4 vector = memory[i];
    const unsigned words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int j = 0; j < 4; j++)
      if (words[j] != pattern(first + 4 * i + j, key)) report(faults, first + 4 * i + j);
  }
}

// Compares square results, a row a block, with their periodic table, and leaves NaNs for the next launch to replace.
// Elements are their bits. A zero may have either sign.
template <class T>
__device__ void check_rows(T* results, const T* table, unsigned side, unsigned down, unsigned across, Word* faults) {
  const T* expected = table + blockIdx.x % side % down * across;
  for (unsigned column = threadIdx.x; column < side; column += blockDim.x) {
    const Word at = Word(blockIdx.x) * side + column;
    const T got = results[at], wanted = expected[column % across];
    if (got != wanted && T((got | wanted) << 1)) report(faults, at);
    results[at] = T(~0u);
  }
}

extern "C" __global__ void check_2(unsigned short* y, const unsigned short* table, unsigned side, unsigned down, unsigned across, Word* faults) {
  check_rows(y, table, side, down, across, faults);
}

extern "C" __global__ void check_4(unsigned* y, const unsigned* table, unsigned side, unsigned down, unsigned across, Word* faults) {
  check_rows(y, table, side, down, across, faults);
}
