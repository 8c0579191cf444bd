// Reductions over a group of threads, in an order that the shape alone decides.
#pragma once
#include "common.cuh"

// The threads of a block whose indices differ only in the bits from `low` up to `high`.
struct ThreadGroup {
  u32 low, high;
};

INLINE u32 size_of(ThreadGroup group) { return 1u << (group.high - group.low); }
INLINE u32 rank_in(ThreadGroup group) { return threadIdx.x >> group.low & (size_of(group) - 1); }

// The index of this thread's group among all in the grid's first dimension.
INLINE u32 index_of(ThreadGroup group) {
  u32 below = threadIdx.x & ((1u << group.low) - 1), above = threadIdx.x >> group.high;
  return blockIdx.x * (THREADS / size_of(group)) + (above << group.low | below);
}

INLINE float shuffle_xor(float x, u32 lanes) { return __shfl_xor_sync(ALL_LANES, x, lanes); }
INLINE i64 shuffle_xor(i64 x, u32 lanes) { return __shfl_xor_sync(ALL_LANES, x, lanes); }

INLINE float4 shuffle_xor(float4 x, u32 lanes) {
  return make_float4(shuffle_xor(x.x, lanes), shuffle_xor(x.y, lanes), shuffle_xor(x.z, lanes),
                     shuffle_xor(x.w, lanes));
}

struct Sum {
  INLINE float operator()(float a, float b) const { return a + b; }
  INLINE float4 operator()(float4 a, float4 b) const {
    return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
  }
};

// Ignores NaN, which reaches the sum of a softmax anyway.
struct Max {
  INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Gives each thread the total of its group within the warp. Whole warps must call it.
template <class T, class Combine>
INLINE T warp_all_reduce(ThreadGroup group, T value, Combine combine) {
  for (u32 bit = group.low; bit < group.high && bit < WARP_BITS; bit++) {
    value = combine(value, shuffle_xor(value, 1u << bit));
  }
  return value;
}

// Gives each thread the total of a group that may span warps. The whole block must call it.
template <class T, class Combine>
INLINE T all_reduce(ThreadGroup group, T value, Combine combine) {
  value = warp_all_reduce(group, value, combine);
  ThreadGroup warps = {group.low > WARP_BITS ? group.low : WARP_BITS, group.high};
  if (warps.high <= warps.low) return value;
  __shared__ T totals[THREADS];
  __syncthreads();
  totals[threadIdx.x] = value;
  __syncthreads();
  const T* first = totals + threadIdx.x - (rank_in(warps) << warps.low);
  value = *first;
  for (u32 rank = 1; rank < size_of(warps); rank++) {
    value = combine(value, first[rank << warps.low]);
  }
  return value;
}
