// A matrix of sparse rows (see backends/sparse.py), and the block of rows and columns that a block of threads owns.
#pragma once
#include "element.cuh"

struct Constants {
  int rows, columns, batch;
  bool csr, transposed, bias, relu;
  int vector, block_rows, lanes;
  DType dtype;
  bool clears;
};
constexpr Constants C = CONSTANTS;
using T = Element<C.dtype>;
constexpr unsigned BLOCK_COLUMNS = C.lanes * C.vector, DOWN = ceil_div(C.rows, C.block_rows);

// Blocks that run together read the same columns.
inline unsigned first_row() { return blockIdx.x % DOWN * C.block_rows; }
inline unsigned first_column() { return blockIdx.x / DOWN * BLOCK_COLUMNS; }

struct Span { unsigned begin, end; };

inline Span nonzeros(unsigned row, const int* starts, const int* lengths) {
  if constexpr (C.csr) return {unsigned(starts[row]), unsigned(starts[row + 1])};
  return {row, row + (row / C.batch < lengths[row % C.batch])};
}
