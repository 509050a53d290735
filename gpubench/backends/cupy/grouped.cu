// A depthwise or small-group convolution, in any pass (see backends/grouped.py). A block owns rows by columns of cells
// and some images, for each of its groups. It stages the patch that those read in shared memory, once. `lanes` threads
// share a group, and each takes `cells` cells of one column at a time, for `vector` images.
// A `flat` block has whole rows at a batch that aligns no vector. It moves them as runs, and its outputs via `band`.
#include "across.cuh"

struct Walk {
  int reads, writes, taps, stride, dilation, before;
  bool backward;
  constexpr int read_step() const { return backward ? 1 : stride; }
  constexpr int write_step() const { return backward ? stride : 1; }
  constexpr int reach(int tap) const { return tap * dilation - before; }
  constexpr int phase(int tap) const { return (reach(tap) % write_step() + write_step()) % write_step(); }
  constexpr int shift(int tap) const { return backward ? (phase(tap) - reach(tap)) / stride : reach(tap); }
  constexpr int first() const { return smaller(shift(0), shift(taps - 1)); }
  constexpr int patch(int cells) const { return (cells - 1) * read_step() + shift(0) + shift(taps - 1) - 2 * first() + 1; }
  constexpr int blocks(int cells) const { return ceil_div(ceil_div(writes, write_step()), cells); }
};

struct Constants {
  DType dtype;
  Walk down, across;
  int batch, groups, sources, targets, tap_step, source_step, target_step, group_step;
  bool coefficient, masked, bias, relu;
  int cells, rows, columns, images, lanes, fetched, vector;
  bool flat;
};
constexpr Constants C = CONSTANTS;
using T = Element<C.dtype>;

constexpr int GROUPS = THREADS / C.lanes, TAPS = C.down.taps * C.across.taps, V = C.vector;
constexpr int HEIGHT = C.down.patch(C.rows), WIDTH = C.across.patch(C.columns), PLANE = HEIGHT * WIDTH * C.images;
constexpr int DOWN = C.down.blocks(C.rows), ACROSS = C.across.blocks(C.columns), ALONG = ceil_div(C.batch, C.images);
constexpr int VECTORS = C.images / V, ITEMS = C.rows / C.cells * C.columns * VECTORS;
constexpr int HIGH = C.down.write_step(), WIDE = C.across.write_step();

// A cell's position, in the block or in the layer.
struct Cell { unsigned row, column, image; };

inline Cell item_cell(unsigned item) {
  return {item / (VECTORS * C.columns) * C.cells, item / VECTORS % C.columns, item % VECTORS * V};
}

template <int N> inline void load_masked(float* values, const T* data, const T* mask, unsigned at, bool valid, bool masked) {
  load_or<N>(values, data + at, valid, 0.f);
  if (!masked) return;
  float kept[N];
  load_or<N>(kept, mask + at, valid, 0.f);
#pragma unroll
  for (int i = 0; i < N; i++) values[i] = kept[i] > 0.f ? values[i] : 0.f;
}

// Calls move(offset, places) for each aligned 16 bytes that hold any of rows [top, top + ROWS) of a block's planes.
// An element's place is where(plane in the block, row in the band, offset in the row), or negative if it has none.
constexpr int RUN = 16 / sizeof(T);
template <int EACH, int IMAGE_ROWS, int LINE, int ROWS, class Where, class Move>
inline void each_run(unsigned group, int top, Where where, Move move) {
  constexpr int RUNS = DOWN == 1 ? 1 : GROUPS * EACH, PLANES = GROUPS * EACH / RUNS;  // whole planes are one run
  constexpr int MOST = ceil_div((DOWN == 1 ? PLANES * IMAGE_ROWS : ROWS) * LINE, RUN) + 1;
#pragma unroll 2
  for (unsigned i = threadIdx.x; i < RUNS * MOST; i += THREADS) {
    const unsigned own = i / MOST, plane = group * EACH + own, last = min(plane + PLANES, C.groups * EACH) - 1;
    const unsigned begin = (plane * IMAGE_ROWS + max(top, 0)) * LINE, end = (last * IMAGE_ROWS + min(top + ROWS, IMAGE_ROWS)) * LINE;
    const unsigned at = (begin / RUN + i % MOST) * RUN;
    if (at >= end || plane > last) continue;
    int places[RUN];
#pragma unroll
    for (int e = 0; e < RUN; e++) {
      const unsigned line = (at + e) / LINE, row = line % IMAGE_ROWS - top;
      const bool is_own = at + e >= begin && at + e < end && row < ROWS;
      places[e] = is_own ? where(line / IMAGE_ROWS - group * EACH, row, (at + e) % LINE) : -1;
    }
    move(at, places);
  }
}

template <int SIZE> inline void scatter(float* target, const int* places, const T* data, const T* mask, unsigned at, bool masked) {
  float values[RUN];
  if (SIZE % RUN == 0 || at + RUN <= SIZE) {
    load_masked<RUN>(values, data, mask, at, true, masked);
  } else {
#pragma unroll
    for (int e = 0; e < RUN; e++) load_masked<1>(values + e, data, mask, at + e, at + e < SIZE, masked);
  }
#pragma unroll
  for (int e = 0; e < RUN; e++)
    if (places[e] >= 0) target[places[e]] = values[e];
}

inline void stage_flat(float* patches, const T* __restrict__ source, const T* __restrict__ mask, unsigned group, Cell corner) {
  constexpr int LINE = C.across.reads * C.batch, LEFT = C.across.first() * C.batch;
  for (unsigned i = threadIdx.x; i < GROUPS * C.sources * PLANE; i += THREADS) patches[i] = 0.f;
  __syncthreads();
  each_run<C.sources, C.down.reads, LINE, HEIGHT>(
      group, corner.row * C.down.read_step() + C.down.first(),
      [](unsigned plane, unsigned row, unsigned at) {
        return at - LEFT < WIDTH * C.batch ? int(plane * PLANE + row * WIDTH * C.batch + at - LEFT) : -1;
      },
      [&](unsigned at, const int* places) {
        scatter<C.groups * C.sources * C.down.reads * LINE>(patches, places, source, mask, at, C.masked && !C.coefficient);
      });
}

constexpr int BAND_ROWS = C.rows * HIGH, BAND_LINE = C.across.writes * C.batch;

inline int band_at(unsigned plane, unsigned row, unsigned at) { return (plane * BAND_ROWS + row) * BAND_LINE + at; }

template <class Move> inline void each_band_run(unsigned group, Cell corner, Move move) {
  const auto where = [](unsigned plane, unsigned row, unsigned at) { return band_at(plane, row, at); };
  each_run<C.targets, C.down.writes, BAND_LINE, BAND_ROWS>(group, corner.row * HIGH, where, move);
}

inline void write_band(const float* band, T* out, unsigned group, Cell corner) {
  each_band_run(group, corner, [&](unsigned at, const int* places) {
    float values[RUN];
#pragma unroll
    for (int e = 0; e < RUN; e++) values[e] = band[max(places[e], 0)];
    if (places[0] >= 0 && places[RUN - 1] >= 0) return store<RUN>(out + at, values);
#pragma unroll
    for (int e = 0; e < RUN; e++)
      if (places[e] >= 0) narrow(out[at + e], values[e]);
  });
}

inline void stage(float* patches, const T* __restrict__ source, const T* __restrict__ mask, unsigned group, Cell corner) {
  constexpr int RUNS = C.images / C.fetched, TOTAL = GROUPS * C.sources * PLANE / C.fetched;
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < TOTAL; i += THREADS) {
    const unsigned image = corner.image + i % RUNS * C.fetched, plane = group * C.sources + i / (RUNS * WIDTH * HEIGHT);
    const unsigned w = corner.column * C.across.read_step() + C.across.first() + i / RUNS % WIDTH;
    const unsigned h = corner.row * C.down.read_step() + C.down.first() + i / (RUNS * WIDTH) % HEIGHT;
    const bool valid = h < C.down.reads && w < C.across.reads && image < C.batch && plane < C.groups * C.sources;
    float values[C.fetched];
    const unsigned at = ((plane * C.down.reads + h) * C.across.reads + w) * C.batch + image;
    load_masked<C.fetched>(values, source, mask, at, valid, C.masked && !C.coefficient);
    store<C.fetched>(patches + i * C.fetched, values);
  }
}

// Calls use(cell, tap row, tap column, values) for each of a thread's cells and taps. Loads that repeat are made once.
template <class Use> inline void each_term(const float* plane, Cell own, Use use) {
  constexpr Walk down = C.down, across = C.across;
  plane += (own.row * down.read_step() * WIDTH + own.column * across.read_step()) * C.images + own.image;
#pragma unroll
  for (int u = 0; u < across.taps; u++)
#pragma unroll
    for (int t = 0; t < down.taps; t++)
#pragma unroll
      for (int i = 0; i < C.cells; i++) {
        float values[V];
        const int row = i * down.read_step() + down.shift(t) - down.first();
        load<V>(values, plane + (row * WIDTH + across.shift(u) - across.first()) * C.images);
        use(i, t, u, values);
      }
}

inline unsigned written_at(unsigned plane, unsigned h, unsigned w, unsigned image) {
  return ((plane * C.down.writes + h) * C.across.writes + w) * C.batch + image;
}

inline void convolve(const float* patch, const float* weights, const T* bias, T* out, float* band, unsigned group,
                     Cell corner) {
  // Where a thread has the whole batch, a cell's phases across are neighbours in memory, and one store.
  constexpr int JOINED = V == C.batch && (WIDE == 2 || WIDE == 4) && C.across.writes % WIDE == 0 ? WIDE : 1;
  constexpr Walk down = C.down, across = C.across;
#pragma unroll 1
  for (unsigned number = threadIdx.x % C.lanes; number < C.targets * ITEMS; number += C.lanes) {
    const unsigned target = number / ITEMS, plane = group * C.targets + target;
    const Cell own = item_cell(number % ITEMS);
    float sums[C.cells * HIGH][WIDE * V] = {};
#pragma unroll 1
    for (int source = 0; source < C.sources; source++) {
      const float* w = weights + (source * C.targets + target) * TAPS;
      each_term(patch + source * PLANE, own, [&](int i, int t, int u, const float* values) {
#pragma unroll
        for (int v = 0; v < V; v++) {
          float& sum = sums[i * HIGH + down.phase(t)][across.phase(u) * V + v];
          sum = fmaf(values[v], w[t * across.taps + u], sum);
        }
      });
    }
    const float shift = C.bias ? widen(bias[plane]) : 0.f;
    const unsigned image = corner.image + own.image;
#pragma unroll
    for (int i = 0; i < C.cells * HIGH; i++) {
#pragma unroll
      for (int v = 0; v < WIDE * V; v++) {
        if (C.bias) sums[i][v] += shift;
        if (C.relu) sums[i][v] = rectify(sums[i][v]);
      }
#pragma unroll
      for (int phase = 0; phase < WIDE; phase += JOINED) {
        const unsigned h = (corner.row + own.row) * HIGH + i, w = (corner.column + own.column) * WIDE + phase;
        if (h >= down.writes || w >= across.writes || image >= C.batch) continue;
        if (C.flat)
          store<JOINED * V>(band + band_at(target, own.row * HIGH + i, w * C.batch + image), sums[i] + phase * V);
        else
          store<JOINED * V>(out + written_at(plane, h, w, image), sums[i] + phase * V);
      }
    }
  }
}

inline void correlate(const float* patch, const T* dy, const T* mask, const float* band, float* weights, float* db,
                      unsigned group, Cell corner) {
  const bool is_writer = threadIdx.x % C.lanes == 0 && group < C.groups;
#pragma unroll 1
  for (int pair = 0; pair < C.sources * C.targets; pair++) {
    const unsigned source = pair / C.targets, filter = group * C.targets + pair % C.targets;
    float sums[TAPS] = {}, total = 0.f;
#pragma unroll 1
    for (unsigned item = threadIdx.x % C.lanes; item < ITEMS && group < C.groups; item += C.lanes) {
      const Cell own = item_cell(item);
      float factors[C.cells][V];
#pragma unroll
      for (int i = 0; i < C.cells; i++) {
        const unsigned h = corner.row + own.row + i, w = corner.column + own.column, image = corner.image + own.image;
        const bool valid = h < C.down.writes && w < C.across.writes && image < C.batch;
        if (C.flat)
          load_or<V>(factors[i], band + band_at(pair % C.targets, own.row + i, w * C.batch + image), valid, 0.f);
        else
          load_masked<V>(factors[i], dy, mask, written_at(filter, h, w, image), valid, C.masked);
#pragma unroll
        for (int v = 0; v < V; v++) total += factors[i][v];
      }
      each_term(patch + source * PLANE, own, [&](int i, int t, int u, const float* values) {
#pragma unroll
        for (int v = 0; v < V; v++) sums[t * C.across.taps + u] = fmaf(values[v], factors[i][v], sums[t * C.across.taps + u]);
      });
    }
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) {
      const float sum = across<C.lanes>(sums[tap]);
      if (is_writer) weights[pair * TAPS + tap] = sum;
    }
    if (C.bias && source == 0) {
      total = across<C.lanes>(total);
      if (is_writer) db[filter] = total;
    }
  }
}

constexpr int WEIGHTS = C.sources * C.targets * TAPS;

// Calls move(offset in shared memory, offset in the tensor) for each of a block's weights, neighbouring groups together.
template <class Move> inline void each_weight(unsigned first, Move move) {
  for (unsigned i = threadIdx.x; i < GROUPS * WEIGHTS; i += THREADS) {
    const unsigned group = i % GROUPS, pair = i / GROUPS % (C.sources * C.targets), tap = i / (GROUPS * WEIGHTS / TAPS);
    const unsigned at = tap * C.tap_step + pair / C.targets * C.source_step + pair % C.targets * C.target_step;
    if (first + group < C.groups) move(group * WEIGHTS + pair * TAPS + tap, at + (first + group) * C.group_step);
  }
}

// `other` is w, or in the coefficient pass dy. There dw and db have a part for each of a group's blocks.
extern "C" __global__ void __launch_bounds__(THREADS)
    grouped(const T* __restrict__ source, const T* __restrict__ mask, const T* __restrict__ other,
            const T* __restrict__ bias, T* __restrict__ out, float* __restrict__ dw, float* __restrict__ db) {
  constexpr int PARTS = DOWN * ACROSS * ALONG, BAND = C.targets * BAND_ROWS * BAND_LINE;
  __shared__ __align__(16) float patches[GROUPS * C.sources * PLANE], bands[C.flat ? GROUPS * BAND : 1];
  __shared__ float weights[GROUPS * WEIGHTS];
  const unsigned part = blockIdx.x % PARTS, first = blockIdx.x / PARTS * GROUPS, own = threadIdx.x / C.lanes;
  const Cell corner = {part / (ALONG * ACROSS) * C.rows, part / ALONG % ACROSS * C.columns, part % ALONG * C.images};
  if constexpr (!C.coefficient) each_weight(first, [&](unsigned to, unsigned from) { weights[to] = widen(other[from]); });
  if constexpr (C.flat && C.coefficient)
    each_band_run(first, corner, [&](unsigned at, const int* places) {
      scatter<C.groups * C.targets * C.down.writes * BAND_LINE>(bands, places, other, mask, at, C.masked);
    });
  if constexpr (C.flat)
    stage_flat(patches, source, mask, first, corner);
  else
    stage(patches, source, mask, first, corner);
  __syncthreads();
  float *patch = patches + own * C.sources * PLANE, *band = bands + own * BAND;
  if constexpr (C.coefficient) {
    correlate(patch, other, mask, band, weights + own * WEIGHTS, db + part * C.groups * C.targets, first + own, corner);
    __syncthreads();
    each_weight(first, [&](unsigned from, unsigned to) { dw[part * C.groups * WEIGHTS + to] = weights[from]; });
  } else {
    if (first + own < C.groups) convolve(patch, weights + own * WEIGHTS, bias, out, band, first + own, corner);
    if constexpr (C.flat) {
      __syncthreads();
      write_band(bands, out, first, corner);
    }
  }
}
