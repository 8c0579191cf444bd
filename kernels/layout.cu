// Kernels that only move data: packing operand B of a product, and copies.
#include "stored.cuh"

struct PackParams {
  // The first element of each matrix. The output has the same type.
  DeviceView matrices;
  void* output;
  Taps taps;
  Divisor row_tiles, column_tiles;
  u32 element_bytes, rows, columns, pitch;
  i32 row_stride, column_stride;
};

constexpr u32 SIDE = 32;

// Goes through a tile in shared memory, so that a transpose's reads and writes are both coalesced.
template <class Bits>
INLINE void pack_as(const PackParams& p, u32 (*tile)[SIDE + 1]) {
  u32 matrix = blockIdx.x;
  u32 first_column = divmod(matrix, p.column_tiles) * SIDE;
  u32 first_row = divmod(matrix, p.row_tiles) * SIDE;
  u32 lane = threadIdx.x % SIDE;
  const Bits* from = (const Bits*)p.matrices.start + offset_of(p.matrices, matrix);
#pragma unroll
  for (u32 pass = 0; pass < SIDE * SIDE / THREADS; pass++) {
    u32 line = threadIdx.x / SIDE + pass * (THREADS / SIDE);
    u32 i = p.row_stride == 1 ? lane : line, j = p.row_stride == 1 ? line : lane;
    i32 row = first_row + i, column = first_column + j;
    bool exists = row < (i32)p.rows && column < (i32)p.columns;
    tile[i][j] = exists ? from[row * p.row_stride + column * p.column_stride] : 0;
  }
  __syncthreads();
  u32 column = first_column + lane;
  if (column >= p.pitch) return;
#pragma unroll 1
  for (u32 i = threadIdx.x / SIDE; i < SIDE && first_row + i < p.rows; i += THREADS / SIDE) {
    u32 row = matrix * p.rows + by_tap(p.taps, first_row + i);
    ((Bits*)p.output)[row * p.pitch + column] = tile[i][lane];
  }
}

KERNEL(pack, THREADS, 4)(const PackParams p) {
  start_after_inputs();
  __shared__ u32 tile[SIDE][SIDE + 1];
  if (p.element_bytes == 2) return pack_as<u16>(p, tile);
  pack_as<u32>(p, tile);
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
  start_after_inputs();
  Copy copy = p.each[blockIdx.y];
  u64 bits = (u64)copy.from | (u64)copy.to;
  if (bits % 16 == 0) return copy_as<float4>(copy);
  if (bits % 4 == 0) return copy_as<u32>(copy);
  copy_as<u8>(copy);
}
