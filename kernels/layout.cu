// Kernels that only move data: packing operand B of a product, and copies.
#include "scalar.cuh"

struct PackParams {
  // The first element of each matrix, of any float type.
  DeviceView matrices;
  float* output;
  // The rows come as [rows / taps, taps], and go as [taps, rows / taps].
  Divisor taps, row_tiles, column_tiles;
  u32 dtype, rows, rows_per_tap, columns, pitch;
  i32 row_stride, column_stride;
};

constexpr u32 SIDE = 32;

INLINE void fill_tile(const PackParams& p, u32 dtype, i32 start, u32 first_row, u32 first_column,
                      float (*tile)[SIDE + 1]) {
#pragma unroll
  for (u32 pass = 0; pass < SIDE * SIDE / THREADS; pass++) {
    u32 lane = threadIdx.x % SIDE, line = threadIdx.x / SIDE + pass * (THREADS / SIDE);
    u32 i = p.row_stride == 1 ? lane : line, j = p.row_stride == 1 ? line : lane;
    i32 row = first_row + i, column = first_column + j;
    float x = 0;
    if (row < (i32)p.rows && column < (i32)p.columns) {
      i32 offset = start + row * p.row_stride + column * p.column_stride;
      x = float_of(load_word(p.matrices.start, dtype, offset));
    }
    tile[i][j] = x;
  }
}

// Goes through a tile in shared memory, so that a transpose's reads and writes are both coalesced.
KERNEL(pack, THREADS, 4)(const PackParams p) {
  __shared__ float tile[SIDE][SIDE + 1];
  u32 matrix = blockIdx.x;
  u32 first_column = divmod(matrix, p.column_tiles) * SIDE;
  u32 first_row = divmod(matrix, p.row_tiles) * SIDE;
  u32 lane = threadIdx.x % SIDE;
  i32 start = offset_of(p.matrices, matrix);
  // With no branch on the type between them, a thread's loads overlap.
  if (p.dtype == F32) {
    fill_tile(p, F32, start, first_row, first_column, tile);
  } else {
    fill_tile(p, p.dtype, start, first_row, first_column, tile);
  }
  __syncthreads();
  u32 column = first_column + lane;
  if (column >= (p.columns + 3) / 4 * 4) return;
  for (u32 i = threadIdx.x / SIDE; i < SIDE && first_row + i < p.rows; i += THREADS / SIDE) {
    u32 channel = first_row + i;
    u32 tap = divmod(channel, p.taps);
    p.output[(matrix * p.rows + tap * p.rows_per_tap + channel) * p.pitch + column] = tile[i][lane];
  }
}

struct Copy {
  const u8* from;
  u8* to;
  u64 bytes;
};

struct CopyParams {
  Copy each[8];
};

// Copies whole units, and then the bytes that are left.
template <class Unit>
INLINE void copy_as(Copy copy) {
  u64 units = copy.bytes / sizeof(Unit), rest = units * sizeof(Unit) + thread_in_grid();
  u8 odd = rest < copy.bytes ? copy.from[rest] : 0;
  for (u64 at = thread_in_grid(); at < units; at += gridDim.x * THREADS) {
    ((Unit*)copy.to)[at] = ((const Unit*)copy.from)[at];
  }
  if (rest < copy.bytes) copy.to[rest] = odd;
}

// The grid's second dimension counts the copies. Either end may be page-locked host memory.
KERNEL(copy_each, THREADS, 4)(const CopyParams p) {
  Copy copy = p.each[blockIdx.y];
  u64 bits = (u64)copy.from | (u64)copy.to;
  if (bits % 16 == 0) return copy_as<float4>(copy);
  if (bits % 4 == 0) return copy_as<u32>(copy);
  copy_as<u8>(copy);
}
