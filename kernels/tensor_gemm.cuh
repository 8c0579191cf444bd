// Matrix products on tensor cores. The operands are rounded as they are read, and the sums are f32.
//
// A and B lie as they do for the products in full f32, so the precision changes nothing in a bank.
// For each step along k, a thread copies a square of 4 x 4 elements of each operand into a ring of
// its own in shared memory, asynchronously and as many steps ahead as there is room for. When they
// have landed it rounds them, and writes them into the slab that the tensor cores read.
#pragma once
#include "product.cuh"
#include "tensor_cores.cuh"

constexpr u32 TENSOR_K_STEP = 32;
// Every GPU with these instructions grants a block this much, and an H100 holds two such blocks.
constexpr u32 TENSOR_SHARED_BYTES = 96 << 10;

struct __align__(1024) TensorShared {
  u8 bytes[TENSOR_SHARED_BYTES];
};

// Rounds to the nearest, and a tie away from zero.
INLINE float to_tf32(float x) {
  return __uint_as_float(x != x ? 0x7fc00000 : (__float_as_uint(x) + 0x1000) & 0xffffe000);
}

INLINE void transpose(float4 (&x)[4]) {
  const float4 a = x[0], b = x[1], c = x[2], d = x[3];
  x[0] = make_float4(a.x, b.x, c.x, d.x);
  x[1] = make_float4(a.y, b.y, c.y, d.y);
  x[2] = make_float4(a.z, b.z, c.z, d.z);
  x[3] = make_float4(a.w, b.w, c.w, d.w);
}

// The slab's line for row or column `4 * quad + i` of a tile. Eight neighbouring quads have eight
// neighbouring lines, so that the threads that hold them write to different banks.
INLINE u32 line_of(u32 quad, u32 i) { return quad / 8 * 32 + i * 8 + quad % 8; }

// A thread's square of an operand with LINES rows or columns in the tile, and its ring.
template <u32 LINES, u32 AHEAD>
struct Square {
  static constexpr u32 COUNT = LINES / 4 * (TENSOR_K_STEP / 4);
  static constexpr u32 RING_BYTES = AHEAD * 4 * COUNT * sizeof(float4);
  float4* ring;
  bool exists;
  // Which four lines, and which four k of a step.
  u32 quad, k_quad;

  // Eight neighbouring threads read 128 neighbouring bytes, whichever way the operand lies.
  INLINE Square(u8* rings, u32 index, bool lies_along_k)
      : ring((float4*)rings + index), exists(index < COUNT) {
    const u32 low = index % 8, high = index / 8 % 8;
    quad = index / 64 * 8 + (lies_along_k ? high % 2 * 4 + high / 2 : low);
    k_quad = lies_along_k ? low : high;
  }

  INLINE float4* slot(u32 step, u32 i) const { return ring + (step % AHEAD * 4 + i) * COUNT; }

  // Takes four vec4s along k. In bf16, a step fills half of a line.
  template <OperandType TYPE>
  INLINE void store(u8* lines, u32 first_chunk, const float4 (&x)[4]) const {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      if constexpr (TYPE == TF32_OPERANDS) {
        *(float4*)(lines + chunk_offset(line_of(quad, i), k_quad)) =
            make_float4(to_tf32(x[i].x), to_tf32(x[i].y), to_tf32(x[i].z), to_tf32(x[i].w));
      } else {
        ((uint2*)(lines + chunk_offset(line_of(quad, i), first_chunk + k_quad / 2)))[k_quad % 2] =
            make_uint2(to_bf16_pair(x[i].x, x[i].y), to_bf16_pair(x[i].z, x[i].w));
      }
    }
  }
};

template <template <OperandType, u32, u32> class Core, OperandType TYPE, u32 ROWS, u32 COLUMNS>
struct TensorTiled {
  // One step is multiplied while the next is written: in two slabs, or in the halves of one.
  static constexpr u32 SLAB_BYTES = (COLUMNS + ROWS) * LINE_BYTES;
  static constexpr u32 SLABS = TYPE == TF32_OPERANDS ? 2 : 1, CHUNKS = 4 * SLABS;
  static constexpr u32 AHEAD = TENSOR_SHARED_BYTES / SLAB_BYTES - SLABS;
  // The padding spreads a warp's sums over the banks.
  static constexpr u32 SUMS_PITCH = COLUMNS + 8;
  static_assert(AHEAD > 0 && ROWS * SUMS_PITCH * sizeof(float) <= TENSOR_SHARED_BYTES, "no room");

  const GemmParams& p;
  u8* shared;
  Tile tile;
  Square<COLUMNS, AHEAD> b;
  Square<ROWS, AHEAD> a;
  i32 row_offsets[4];
  Core<TYPE, ROWS, COLUMNS> core;

  // Where the operands have fewer squares than there are threads, they go to different threads.
  INLINE TensorTiled(const GemmParams& params, u8* memory)
      : p(params),
        shared(memory),
        tile(params, ROWS, COLUMNS),
        b(memory + SLABS * SLAB_BYTES, (threadIdx.x + decltype(b)::COUNT) % THREADS, false),
        a(memory + SLABS * SLAB_BYTES + decltype(b)::RING_BYTES, threadIdx.x,
          params.a_vec4_axis != ALONG_M && params.k_offsets.axes[0].stride == 1) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      row_offsets[i] = tile.row_offset(p, a.quad * 4 + i, p.a_vec4_axis == ALONG_M ? 4 : 1);
    }
  }

  INLINE u32 k_of(u32 step) const { return tile.first_k + step * TENSOR_K_STEP; }

  INLINE void fetch_b(u32 step) const {
    if (!b.exists || k_of(step) >= tile.end_k) return;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      const u32 k = k_of(step) + b.k_quad * 4 + i, to = shared_address(b.slot(step, i));
      const bool exists = tile.has_b(p, k, b.quad * 4);
      const u32 offset = exists ? tile.b_offset(p) + k * pitch_of(p) + b.quad * 4 : 0;
      if (p.b_dtype == F32) {
        copy_async<16>(to, (const float*)p.b + offset, exists);
      } else {
        copy_async<8>(to, (const u16*)p.b + offset, exists);
      }
    }
  }

  INLINE void fetch_a(u32 step) const {
    if (!a.exists || k_of(step) >= tile.end_k) return;
    const u32 k = k_of(step) + a.k_quad * 4;
    auto exists = [&](u32 row, u32 along_k) {
      return tile.row + a.quad * 4 + row < p.m.value && k + along_k < tile.end_k;
    };
    auto to = [&](u32 i) { return shared_address(a.slot(step, i)); };
    if (p.a_vec4_axis == ALONG_K) {
      const float* from = p.a.start + offset_of(p.k_offsets, min(k, tile.end_k - 4));
#pragma unroll
      for (u32 i = 0; i < 4; i++) copy_async<16>(to(i), from + row_offsets[i], exists(i, 0));
      return;
    }
    i32 offsets[4];
    offsets_along<4>(p.k_offsets.axes, p.k_offsets.rank, k, 1, tile.end_k - 1, offsets);
    auto from = [&](u32 row, u32 along_k) { return p.a.start + (row_offsets[row] + offsets[along_k]); };
    if (p.a_vec4_axis == ALONG_M) {
#pragma unroll
      for (u32 i = 0; i < 4; i++) copy_async<16>(to(i), from(0, i), exists(0, i));
      return;
    }
#pragma unroll
    for (u32 i = 0; i < 16; i++) {
      copy_async<4>(to(i / 4) + i % 4 * sizeof(float), from(i / 4, i % 4), exists(i / 4, i % 4));
    }
  }

  INLINE void round_into(u8* slab, u32 first_chunk, u32 step) const {
    float4 x[4];
    if (b.exists) {
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        const float4* slot = b.slot(step, i);
        x[i] = p.b_dtype == F32    ? *slot
               : p.b_dtype == BF16 ? StoredBF16::widen(*(const uint2*)slot)
                                   : StoredF16::widen(*(const uint2*)slot);
      }
      transpose(x);
      b.template store<TYPE>(slab, first_chunk, x);
    }
    if (!a.exists) return;
#pragma unroll
    for (u32 i = 0; i < 4; i++) x[i] = *a.slot(step, i);
    if (p.a_vec4_axis == ALONG_M) transpose(x);
    a.template store<TYPE>(slab + COLUMNS * LINE_BYTES, first_chunk, x);
  }

  // The sums pass through shared memory, so that a warp stores whole rows of the output.
  INLINE void store() const {
    float* sums = (float*)shared;
    const u32 lane = threadIdx.x % WARP;
    __syncthreads();
#pragma unroll
    for (u32 i = 0; i < core.DOWN * core.ACROSS * 2; i++) {
      const u32 square = i / 2, line = core.first_column() + square / core.ACROSS * 16;
      // By `line_of`, a lane's two lines hold neighbouring columns.
      const u32 column = line / 32 * 32 + lane / 4 * 4 + line % 32 / 8;
      const u32 row = core.first_row() + square % core.ACROSS * 8 + lane % 4 * 2 + i % 2;
      const float* own = core.sums + square * 4 + i % 2;
      *(float2*)(sums + row * SUMS_PITCH + column) = make_float2(own[0], own[2]);
    }
    __syncthreads();
    const u32 column = threadIdx.x * 4 % COLUMNS;
#pragma unroll 1
    for (u32 quad = threadIdx.x * 4 / COLUMNS; quad < ROWS / 4; quad += THREADS * 4 / COLUMNS) {
      tile.template store<4>(p, quad * 4, column, [&](u32 i) {
        return *(const float4*)(sums + line_of(quad, i) * SUMS_PITCH + column);
      });
    }
  }

  // ptxas lets wgmmas overlap only if no path sets the sums between the first and the last wait. So
  // the loop has at least one step.
  INLINE void multiply() {
    u32 step = 0;
#pragma unroll 1
    do {
      u8* slab = shared + step % SLABS * SLAB_BYTES;
      const u32 first_chunk = step * CHUNKS % 8;
      wait_for_copies<AHEAD - 1>();
      round_into(slab, first_chunk, step);
      core.before_barrier();
      __syncthreads();
      core.template multiply<CHUNKS>(shared_address(slab), first_chunk, [&] {
        fetch_b(step + AHEAD);
        fetch_a(step + AHEAD);
        commit_copies();
      });
    } while (k_of(++step) < tile.end_k);
    core.finish();
  }

  INLINE void run() {
    let_next_start();
    if (!p.b_is_constant) wait_for_inputs();
#pragma unroll 1
    for (u32 step = 0; step < AHEAD; step++) fetch_b(step);
    wait_for_inputs();
#pragma unroll 1
    for (u32 step = 0; step < AHEAD; step++) {
      fetch_a(step);
      commit_copies();
    }
    if (tile.first_k < tile.end_k) multiply();
    store();
  }
};

#define TENSOR_GEMM_KERNEL(prefix, Core, TYPE, ROWS, COLUMNS)                       \
  KERNEL(prefix##_##ROWS##x##COLUMNS, THREADS, (Core<TYPE, ROWS, COLUMNS>::BLOCKS)) \
  (const GemmParams p) {                                                            \
    DYNAMIC_SHARED(TensorShared, shared);                                           \
    TensorTiled<Core, TYPE, ROWS, COLUMNS>(p, shared->bytes).run();                 \
  }

// The kernels for one kind of core and one type of operands.
#define TENSOR_GEMM_KERNELS(prefix, Core, TYPE)    \
  TENSOR_GEMM_KERNEL(prefix, Core, TYPE, 32, 128)  \
  TENSOR_GEMM_KERNEL(prefix, Core, TYPE, 64, 64)   \
  TENSOR_GEMM_KERNEL(prefix, Core, TYPE, 128, 64)  \
  TENSOR_GEMM_KERNEL(prefix, Core, TYPE, 128, 128)
