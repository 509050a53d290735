// Reads a kernel's buffers where they lie, so that a check moves a few numbers to the host rather than the tensors.
// A thread takes every (grid size)-th element, and a block of THREADS writes one pair of numbers.

using Word = unsigned long long;
constexpr int THREADS = 256;

template <typename T, typename Combine>
__device__ T over_block(T value, T* shared, Combine combine) {
  shared[threadIdx.x] = value;
  for (int half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) shared[threadIdx.x] = combine(shared[threadIdx.x], shared[threadIdx.x + half]);
  }
  __syncthreads();
  return shared[0];
}

// SplitMix64's finaliser: each bit of the input changes about half of the output's.
__device__ Word mixed(Word value) {
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9ull;
  value = (value ^ value >> 27) * 0x94D049BB133111EBull;
  return value ^ value >> 31;
}

// Two sums of each word mixed with its place. `bytes` is aligned to a word.
extern "C" __global__ void digest(const unsigned char* bytes, Word size, Word* sums) {
  __shared__ Word shared[2][THREADS];
  Word first = 0, second = 0;
  for (Word at = Word(blockIdx.x) * THREADS + threadIdx.x; 8 * at < size; at += Word(gridDim.x) * THREADS) {
    Word word = 0;
    if (8 * at + 8 <= size) {
      word = reinterpret_cast<const Word*>(bytes)[at];
    } else {
      for (Word byte = 8 * at; byte < size; ++byte) word = word << 8 | bytes[byte];
    }
    const Word once = mixed(word + mixed(at + 0x9E3779B97F4A7C15ull));
    first += once;
    second += mixed(once ^ at);
  }
  const auto add = [](Word a, Word b) { return a + b; };
  first = over_block(first, shared[0], add);
  second = over_block(second, shared[1], add);
  if (threadIdx.x == 0) sums[2 * blockIdx.x] = first, sums[2 * blockIdx.x + 1] = second;
}

// In the order of _FORMATS in cuda.py.
enum Format { FLOAT32, FLOAT16, BFLOAT16 };

__device__ float element(const void* values, Word at, int format) {
  if (format == FLOAT32) return static_cast<const float*>(values)[at];
  const unsigned short bits = static_cast<const unsigned short*>(values)[at];
  if (format == BFLOAT16) return __uint_as_float(unsigned(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// The largest error over its magnitude, and the sum of their squares, as measure/check.py defines them.
extern "C" __global__ void score(const void* got, int format, const double* expected, const float* magnitudes,
                                 Word count, double roundoff, double underflow, double* scores) {
  __shared__ double shared[2][THREADS];
  const double infinity = __longlong_as_double(0x7FF0000000000000ll);
  double worst = 0, squares = 0;
  for (Word at = Word(blockIdx.x) * THREADS + threadIdx.x; at < count; at += Word(gridDim.x) * THREADS) {
    const double value = element(got, at, format), wanted = expected[at];
    if (value == wanted) continue;
    const double excess = fabs(value - wanted) - roundoff * fabs(wanted) - underflow;
    if (excess <= 0) continue;
    const double error = excess / (magnitudes[at] + 1e-30);
    worst = error >= 0 ? fmax(worst, error) : infinity;  // a NaN fails the comparison
    squares += error * error;
  }
  worst = over_block(worst, shared[0], [](double a, double b) { return fmax(a, b); });
  squares = over_block(squares, shared[1], [](double a, double b) { return a + b; });
  if (threadIdx.x == 0) scores[2 * blockIdx.x] = worst, scores[2 * blockIdx.x + 1] = squares;
}
