// Matrix products in full f32. B is widened in registers, and its type changes no sum's order.
//
// A thread waits at the first use of a load, so loads are issued in batches before any is used or
// widened.
#pragma once
#include "product.cuh"

INLINE void add_scaled(float4& sums, float factor, float4 x) {
  sums = make_float4(fmaf(factor, x.x, sums.x), fmaf(factor, x.y, sums.y),
                     fmaf(factor, x.z, sums.z), fmaf(factor, x.w, sums.w));
}

// A tile whose B has a type that is known when it is compiled.
template <class B>
struct TypedTile : Tile {
  const typename B::Element* b;

  // The blocks of the first rows bring the start of their B into L2 while the kernel before ends.
  INLINE TypedTile(const GemmParams& p, u32 rows, u32 columns) : Tile(p, rows, columns) {
    constexpr u32 LINE = 128 / sizeof(typename B::Element), PASSES = 4;
    b = (const typename B::Element*)p.b + b_offset(p);
    let_next_start();
    const u32 lines = (columns + LINE - 1) / LINE, own_column = threadIdx.x % lines * LINE;
#pragma unroll
    for (u32 pass = 0; pass < PASSES; pass++) {
      u32 k = first_k + (pass * THREADS + threadIdx.x) / lines;
      if (row == 0 && has_b(p, k, own_column)) prefetch(b + k * pitch_of(p) + own_column);
    }
    wait_for_inputs();
  }

  INLINE typename B::Vec4 load_b(const GemmParams& p, u32 k, u32 own_column) const {
    auto vec4 = (const typename B::Vec4*)(b + k * pitch_of(p) + own_column);
    return has_b(p, k, own_column) ? __ldg(vec4) : B::zeros();
  }
};

// For few rows, where reading B is all the work. A block takes 32 columns, and each vec4 of them
// has a group of 32 threads along k.
template <class B, u32 ROWS, u32 BATCH>
INLINE void multiply_rows(const GemmParams& p) {
  const ThreadGroup group = {3, THREAD_BITS};
  TypedTile<B> tile(p, ROWS, 32);
  u32 own_column = threadIdx.x % 8 * 4;
  i32 rows[ROWS];
  float4 sums[ROWS];
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
    rows[row] = tile.row_offset(p, row);
    sums[row] = splat(0);
  }
#pragma unroll 1
  for (u32 first = tile.first_k + rank_in(group); first < tile.end_k; first += 32 * BATCH) {
    typename B::Vec4 right[BATCH];
    float left[BATCH][ROWS];
    i32 offsets[BATCH];
#pragma unroll
    for (u32 i = 0; i < BATCH; i++) right[i] = tile.load_b(p, first + 32 * i, own_column);
    offsets_along<BATCH>(p.k_offsets.axes, p.k_offsets.rank, first, 32, tile.end_k - 1, offsets);
#pragma unroll
    for (u32 i = 0; i < BATCH * ROWS; i++) {
      bool exists = first + i / ROWS * 32 < tile.end_k;
      left[i / ROWS][i % ROWS] = exists ? __ldg(p.a.start + rows[i % ROWS] + offsets[i / ROWS]) : 0;
    }
#pragma unroll
    for (u32 i = 0; i < BATCH * ROWS; i++) {
      add_scaled(sums[i % ROWS], left[i / ROWS][i % ROWS], B::widen(right[i / ROWS]));
    }
  }
  float4 own = splat(0);
#pragma unroll
  for (u32 row = 0; row < ROWS; row++) {
    float4 total = all_reduce(group, sums[row], Sum());
    if (row == rank_in(group)) own = total;
  }
  if (rank_in(group) < ROWS) {
    tile.template store<1>(p, rank_in(group), own_column, [=](u32) { return own; });
  }
}

// The threads form slices of THREADS_M x THREADS_N, and each keeps TILES_M x TILES_N squares of 4 x
// 4 sums in registers. Shared memory is double-buffered: while one stage of K_STEP is multiplied,
// the next is loaded. The slices divide each stage (sliced-K), so that a small tile fills a block.
template <class B, u32 THREADS_M, u32 THREADS_N, u32 TILES_M, u32 TILES_N, u32 K_STEP>
struct Tiled {
  static constexpr u32 ROWS = THREADS_M * TILES_M * 4, COLUMNS = THREADS_N * TILES_N * 4;
  static constexpr u32 SLICE = THREADS_M * THREADS_N, SLICES = THREADS / SLICE;
  static constexpr u32 A_VEC4S = ROWS * K_STEP / 4 / THREADS;
  static constexpr u32 B_ROWS_AT_ONCE = THREADS / (COLUMNS / 4);
  static constexpr u32 B_VEC4S = (K_STEP + B_ROWS_AT_ONCE - 1) / B_ROWS_AT_ONCE;

  struct Stage {
    // The extra float4 avoids bank conflicts in the transposing stores.
    float4 left[K_STEP][ROWS / 4 + 1];
    float4 right[K_STEP][COLUMNS / 4];
  };

  union Shared {
    Stage stages[2];
    float4 results[4 * TILES_N][THREADS];
  };

  const GemmParams& p;
  TypedTile<B> tile;
  i32 row_offsets[A_VEC4S];
  float4 left[A_VEC4S];
  typename B::Vec4 right[B_VEC4S];
  float4 sums[TILES_M][4][TILES_N];

  // A warp is 4 x 8. Pairs of lanes read the same float4 of either operand, which halves the shared
  // memory transactions.
  static INLINE u32 slice() { return SLICES == 1 ? 0 : threadIdx.x / SLICE; }
  static INLINE u32 thread_n() {
    return threadIdx.x / WARP % (THREADS_N / 8) * 8 + threadIdx.x / 2 % 8;
  }
  static INLINE u32 thread_m() {
    return threadIdx.x % SLICE / (4 * THREADS_N) * 4 + threadIdx.x / 16 % 2 * 2 + threadIdx.x % 2;
  }

  // Where a thread's vec4s of A start, if they lie along k.
  static INLINE u32 a_row(u32 vec4) { return (threadIdx.x / 4 + vec4 * THREADS / 4) % ROWS; }
  static INLINE u32 a_k(u32 vec4) {
    return threadIdx.x % 4 * 4 + (threadIdx.x / 4 / ROWS + vec4 * THREADS / 4 / ROWS) * 16;
  }

  // Where they start if they lie along m.
  static INLINE u32 transposed_row() { return threadIdx.x % (ROWS / 4) * 4; }
  static INLINE u32 transposed_k(u32 vec4) {
    return threadIdx.x / (ROWS / 4) + vec4 * TRANSPOSED_STEP;
  }
  static constexpr u32 TRANSPOSED_STEP = THREADS / (ROWS / 4);

  static INLINE u32 b_column() { return threadIdx.x % (COLUMNS / 4) * 4; }
  static INLINE u32 b_k(u32 vec4) {
    return threadIdx.x / (COLUMNS / 4) + vec4 * B_ROWS_AT_ONCE;
  }

  INLINE void fetch_vec4s(u32 first, u32 step) {
    i32 offsets[A_VEC4S];
    offsets_along<A_VEC4S>(p.k_offsets.axes, p.k_offsets.rank, first, step, tile.end_k - 1, offsets);
#pragma unroll
    for (u32 i = 0; i < A_VEC4S; i++) {
      const float4* vec4 = (const float4*)(p.a.start + (row_offsets[i] + offsets[i]));
      left[i] = first + i * step < tile.end_k ? __ldg(vec4) : splat(0);
    }
  }

  INLINE void fetch_scalars(u32 k) {
    i32 offsets[4];
#pragma unroll
    for (u32 i = 0; i < A_VEC4S; i++) {
      u32 first = k + a_k(i);
      if (i == 0 || ROWS <= THREADS / 4) {
        offsets_along<4>(p.k_offsets.axes, p.k_offsets.rank, first, 1, tile.end_k - 1, offsets);
      }
      auto element = [&](u32 lane) {
        return first + lane < tile.end_k ? __ldg(p.a.start + (row_offsets[i] + offsets[lane])) : 0;
      };
      left[i] = make_float4(element(0), element(1), element(2), element(3));
    }
  }

  INLINE void fetch(u32 k) {
#pragma unroll
    for (u32 i = 0; i < B_VEC4S; i++) {
      u32 own = b_k(i) < K_STEP ? k + b_k(i) : tile.end_k;
      right[i] = tile.load_b(p, own, b_column());
    }
    if (p.a_vec4_axis == ALONG_K) {
      fetch_vec4s(k + a_k(0), THREADS / 4 / ROWS * 16);
    } else if (p.a_vec4_axis == ALONG_M) {
      fetch_vec4s(k + transposed_k(0), TRANSPOSED_STEP);
    } else {
      fetch_scalars(k);
    }
  }

  INLINE void store_stage(Stage& stage) const {
#pragma unroll
    for (u32 i = 0; i < A_VEC4S; i++) {
      if (p.a_vec4_axis == ALONG_M) {
        stage.left[transposed_k(i)][transposed_row() / 4] = left[i];
      } else {
        ((float*)stage.left[a_k(i)])[a_row(i)] = left[i].x;
        ((float*)stage.left[a_k(i) + 1])[a_row(i)] = left[i].y;
        ((float*)stage.left[a_k(i) + 2])[a_row(i)] = left[i].z;
        ((float*)stage.left[a_k(i) + 3])[a_row(i)] = left[i].w;
      }
    }
#pragma unroll
    for (u32 i = 0; i < B_VEC4S; i++) {
      if (b_k(i) < K_STEP) stage.right[b_k(i)][b_column() / 4] = B::widen(right[i]);
    }
  }

  INLINE void multiply(const Stage& stage) {
#pragma unroll
    for (u32 step = 0; step < K_STEP / SLICES; step++) {
      u32 k = slice() * (K_STEP / SLICES) + step;
#pragma unroll
      for (u32 i = 0; i < TILES_M; i++) {
        float4 a = stage.left[k][i * THREADS_M + thread_m()];
#pragma unroll
        for (u32 j = 0; j < TILES_N; j++) {
          float4 b = stage.right[k][j * THREADS_N + thread_n()];
          add_scaled(sums[i][0][j], a.x, b);
          add_scaled(sums[i][1][j], a.y, b);
          add_scaled(sums[i][2][j], a.z, b);
          add_scaled(sums[i][3][j], a.w, b);
        }
      }
    }
  }

  // The sums pass through shared memory, where the slices add them up and divide their rows.
  INLINE void store(Shared& shared) {
    constexpr u32 COUNT = 4 / SLICES;
    static_assert(TILES_M <= 2, "only the last squares move up");
#pragma unroll 1
    for (u32 i = 0; i < TILES_M; i++) {
      if (i == 0 || SLICES > 1) __syncthreads();
#pragma unroll
      for (u32 vec4 = 0; vec4 < 4 * TILES_N; vec4++) {
        shared.results[vec4][threadIdx.x] = sums[0][vec4 % 4][vec4 / 4];
        sums[0][vec4 % 4][vec4 / 4] = sums[TILES_M - 1][vec4 % 4][vec4 / 4];
      }
      if (SLICES > 1) __syncthreads();
#pragma unroll 1
      for (u32 j = 0; j < TILES_N; j++) {
        auto totals = [&](u32 row) {
          const float4* parts = shared.results[j * 4 + slice() * COUNT + row] + threadIdx.x % SLICE;
          float4 total = parts[0];
#pragma unroll
          for (u32 other = 1; other < SLICES; other++) total = Sum()(total, parts[other * SLICE]);
          return total;
        };
        u32 row = (i * THREADS_M + thread_m()) * 4 + slice() * COUNT;
        tile.template store<COUNT>(p, row, (j * THREADS_N + thread_n()) * 4, totals);
      }
    }
  }

  INLINE explicit Tiled(const GemmParams& params) : p(params), tile(params, ROWS, COLUMNS) {
    bool is_transposed = p.a_vec4_axis == ALONG_M;
#pragma unroll
    for (u32 i = 0; i < A_VEC4S; i++) {
      row_offsets[i] =
          tile.row_offset(p, is_transposed ? transposed_row() : a_row(i), is_transposed ? 4 : 1);
    }
#pragma unroll
    for (u32 i = 0; i < TILES_M * 4 * TILES_N; i++) {
      sums[i / TILES_N / 4][i / TILES_N % 4][i % TILES_N] = splat(0);
    }
  }

  INLINE void run() {
    __shared__ Shared shared;
    fetch(tile.first_k);
#pragma unroll 1
    for (u32 k = tile.first_k; k < tile.end_k; k += K_STEP) {
      Stage& stage = shared.stages[k / K_STEP % 2];
      store_stage(stage);
      __syncthreads();
      fetch(k + K_STEP);
      multiply(stage);
    }
    store(shared);
  }
};

// The kernels for one type of B.
#define GEMM_KERNELS(prefix, B)                                                                     \
  KERNEL(prefix##_1x32, THREADS, 3)(const GemmParams p) { multiply_rows<B, 1, 8>(p); }              \
  KERNEL(prefix##_4x32, THREADS, 3)(const GemmParams p) { multiply_rows<B, 4, 4>(p); }              \
  KERNEL(prefix##_32x32, THREADS, 3)(const GemmParams p) { Tiled<B, 8, 8, 1, 1, 64>(p).run(); }     \
  KERNEL(prefix##_128x32, THREADS, 3)(const GemmParams p) { Tiled<B, 32, 8, 1, 1, 16>(p).run(); }   \
  KERNEL(prefix##_64x64, THREADS, 3)(const GemmParams p) { Tiled<B, 16, 16, 1, 1, 16>(p).run(); }   \
  KERNEL(prefix##_128x64, THREADS, 2)(const GemmParams p) { Tiled<B, 16, 16, 2, 1, 16>(p).run(); }  \
  KERNEL(prefix##_128x128, THREADS, 2)(const GemmParams p) { Tiled<B, 16, 16, 2, 2, 16>(p).run(); }
