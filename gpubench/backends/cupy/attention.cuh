// What attention's kernels share. A block owns 16 rows a warp, and streams the other side's through shared memory.
//
// A query row is one step of one head. The heads that share keys take turns along the rows, so they share each read of
// them. A warp's sums are fragments of 16 by 8, in which a thread holds columns 2t and 2t + 1 of rows g and g + 8. In 16
// bits the products run on tensor cores; in float32 and tf32 the same fragments are filled by ordinary arithmetic.
#pragma once
#include "mma.cuh"

struct Constants {
  DType dtype; int size, padded, vector, heads, group, steps, keys, before, after; float scale; int step, stages, splits;
};
constexpr Constants C = CONSTANTS;
using T = Element<C.dtype>;
constexpr bool ON_TENSOR_CORES = sizeof(T) == 2;
constexpr int ROWS = C.steps * C.group, OWN = THREADS / 32 * 16;
constexpr int PITCH = C.padded + 16 / sizeof(T);  // so that eight rows fall in different banks
constexpr float LOG2E = 1.44269504f, EXPONENT = C.scale * LOG2E;
constexpr float HIDDEN = -1e30f;  // the score of a key that a row does not see

template <int COLUMNS> using Fragments = float[COLUMNS / 8][4];

inline int lane() { return threadIdx.x % 32; }
// Within the block's rows, and a fragment's columns.
inline int own_row(int half) { return threadIdx.x / 32 * 16 + lane() / 4 + 8 * half; }
inline int own_column(int fragment, int i) { return 8 * fragment + lane() % 4 * 2 + i % 2; }

// A row's place among all steps of all heads. `head` counts the keys' heads through the batch.
inline unsigned query_at(int head, int row) { return (head * C.group + row % C.group) * C.steps + row / C.group; }
inline int position(int row) { return row / C.group + C.keys - C.steps; }
inline int first_key(int row) { return max(position(row) - C.before, 0); }
inline int end_key(int row) { return min(position(row) + C.after + 1, C.keys); }
inline bool sees(int row, int key) { return row < ROWS && key >= first_key(row) && key < end_key(row); }
inline bool all_see(int row, int rows, int key, int keys) { return sees(row, key + keys - 1) && sees(row + rows - 1, key); }

// Starts copying COUNT query rows or keys from `first` on. Zeros stand for what lies past the last or the head's size.
template <int COUNT, bool QUERIES> inline void fetch(T* tile, const T* __restrict__ source, int head, int first) {
  constexpr int CHUNKS = C.padded / C.vector, BYTES = C.vector * sizeof(T);
#pragma unroll 4
  for (int index = threadIdx.x; index < COUNT * CHUNKS; index += THREADS) {
    const int row = first + index / CHUNKS, column = index % CHUNKS * C.vector;
    const bool valid = row < (QUERIES ? ROWS : C.keys) && column < C.size;
    const T* from = source + (valid ? (QUERIES ? query_at(head, row) : head * C.keys + row) * C.size + column : 0);
    T* to = tile + index / CHUNKS * PITCH + column;
    using Chunk = Vector<T, C.vector>;
    const unsigned address = __cvta_generic_to_shared(to), size = valid ? BYTES : 0;
    if constexpr (__CUDA_ARCH__ < 800 || BYTES < 4)
      *reinterpret_cast<Chunk*>(to) = valid ? *reinterpret_cast<const Chunk*>(from) : Chunk{};
    else if constexpr (BYTES == 16)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
    else
      asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(size), "n"(BYTES) : "memory");
  }
}

// Calls visit(its start, its rows of `first`, its rows of `second`) for each step from `begin` to `end`.
template <bool QUERIES, class Visit>
inline void stream(T* tiles, const T* first, const T* second, int head, int begin, int end, Visit visit) {
  constexpr int TILE = C.step * PITCH;
  auto start = [&](int at, int stage) {
    if (at < end) {
      fetch<C.step, QUERIES>(tiles + 2 * stage * TILE, first, head, at);
      fetch<C.step, QUERIES>(tiles + (2 * stage + 1) * TILE, second, head, at);
    }
  };
  auto await = [] {
    if constexpr (__CUDA_ARCH__ >= 800) asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
  };
  start(begin, 0);
  int stage = 0;
#pragma unroll 1
  for (int at = begin; at < end; at += C.step, stage ^= C.stages - 1) {
    await();
    if (C.stages == 2) start(at + C.step, stage ^ 1);
    visit(at, tiles + 2 * stage * TILE, tiles + (2 * stage + 1) * TILE);
    if (C.stages == 1) __syncthreads(), start(at + C.step, 0);
  }
  if (begin >= end) await();  // the block's own rows may be on their way
}

template <bool TRANSPOSED> inline void read_fragments(unsigned (&parts)[4], const T* row) {
  const unsigned address = __cvta_generic_to_shared(row);
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3]) : "r"(address) : "memory");
}

// Adds the dot product of each of the warp's rows of `own` with each of a step's.
template <class Value> inline void add_dots(Fragments<C.step>& sums, const Value* own, const Value* streamed) {
  if constexpr (ON_TENSOR_CORES) {
#pragma unroll
    for (int k = 0; k < C.padded; k += 16) {
      unsigned a[4], b[4];
      read_fragments<false>(a, own + (threadIdx.x / 32 * 16 + lane() % 16) * PITCH + k + lane() / 16 * 8);
#pragma unroll
      for (int n = 0; n < C.step / 16; n++) {
        read_fragments<false>(b, streamed + (16 * n + lane() / 16 * 8 + lane() % 8) * PITCH + k + lane() / 8 % 2 * 8);
        multiply<C.dtype>(sums[2 * n], a, b[0], b[1]), multiply<C.dtype>(sums[2 * n + 1], a, b[2], b[3]);
      }
    }
  } else {
#pragma unroll 2
    for (int k = 0; k < C.size; k += 4) {
      float upper[4], lower[4], other[4];
      load<4>(upper, own + own_row(0) * PITCH + k), load<4>(lower, own + own_row(1) * PITCH + k);
#pragma unroll
      for (int n = 0; n < C.step / 4; n++) {
        load<4>(other, streamed + own_column(n / 2, n) * PITCH + k);
#pragma unroll
        for (int i = 0; i < 4; i++) sums[n / 2][n % 2] += upper[i] * other[i], sums[n / 2][2 + n % 2] += lower[i] * other[i];
      }
    }
  }
}

// Adds weights times WIDTH columns of a step's rows.
template <int WIDTH, class Value>
inline void add_weighted(Fragments<WIDTH>& sums, const Fragments<C.step>& weights, const Value* streamed) {
  if constexpr (ON_TENSOR_CORES) {
#pragma unroll
    for (int k = 0; k < C.step / 16; k++) {
      unsigned a[4], b[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float low = weights[2 * k + i / 2][i % 2 * 2], high = weights[2 * k + i / 2][i % 2 * 2 + 1];
        if (C.dtype == DType::float16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(a[i]) : "f"(high), "f"(low));
        else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(a[i]) : "f"(high), "f"(low));
      }
#pragma unroll
      for (int n = 0; n < WIDTH / 16; n++) {
        read_fragments<true>(b, streamed + (16 * k + lane() % 16) * PITCH + 16 * n + lane() / 16 * 8);
        multiply<C.dtype>(sums[2 * n], a, b[0], b[1]), multiply<C.dtype>(sums[2 * n + 1], a, b[2], b[3]);
      }
    }
  } else {
#pragma unroll 1
    for (int holder = 0; holder < 4; holder++)
#pragma unroll
      for (int k = 0; k < C.step / 4; k++) {
        const float upper = __shfl_sync(~0u, weights[k / 2][k % 2], holder, 4);
        const float lower = __shfl_sync(~0u, weights[k / 2][2 + k % 2], holder, 4);
#pragma unroll
        for (int n = 0; n < WIDTH / 8; n++) {
          float pair[2];
          load<2>(pair, streamed + (k / 2 * 8 + 2 * holder + k % 2) * PITCH + own_column(n, 0));
#pragma unroll
          for (int i = 0; i < 2; i++) sums[n][i] += upper * pair[i], sums[n][2 + i] += lower * pair[i];
        }
      }
  }
}

// Calls visit(a value, the half of the rows that it is in, its column) for each that the thread holds.
template <int COLUMNS, class Visit> inline void each(Fragments<COLUMNS>& values, Visit visit) {
#pragma unroll
  for (int n = 0; n < COLUMNS / 8; n++)
#pragma unroll
    for (int i = 0; i < 4; i++) visit(values[n][i], i / 2, own_column(n, i));
}

// Over the four threads that share a row.
inline float row_sum(float value) {
  value += __shfl_xor_sync(~0u, value, 1);
  return value + __shfl_xor_sync(~0u, value, 2);
}

template <int WIDTH, class Out> inline void write_row(Out* row, const Fragments<WIDTH>& sums, int half, float scale, int first = 0) {
  constexpr int PIECE = C.size % 2 || C.splits > 1 ? 1 : 2;
#pragma unroll
  for (int n = 0; n < WIDTH / 8; n++) {
    const float pair[2] = {sums[n][2 * half] * scale, sums[n][2 * half + 1] * scale};
#pragma unroll
    for (int i = 0; i < 2; i += PIECE)
      if (const int column = first + own_column(n, i); column < C.size) store<PIECE>(row + column, pair + i);
  }
}
