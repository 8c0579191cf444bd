// The two ways to multiply rounded operands that lie in shared memory: mma.sync and wgmma.
//
// Both read a slab, which has a line of 128 bytes along k for each of the tile's COLUMNS, and then
// for each of its ROWS. The columns are the instructions' left operand, whose least size is the
// larger, so that few rows waste little.
//
// A warp keeps DOWN x ACROSS squares of 16 columns and 8 rows, from `first_column` and `first_row` on.
// Lane 4g + t holds, of each square, the columns g and g + 8 of the rows 2t and 2t + 1.
#pragma once
#include "tensor_instructions.cuh"

constexpr u32 LINE_BYTES = 128, CHUNK_BYTES = 16;

// A line's chunks are permuted, so that one chunk of eight lines covers all banks. This is wgmma's
// 128-byte swizzle, for a slab whose address 1,024 divides.
INLINE u32 chunk_offset(u32 line, u32 chunk) {
  return line * LINE_BYTES + (chunk ^ line % 8) * CHUNK_BYTES;
}

template <OperandType TYPE, u32 ROWS, u32 COLUMNS>
struct MmaCore {
  // The blocks for which a multiprocessor has shared memory, on most GPUs that use this core.
  static constexpr u32 BLOCKS = 1;
  static constexpr u32 DOWN = 2, WARPS_DOWN = COLUMNS / (16 * DOWN);
  static constexpr u32 ACROSS = ROWS / 8 / (THREADS / WARP / WARPS_DOWN);
  float sums[DOWN * ACROSS * 4] = {};

  static INLINE u32 first_column() { return threadIdx.x / WARP % WARPS_DOWN * 16 * DOWN; }
  static INLINE u32 first_row() { return threadIdx.x / WARP / WARPS_DOWN * 8 * ACROSS; }

  INLINE void before_barrier() {}
  INLINE void finish() {}

  // Adds the products over CHUNKS chunks of each line. `fetch` starts copies that go on meanwhile.
  template <u32 CHUNKS, class Fetch>
  INLINE void multiply(u32 slab, u32 first_chunk, Fetch fetch) {
    fetch();
    const u32 lane = threadIdx.x % WARP;
    const u32 column = first_column() + lane % 16;
    const u32 row = COLUMNS + first_row() + lane / 16 * 8 + lane % 8;
#pragma unroll
    for (u32 chunk = 0; chunk < CHUNKS; chunk += 2) {
      const u32 columns = slab + chunk_offset(column, first_chunk + chunk + lane / 16);
      const u32 rows = slab + chunk_offset(row, first_chunk + chunk + lane / 8 % 2);
      u32 left[DOWN][4], right[4];
#pragma unroll
      for (u32 i = 0; i < DOWN; i++) load_matrices(left[i], columns + i * 16 * LINE_BYTES);
#pragma unroll
      for (u32 j = 0; j < ACROSS; j += 2) {
        load_matrices(right, rows + j * 8 * LINE_BYTES);
#pragma unroll
        for (u32 i = 0; i < DOWN; i++) {
          mma<TYPE>(sums + (i * ACROSS + j) * 4, left[i], right[0], right[1]);
          mma<TYPE>(sums + (i * ACROSS + j + 1) * 4, left[i], right[2], right[3]);
        }
      }
    }
  }
};

// Each four warps take 64 columns. Their products run on while the threads fill the next slab.
template <OperandType TYPE, u32 ROWS, u32 COLUMNS>
struct WgmmaCore {
  static constexpr u32 BLOCKS = 2;
  static constexpr u32 DOWN = 1, WARPS_DOWN = COLUMNS / 16;
  static constexpr u32 ACROSS = ROWS / 8 / (THREADS / WARP / WARPS_DOWN);
  float sums[ACROSS * 4] = {};

  static INLINE u32 first_column() { return threadIdx.x / WARP % WARPS_DOWN * 16; }
  static INLINE u32 first_row() { return threadIdx.x / WARP / WARPS_DOWN * 8 * ACROSS; }

  // The swizzle of `chunk_offset`, with 1,024 bytes from one group of eight lines to the next.
  static INLINE u64 descriptor(u32 address) {
    return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
  }

  // After the barrier, the slab that was read last may be overwritten, and the new one read.
  INLINE void before_barrier() {
    wait_for_wgmmas();
    fence_shared_for_wgmma();
  }

  INLINE void finish() {
    wait_for_wgmmas();
#pragma unroll
    for (u32 i = 0; i < ACROSS * 4; i++) pin_register(sums[i]);
  }

  template <u32 CHUNKS, class Fetch>
  INLINE void multiply(u32 slab, u32 first_chunk, Fetch fetch) {
    const u32 start = slab + first_chunk * CHUNK_BYTES;
    const u32 columns = start + first_column() / 64 * 64 * LINE_BYTES;
    const u32 rows = start + (COLUMNS + first_row()) * LINE_BYTES;
    begin_wgmmas();
#pragma unroll
    for (u32 offset = 0; offset < CHUNKS * CHUNK_BYTES; offset += 2 * CHUNK_BYTES) {
      wgmma<TYPE>(sums, descriptor(columns + offset), descriptor(rows + offset));
    }
    commit_wgmmas();
    fetch();
  }
};
