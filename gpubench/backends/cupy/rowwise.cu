// Layer norm, RMS norm and softmax over contiguous rows. `lanes` threads share a row, and a thread owns every
// lanes-th vector of it. They stay in registers if they fit, so that each byte is read once.
//
// In a norm's backward pass a block takes row after row, and leaves its shares of dw and db for columns.cu to add.
#include "across.cuh"

struct Constants {
  DType dtype; bool softmax, centred, bias, backward; float eps; unsigned rows, length; int vector, lanes;
  bool kept, residual;
};
constexpr Constants C = CONSTANTS;
using T = Element<C.dtype>;
constexpr int N = C.vector, ITEMS = ceil_div(C.length, N * C.lanes), SLOTS = C.kept ? ITEMS : 1, ROWS = THREADS / C.lanes;

// Calls visit(the registers' slot, the place in the row) for each of this thread's vectors.
template <class Visit> inline void each(bool exists, Visit visit) {
#pragma unroll(C.kept ? ITEMS : 2)
  for (int item = 0; item < ITEMS; item++) {
    const unsigned at = (item * C.lanes + threadIdx.x % C.lanes) * N;
    if (exists && at < C.length) visit(C.kept ? item : 0, at);
  }
}

#define LANES_OF_A_VECTOR _Pragma("unroll") for (int i = 0; i < N; i++)

// With a residual, the row is the sum of the two, in float32.
struct Row {
  const T *data, *residual;
  float values[SLOTS][N];

  Row(const T* start, bool exists, const T* added = nullptr) : data(start), residual(added) {
    if (C.kept) each(exists, [&](int slot, unsigned at) { read(values[slot], at); });
  }
  void read(float* x, unsigned place) const {
    load<N>(x, data + place);
    if constexpr (C.residual) {
      float added[N];
      load<N>(added, residual + place);
      LANES_OF_A_VECTOR x[i] += added[i];
    }
  }
  float* at(int slot, unsigned place) {
    if (!C.kept) read(values[0], place);
    return values[slot];
  }
  template <class Term> float sum(bool exists, Term term) {
    float total = 0.f;
    each(exists, [&](int slot, unsigned place) {
      const float* x = at(slot, place);
      LANES_OF_A_VECTOR total += term(x[i]);
    });
    return across<C.lanes>(total);
  }
};

inline void softmax(Row& row, bool exists, T* y) {
  float peak = -3e38f;
  each(exists, [&](int slot, unsigned at) {
    const float* x = row.at(slot, at);
    LANES_OF_A_VECTOR peak = fmaxf(peak, x[i]);
  });
  peak = across<C.lanes, true>(peak);
  const float scale = 1.f / row.sum(exists, [&](float x) { return __expf(x - peak); });
  each(exists, [&](int slot, unsigned at) {
    float* x = row.at(slot, at);
    LANES_OF_A_VECTOR x[i] = __expf(x[i] - peak) * scale;
    store<N>(y + at, x);
  });
}

inline void softmax_gradient(Row& shares, Row& arriving, bool exists, T* dx) {
  float mean = 0.f;
  each(exists, [&](int slot, unsigned at) {
    const float *y = shares.at(slot, at), *dy = arriving.at(slot, at);
    LANES_OF_A_VECTOR mean += y[i] * dy[i];
  });
  mean = across<C.lanes>(mean);
  each(exists, [&](int slot, unsigned at) {
    float *y = shares.at(slot, at), *dy = arriving.at(slot, at);
    LANES_OF_A_VECTOR dy[i] = y[i] * (dy[i] - mean);
    store<N>(dx + at, dy);
  });
}

inline void normalise(Row& row, bool exists, const T* w, const T* b, float* saved_mean, float* saved_rstd, T* y, T* sum) {
  const float mean = C.centred ? row.sum(exists, [](float x) { return x; }) / C.length : 0.f;
  const float rstd = rsqrtf(row.sum(exists, [&](float x) { return (x - mean) * (x - mean); }) / C.length + C.eps);
  if (exists && threadIdx.x % C.lanes == 0) {
    if (C.centred) *saved_mean = mean;
    *saved_rstd = rstd;
  }
  each(exists, [&](int slot, unsigned at) {
    float *x = row.at(slot, at), weights[N], biases[N] = {};
    load<N>(weights, w + at);
    if (C.bias) load<N>(biases, b + at);
    if (C.residual) store<N>(sum + at, x);
    LANES_OF_A_VECTOR x[i] = (x[i] - mean) * rstd * weights[i] + biases[i];
    store<N>(y + at, x);
  });
}

// One thread's columns of dw or db, summed over its rows: in registers, or else in their place in memory.
struct Share {
  float *data, sums[SLOTS][N] = {};

  void flush() const { each(true, [&](int slot, unsigned at) { store<N>(data + at, sums[slot]); }); }
  void add(int slot, unsigned at, const float* terms) {
    if (!C.kept) load<N>(sums[0], data + at);
    LANES_OF_A_VECTOR sums[slot][i] += terms[i];
    if (!C.kept) store<N>(data + at, sums[0]);
  }
};

inline void norm_gradient(Row& row, Row& arriving, bool exists, const T* w, float mean, float rstd, T* dx, Share& dw, Share& db) {
  float offset = 0.f, slope = 0.f;
  each(exists, [&](int slot, unsigned at) {
    const float *x = row.at(slot, at), *dy = arriving.at(slot, at);
    float weights[N], terms[N];
    load<N>(weights, w + at);
    LANES_OF_A_VECTOR {
      terms[i] = dy[i] * (x[i] - mean) * rstd;
      offset += dy[i] * weights[i], slope += terms[i] * weights[i];
    }
    dw.add(slot, at, terms);
    if (C.bias) db.add(slot, at, dy);
  });
  offset = C.centred ? across<C.lanes>(offset) / C.length : 0.f;
  slope = across<C.lanes>(slope) * rstd / C.length;
  each(exists, [&](int slot, unsigned at) {
    float *x = row.at(slot, at), *dy = arriving.at(slot, at), weights[N];
    load<N>(weights, w + at);
    LANES_OF_A_VECTOR dy[i] = (dy[i] * weights[i] - offset - (x[i] - mean) * slope) * rstd;
    store<N>(dx + at, dy);
  });
}

// `source` is x, or for softmax's gradient y.
extern "C" __global__ void __launch_bounds__(THREADS)
    rowwise(const T* __restrict__ source, const T* __restrict__ w, const T* __restrict__ b, const T* __restrict__ dy,
            float* __restrict__ mean, float* __restrict__ rstd, T* __restrict__ out, float* __restrict__ dw_shares,
            float* __restrict__ db_shares, const T* __restrict__ residual, T* __restrict__ sum) {
  constexpr bool SUMS = C.backward && !C.softmax;
  const unsigned own = threadIdx.x / C.lanes, share = (blockIdx.x * ROWS + own) * C.length;
  Share dw{dw_shares + share}, db{db_shares + share};
  auto flush = [&] {
    dw.flush();
    if (C.bias) db.flush();
  };
  if (SUMS && !C.kept) flush();
#pragma unroll 1
  for (unsigned first = blockIdx.x * ROWS; first < C.rows; first += gridDim.x * ROWS) {
    const bool exists = first + own < C.rows;
    const unsigned number = exists ? first + own : 0, start = number * C.length;
    Row row(source + start, exists, residual + start);
    if constexpr (C.backward) {
      Row arriving(dy + start, exists);
      if constexpr (C.softmax) softmax_gradient(row, arriving, exists, out + start);
      else norm_gradient(row, arriving, exists, w, C.centred ? mean[number] : 0.f, rstd[number], out + start, dw, db);
    } else if constexpr (C.softmax) {
      softmax(row, exists, out + start);
    } else {
      normalise(row, exists, w, b, mean + number, rstd + number, out + start, sum + start);
    }
  }
  if (SUMS && C.kept) flush();
}
