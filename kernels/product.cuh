// What all kernels of matrix products share: their argument, a block's tile, and the epilogue.
//
// A convolution is an implicit GEMM, whose rows of A are windows read in place. B is [k, pitch], with
// a pitch that is a multiple of four. With split-K, the grid's second dimension counts the splits,
// which `finish_gemm` adds up in order.
#pragma once
#include "epilogue.cuh"
#include "group.cuh"
#include "stored.cuh"

// The axis along which four neighbours in A are always an aligned float4.
enum Vec4Axis { NO_VEC4, ALONG_K, ALONG_M };

struct GemmParams {
  // The start of each row, and from there the offsets of its elements.
  DeviceView a, k_offsets;
  const void* b;
  // The start of each row.
  DeviceView output;
  EpilogueParams epilogue;
  // [splits, batch * m, pitch], or null if the sums go straight to the output.
  float* partial_sums;
  Divisor m, vec4s_per_row, row_tiles, column_tiles;
  // In `finish_gemm`, a group adds up the splits of one vec4.
  ThreadGroup group;
  u32 batch, k, n, epilogue_stride, splits, k_per_split;
  u32 a_vec4_axis;
  // Whether four neighbours in the output and in the epilogue are always an aligned vector.
  u32 stores_vec4;
  u32 b_dtype;
  // Whether no kernel of the run writes B, so that it may be read before the wait for them.
  u32 b_is_constant;
};

INLINE u32 pitch_of(const GemmParams& p) { return p.vec4s_per_row.value * 4; }

// Four columns of the output, and their epilogue. Those past the end repeat the last one.
struct Columns {
  const GemmParams& p;
  u32 first, last;
  float4 bias, scale, shift;

  INLINE float4 read(const float* row) const {
    const float* from = row + first;
    if (p.stores_vec4) return *(const float4*)from;
    return make_float4(from[0], from[min(last, 1u)], from[min(last, 2u)], from[min(last, 3u)]);
  }

  INLINE void write(float* row, float4 x) const {
    float* to = row + first;
    if (p.stores_vec4) {
      *(float4*)to = x;
      return;
    }
    to[0] = x.x;
    if (last > 0) to[1] = x.y;
    if (last > 1) to[2] = x.z;
    if (last > 2) to[3] = x.w;
  }

  // Adding -0 changes nothing, not even the sign of a zero.
  INLINE Columns(const GemmParams& params, u32 matrix, u32 column)
      : p(params), first(column), last(params.n - 1 - column) {
    u32 start = matrix * p.epilogue_stride;
    bias = p.epilogue.bias ? read(p.epilogue.bias + start) : splat(-0.f);
    scale = p.epilogue.scale ? read(p.epilogue.scale + start) : splat(1);
    shift = p.epilogue.shift ? read(p.epilogue.shift + start) : splat(-0.f);
  }

  INLINE float4 residual(u32 row) const {
    return p.epilogue.residual.start ? read(address_of(p.epilogue.residual, row)) : splat(-0.f);
  }

  INLINE void finish(u32 row, float4 x, float4 residual) const {
    x = Sum()(x, bias);
    x = make_float4(fmaf(x.x, scale.x, shift.x), fmaf(x.y, scale.y, shift.y),
                    fmaf(x.z, scale.z, shift.z), fmaf(x.w, scale.w, shift.w));
    x = Sum()(x, residual);
    if (p.epilogue.activation != NO_OP) x = activate(p.epilogue.activation, x);
    write(address_of(p.output, row), x);
  }
};

INLINE float4* partial_vec4(const GemmParams& p, u32 split, u32 row, u32 column) {
  return (float4*)(p.partial_sums + (split * p.batch * p.m.value + row) * pitch_of(p) + column);
}

// The tile of the output, and the range of k, that a block computes.
struct Tile {
  u32 matrix, row, column, first_k, end_k;

  INLINE Tile(const GemmParams& p, u32 rows, u32 columns) {
    matrix = blockIdx.x;
    column = divmod(matrix, p.column_tiles) * columns;
    row = divmod(matrix, p.row_tiles) * rows;
    first_k = blockIdx.y * p.k_per_split;
    end_k = min(first_k + p.k_per_split, p.k);
  }

  // Where the tile's first column starts in B, in elements.
  INLINE u32 b_offset(const GemmParams& p) const { return matrix * p.k * pitch_of(p) + column; }

  // Rows past the end repeat the last `count`, and are never stored.
  INLINE i32 row_offset(const GemmParams& p, u32 own_row, u32 count = 1) const {
    return offset_of(p.a, matrix * p.m.value + min(row + own_row, p.m.value - count));
  }

  INLINE bool has_b(const GemmParams& p, u32 k, u32 own_column) const {
    return k < end_k && column + own_column < p.n;
  }

  // Stores one vec4 in each of COUNT rows, which `sums` gives.
  template <u32 COUNT, class Sums>
  INLINE void store(const GemmParams& p, u32 own_row, u32 own_column, Sums sums) const {
    if (row + own_row >= p.m.value || column + own_column >= p.n) return;
    u32 at = matrix * p.m.value + row + own_row, count = p.m.value - row - own_row;
    if (p.partial_sums) {
#pragma unroll
      for (u32 i = 0; i < COUNT; i++) {
        if (i < count) *partial_vec4(p, blockIdx.y, at + i, column + own_column) = sums(i);
      }
      return;
    }
    Columns columns(p, matrix, column + own_column);
    float4 residuals[COUNT];
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) residuals[i] = columns.residual(at + min(i, count - 1));
    // A loop cannot index registers, so their values shift down. Unrolled, it would spill.
#pragma unroll 1
    for (u32 i = 0; i < min(count, COUNT); i++) {
      columns.finish(at + i, sums(i), residuals[0]);
#pragma unroll
      for (u32 later = 1; later < COUNT; later++) residuals[later - 1] = residuals[later];
    }
  }
};
