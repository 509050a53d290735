// The tensor-core product. A block owns block_rows by block_columns of the output over one split of the depth; a warp
// owns worker_rows by worker_columns of that, as fragments of 16 by 16 with float32 sums. cp.async keeps several steps
// of depth in flight to shared memory, where each operand keeps the orientation that it has in global memory.
#include "mma.cuh"
#include "product.cuh"

constexpr int CHUNK = 16 / sizeof(In);  // elements in 16 bytes, the unit of ldmatrix
constexpr int MMA_DEPTH = 2 * CHUNK, SLICES = C.step / MMA_DEPTH;
static_assert(SLICES % 2 == 0);
constexpr int DOWN = C.worker_rows / 16, ACROSS = C.worker_columns / 16;

template <int BYTES> inline void copy_or_zero(In* target, const In* source, bool valid) {
  const unsigned address = __cvta_generic_to_shared(target), size = valid ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(size) : "memory");
  else if constexpr (BYTES >= 4)
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(source), "r"(size), "n"(BYTES) : "memory");
  else
    *target = valid ? *source : In{};
}

template <bool LEFT> struct Stager : Fetch<LEFT, C.step> {
  using Base = Fetch<LEFT, C.step>;
  using Base::ALONG_DEPTH, Base::EXTENT, Base::SLOTS, Base::VECTOR, Base::Base;
  // Mirrors geometry() in tensor.py.
  static constexpr int SIZE = C.step * (ALONG_DEPTH ? EXTENT : EXTENT + 8);

  // Eight lines must fall in different banks: short lines have their chunks permuted, and long ones are padded.
  static unsigned at(unsigned index, unsigned k) {
    constexpr int CHUNKS = C.step / CHUNK;
    if (!ALONG_DEPTH) return k * (EXTENT + 8) + index;
    return index * C.step + (k ^ (index / (8 / CHUNKS) % CHUNKS * CHUNK));
  }

  void fetch(const Block& block, unsigned k, const In* __restrict__ data, In* tile) const {
#pragma unroll
    for (int slot = 0; slot < SLOTS; slot++) {
      unsigned offset;
      const bool valid = this->locate(block, slot, k, offset) && k < block.end;
      if (Base::exists(slot))
        copy_or_zero<VECTOR * sizeof(In)>(tile + at(Base::index(slot), Base::depth(slot)), data + (valid ? offset : 0), valid);
    }
  }

  // Which half of a fragment's indices, and of its depth, a quarter holds. mma wants them in opposite orders for its
  // two operands, and in neighbouring registers.
  static unsigned index_half(unsigned quarter) { return LEFT ? quarter % 2 : quarter / 2; }
  static unsigned depth_half(unsigned quarter) { return LEFT ? quarter / 2 : quarter % 2; }

  static void read(unsigned (&parts)[4], const In* tile, unsigned index, unsigned k) {
    const unsigned lane = threadIdx.x % 32, down = index_half(lane / 8) * 8, deep = k + depth_half(lane / 8) * CHUNK;
    if constexpr (ALONG_DEPTH) {
      const unsigned address = __cvta_generic_to_shared(tile + index * C.step + at(down + lane % 8, deep));
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3]) : "r"(address) : "memory");
    } else if constexpr (sizeof(In) == 2) {
      const unsigned address = __cvta_generic_to_shared(tile + at(index + down, deep + lane % 8));
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(parts[0]), "=r"(parts[1]), "=r"(parts[2]), "=r"(parts[3]) : "r"(address) : "memory");
    } else {  // ldmatrix transposes only 16-bit elements
#pragma unroll
      for (int i = 0; i < 4; i++)
        parts[i] = __float_as_uint(widen(tile[at(index + index_half(i) * 8 + lane / 4, k + depth_half(i) * 4 + lane % 4)]));
    }
    if constexpr (C.dtype == DType::tf32) {
#pragma unroll
      for (int i = 0; i < 4; i++) parts[i] += 0x1000;  // mma truncates; half a unit first makes that rounding
    }
  }
};

using Left = Stager<true>;
using Right = Stager<false>;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_UNIT)
    tensor(const In* __restrict__ left_data, const In* __restrict__ right_data, const In* __restrict__ bias,
           Out* __restrict__ out, unsigned split_depth) {
  extern __shared__ __align__(128) In tiles[];
  constexpr int STAGE = Left::SIZE + Right::SIZE, WARPS_ACROSS = C.block_columns / C.worker_columns;
  const Block block(split_depth);
  const Left left(block);
  const Right right(block);
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const unsigned row = warp / WARPS_ACROSS * C.worker_rows, column = warp % WARPS_ACROSS * C.worker_columns;

  // Past the end it copies zeros. With no branch here, the addressing can be scheduled between the mma instructions.
  auto fetch = [&](unsigned k, unsigned stage) {
    left.fetch(block, k, left_data, tiles + stage * STAGE);
    right.fetch(block, k, right_data, tiles + stage * STAGE + Left::SIZE);
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  auto await_stage = [] {
    asm volatile("cp.async.wait_group %0;" ::"n"(C.stages - 2) : "memory");
    __syncthreads();
  };
  // Two sets of fragments: one is read while the other is multiplied, across the barrier too.
  unsigned a[2][DOWN][4], b[2][ACROSS][4];
  auto read = [&](int slice, unsigned stage) {
    const In* tile = tiles + stage * STAGE;
#pragma unroll
    for (int i = 0; i < DOWN; i++) Left::read(a[slice % 2][i], tile, row + 16 * i, slice * MMA_DEPTH);
#pragma unroll
    for (int j = 0; j < ACROSS; j++) Right::read(b[slice % 2][j], tile + Left::SIZE, column + 16 * j, slice * MMA_DEPTH);
  };

#pragma unroll
  for (int stage = 0; stage < C.stages - 1; stage++) fetch(block.begin + stage * C.step, stage);
  float results[DOWN][ACROSS][2][4] = {};
  unsigned stage = 0, vacant = C.stages - 1;
  await_stage();
  read(0, stage);
#pragma unroll 1
  for (unsigned k = block.begin; k < block.end; k += C.step) {
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
      if (slice == SLICES - 1) {
        await_stage();
        vacant = stage;
        stage = stage + 1 == C.stages ? 0 : stage + 1;
      }
      read((slice + 1) % SLICES, stage);
      if (slice == 0) fetch(k + (C.stages - 1) * C.step, vacant);
#pragma unroll
      for (int i = 0; i < DOWN; i++)
#pragma unroll
        for (int j = 0; j < ACROSS; j++) {
          multiply<C.dtype>(results[i][j][0], a[slice % 2][i], b[slice % 2][j][0], b[slice % 2][j][1]);
          multiply<C.dtype>(results[i][j][1], a[slice % 2][i], b[slice % 2][j][2], b[slice % 2][j][3]);
        }
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");

  // Where no vector of the output is aligned, a warp turns eight rows at a time in shared memory, and stores along them.
  constexpr int LINE = C.worker_columns + 8;
  if constexpr (C.out_access.vector == 1 && THREADS / 32 * 8 * LINE * sizeof(float) <= C.stages * STAGE * sizeof(In)) {
    float* lines = reinterpret_cast<float*>(tiles) + warp * 8 * LINE;
#pragma unroll
    for (int i = 0; i < 2 * DOWN; i++) {
      __syncthreads();
#pragma unroll
      for (int j = 0; j < 2 * ACROSS; j++)
        store<2>(lines + lane / 4 * LINE + 8 * j + lane % 4 * 2, results[i / 2][j / 2][j % 2] + i % 2 * 2);
      __syncthreads();
#pragma unroll 1
      for (unsigned j = lane; j < C.worker_columns; j += 32) {
        const Columns<1> columns(block, column + j);
#pragma unroll
        for (int r = 0; r < 8; r++) columns.write(block, row + 8 * i + r, lines + r * LINE + j, bias, out);
      }
    }
    return;
  }

  // A thread holds two columns of each half of a fragment. Neighbours swap, so that each stores four in a row.
  const bool odd = lane % 2;
#pragma unroll
  for (int j = 0; j < ACROSS; j++) {
    const Columns<4> columns(block, column + 16 * j + odd * 8 + lane / 2 % 2 * 4);
#pragma unroll
    for (int i = 0; i < 2 * DOWN; i++) {
      float values[4];
#pragma unroll
      for (int e = 0; e < 2; e++) {
        const float first = results[i / 2][j][0][i % 2 * 2 + e], second = results[i / 2][j][1][i % 2 * 2 + e];
        const float received = __shfl_xor_sync(~0u, odd ? first : second, 1);
        values[e] = odd ? received : first;
        values[2 + e] = odd ? second : received;
      }
      columns.write(block, row + 8 * i + lane / 4, values, bias, out);
    }
  }
}
