// Activations, sums, products and rotations. A thread owns `items` vectors, a block's width apart, and has all of their
// loads in flight at once. Where an op has pairs, an item is a vector from each half.
#include "element.cuh"

struct Constants { int kind; bool backward; unsigned size, run; bool gated; unsigned runs_a_step; int vector, items; DType dtype; };
constexpr Constants C = CONSTANTS;
using T = Element<C.dtype>;
// Mirrors FUNCTIONS in ops/activation.py, and then backends/rows.py.
enum Kind { RELU, RELU6, GELU, GELU_TANH, SILU, SIGMOID, TANH, HARDSWISH, ADD, MULTIPLY, ROTATE };

struct Point { float value, slope; };

inline Point activate(float x) {
  if (C.kind == RELU) return {rectify(x), float(x > 0.f)};
  if (C.kind == RELU6) return {x > 6.f ? 6.f : rectify(x), float(x > 0.f && x < 6.f)};
  if (C.kind == TANH) {
    const float value = tanhf(x);
    return {value, 1.f - value * value};
  }
  float share, rise;  // the others are x times a share of it
  if (C.kind == GELU) {
    share = 0.5f + 0.5f * erff(0.707106781f * x), rise = 0.398942280f * __expf(-0.5f * x * x);
  } else if (C.kind == HARDSWISH) {
    share = fminf(fmaxf(x * (1.f / 6) + 0.5f, 0.f), 1.f), rise = fabsf(x) < 3.f ? 1.f / 6 : 0.f;
  } else {
    constexpr float SCALE = C.kind == GELU_TANH ? 1.59576912f : 1.f, CUBE = C.kind == GELU_TANH ? 0.0713548163f : 0.f;
    share = __fdividef(1.f, 1.f + __expf(fminf(-x * (SCALE + CUBE * x * x), 80.f)));
    rise = share * (1.f - share) * (SCALE + 3.f * CUBE * x * x);
  }
  return C.kind == SIGMOID ? Point{share, rise} : Point{x * share, share + x * rise};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    elementwise(const T* __restrict__ x, const T* __restrict__ w, const T* __restrict__ dy, const T* __restrict__ sin,
                T* __restrict__ out, T* __restrict__ dw) {
  constexpr int N = C.vector;
#pragma unroll
  for (int item = 0; item < C.items; item++) {
    const unsigned at = ((blockIdx.x * C.items + item) * THREADS + threadIdx.x) * N;
    if (at >= C.size) return;
    float first[N], second[N], arriving[N];
    if constexpr (C.kind == ROTATE) {
      const unsigned run = at / C.run, start = at + run * C.run, table = run / C.runs_a_step * C.run + at % C.run;
      float cosines[N], sines[N];
      load<N>(first, (C.backward ? dy : x) + start), load<N>(second, (C.backward ? dy : x) + start + C.run);
      load<N>(cosines, w + table), load<N>(sines, sin + table);
#pragma unroll
      for (int i = 0; i < N; i++) {
        const float a = first[i], b = second[i], sine = C.backward ? -sines[i] : sines[i];
        first[i] = a * cosines[i] - b * sine, second[i] = b * cosines[i] + a * sine;
      }
      store<N>(out + start, first), store<N>(out + start + C.run, second);
    } else if constexpr (C.kind == ADD && C.backward) {
      load<N>(first, dy + at), store<N>(out + at, first);
    } else {
      constexpr bool HAS_TWO = C.gated || C.kind >= ADD;
      load<N>(first, x + at);
      if (HAS_TWO) load<N>(second, C.gated ? x + C.size + at : w + at);
      if (C.backward) load<N>(arriving, dy + at);
#pragma unroll
      for (int i = 0; i < N; i++) {
        const Point point = C.kind >= ADD ? Point{first[i], 1.f} : activate(first[i]);
        const float other = HAS_TWO ? second[i] : 1.f;
        first[i] = C.backward ? arriving[i] * other * point.slope : C.kind == ADD ? point.value + other : point.value * other;
        if (C.backward) second[i] = arriving[i] * point.value;
      }
      store<N>(out + at, first);
      if (C.backward && HAS_TWO) store<N>(C.gated ? out + C.size + at : dw + at, second);
    }
  }
}
