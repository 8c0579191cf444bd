// The last step of a product whose kernel has left its sums unfinished.
#include "product.cuh"

// Adds up the splits and applies the epilogue. Without splits, cuBLAS has left the sums in the
// output.
KERNEL(finish_gemm, THREADS, 4)(const GemmParams p) {
  start_after_inputs();
  u32 row = index_of(p.group);
  u32 column = divmod(row, p.vec4s_per_row) * 4, matrix = row;
  divmod(matrix, p.m);
  // Groups past the end still meet the barriers.
  bool exists = matrix < p.batch;
  if (!exists) row = matrix = 0;
  Columns columns(p, matrix, column);
  float4 residual = columns.residual(row), sums = splat(0);
  if (p.partial_sums) {
#pragma unroll 4
    for (u32 split = rank_in(p.group); split < p.splits; split += size_of(p.group)) {
      sums = Sum()(sums, __ldg(partial_vec4(p, split, row, column)));
    }
    sums = all_reduce(p.group, sums, Sum());
  } else if (exists) {
    sums = columns.read(address_of(p.output, row));
  }
  if (exists && rank_in(p.group) == 0) columns.finish(row, sums, residual);
}
