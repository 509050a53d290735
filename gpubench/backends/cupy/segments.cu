// Batch norm and group norm. A segment is one channel's contiguous values, and `group` of them share a mean. A block
// owns one part of a segment, and a thread `items` vectors of that.
//
// Such a row is too long for one block, so there are two stages. The first leaves two sums for each part, as
// [image][part][channel]: its mean and squared deviations, or in a backward pass its shares of db and dw. The second
// combines its row's sums, and applies them.
#include "across.cuh"

struct Constants {
  DType dtype; unsigned length, channels, group; int vector, items; bool backward, applies, measures, sums_only, relu; float eps;
};
constexpr Constants C = CONSTANTS;
using T = Element<C.dtype>;
constexpr int N = C.vector;
constexpr unsigned PART = THREADS * N * C.items, PARTS = ceil_div(C.length, PART);
constexpr float ROW = float(C.length) * C.group;

inline unsigned sums_at(unsigned segment, unsigned part) {
  return (segment / C.channels * PARTS + part) * C.channels + segment % C.channels;
}
inline float size_of(unsigned part) { return min(PART, C.length - part * PART); }

// The sum of term(a part's place among the sums, its channel, its size) over a row's parts.
template <class Term> inline float over_the_row(unsigned row, Term term) {
  float total = 0.f;
  for (unsigned index = threadIdx.x; index < C.group * PARTS; index += THREADS) {
    const unsigned segment = row * C.group + index / PARTS;
    total += term(sums_at(segment, index % PARTS), segment % C.channels, size_of(index % PARTS));
  }
  return across<THREADS>(total) / ROW;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    segments(const T* __restrict__ x_data, const T* __restrict__ w, const T* __restrict__ b, const T* y_data,
             const T* __restrict__ dy_data, float* means, float* rstds, const T* __restrict__ running_mean,
             const T* __restrict__ running_variance, T* out, float* firsts, float* seconds) {
  const unsigned segment = blockIdx.x / PARTS, part = blockIdx.x % PARTS, row = segment / C.group, channel = segment % C.channels;
  auto each = [&](auto visit) {
#pragma unroll
    for (int item = 0; item < C.items; item++)
      if (const unsigned at = part * PART + (item * THREADS + threadIdx.x) * N; at < C.length) visit(item, segment * C.length + at);
  };
  float x[C.items][N] = {}, dy[C.items][N];
  each([&](int item, unsigned at) {
    if (!C.sums_only) load<N>(x[item], x_data + at);
    if (C.backward) load<N>(dy[item], dy_data + at);
    if (C.backward && C.relu) {
      float y[N];
      load<N>(y, y_data + at);
#pragma unroll
      for (int i = 0; i < N; i++) dy[item][i] = y[i] > 0.f ? dy[item][i] : 0.f;
    }
  });
  auto over_the_part = [&](auto term) {
    float total = 0.f;
    each([&](int item, unsigned) {
#pragma unroll
      for (int i = 0; i < N; i++) total += term(x[item][i], dy[item][i]);
    });
    return across<THREADS>(total);
  };

  float mean = 0.f, rstd = 0.f;
  if (!C.measures) mean = widen(running_mean[row]), rstd = rsqrtf(widen(running_variance[row]) + C.eps);
  else if (C.backward && !C.sums_only) mean = means[row], rstd = rstds[row];

  if constexpr (!C.applies) {
    const float first = over_the_part([](float x, float dy) { return C.backward ? dy : x; }) / (C.backward ? 1.f : size_of(part));
    const float second = over_the_part([&](float x, float dy) { return C.backward ? dy * (x - mean) * rstd : (x - first) * (x - first); });
    if (threadIdx.x == 0) firsts[sums_at(segment, part)] = first, seconds[sums_at(segment, part)] = second;
  } else {
    float offset = 0.f, slope = 0.f;
    if constexpr (C.measures && C.backward) {
      offset = rstd * over_the_row(row, [&](unsigned at, unsigned c, float) { return widen(w[c]) * firsts[at]; });
      slope = rstd * rstd * over_the_row(row, [&](unsigned at, unsigned c, float) { return widen(w[c]) * seconds[at]; });
    } else if constexpr (C.measures) {
      mean = over_the_row(row, [&](unsigned at, unsigned, float size) { return size * firsts[at]; });
      rstd = rsqrtf(C.eps + over_the_row(row, [&](unsigned at, unsigned, float size) {
                      return seconds[at] + size * (firsts[at] - mean) * (firsts[at] - mean);
                    }));
      if (threadIdx.x == 0 && part == 0 && segment % C.group == 0) means[row] = mean, rstds[row] = rstd;
    }
    const float scale = rstd * widen(w[channel]), bias = C.backward ? 0.f : widen(b[channel]);
    each([&](int item, unsigned at) {
#pragma unroll
      for (int i = 0; i < N; i++) {
        const float centred = x[item][i] - mean, y = centred * scale + bias;
        x[item][i] = C.backward ? dy[item][i] * scale - offset - centred * slope : C.relu ? rectify(y) : y;
      }
      store<N>(out + at, x[item]);
    });
  }
}
