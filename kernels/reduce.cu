// Reductions along the middle axis of [outer, length, inner], with a group for each result.
//
// A long axis is split along the grid's second dimension. The results form [outer, splits, inner],
// which a second launch reduces.
#include "scalar.cuh"
#include "group.cuh"

struct ReduceParams {
  const void* input;
  void* output;
  // The word that an empty axis gives.
  i64 start;
  Divisor inner;
  ThreadGroup group;
  u32 dtype, op, outer, length, length_per_split;
};

// What one thread has to do. Groups past the last result have nothing, and still meet the barriers.
struct ThreadWork {
  u32 first, end, step, input_offset, output_offset;
  bool stores;

  INLINE explicit ThreadWork(const ReduceParams& p) {
    u32 slab = index_of(p.group);
    u32 column = divmod(slab, p.inner);
    first = blockIdx.y * p.length_per_split + rank_in(p.group);
    end = slab < p.outer ? min((blockIdx.y + 1) * p.length_per_split, p.length) : 0;
    step = size_of(p.group);
    input_offset = slab * p.length * p.inner.value + column;
    output_offset = (slab * gridDim.y + blockIdx.y) * p.inner.value + column;
    stores = slab < p.outer && rank_in(p.group) == 0;
  }

  INLINE u32 offset(const ReduceParams& p, u32 at) const { return input_offset + at * p.inner.value; }
};

struct FoldFloats {
  u32 op;
  INLINE float operator()(float a, float b) const {
    return op == ADD ? a + b : op == MAX ? larger(a, b) : smaller(a, b);
  }
};

KERNEL(reduce_floats, THREADS, 4)(const ReduceParams p) {
  start_after_inputs();
  ThreadWork work(p);
  FoldFloats fold = {p.op};
  float total = float_of(p.start);
#pragma unroll 8
  for (u32 at = work.first; at < work.end; at += work.step) {
    total = fold(total, __ldg((const float*)p.input + work.offset(p, at)));
  }
  total = all_reduce(p.group, total, fold);
  if (work.stores) ((float*)p.output)[work.output_offset] = total;
}

struct FoldInts {
  u32 op;
  INLINE i64 operator()(i64 a, i64 b) const {
    return op == ADD ? on_ints(ADD, a, b) : op == MAX ? on_ints(MAX, a, b) : on_ints(MIN, a, b);
  }
};

KERNEL(reduce_ints, THREADS, 4)(const ReduceParams p) {
  start_after_inputs();
  ThreadWork work(p);
  FoldInts fold = {p.op};
  i64 total = p.start;
  for (u32 at = work.first; at < work.end; at += work.step) {
    total = fold(total, load_word(p.input, p.dtype, work.offset(p, at)));
  }
  total = all_reduce(p.group, total, fold);
  if (work.stores) store_word(p.output, p.dtype, work.output_offset, total);
}

// An integer that is larger for a better element. NaN is the best, whichever end is sought.
INLINE i64 sort_key(const ReduceParams& p, i64 word) {
  if (is_float(p.dtype)) {
    if (float_of(word) != float_of(word)) return HIGHEST_WORD;
    word = word >> 31 ? -(word & 0x7fffffff) : word;
  }
  return p.op == MAX ? word : ~word;
}

// The first position of the largest or smallest element. The axis is never split.
KERNEL(arg_reduce, THREADS, 4)(const ReduceParams p) {
  start_after_inputs();
  ThreadWork work(p);
  i64 best = LOWEST_WORD, position = HIGHEST_WORD;
#pragma unroll 2
  for (u32 at = work.first; at < work.end; at += work.step) {
    i64 key = sort_key(p, load_word(p.input, p.dtype, work.offset(p, at)));
    if (key > best || at == work.first) {
      best = key;
      position = at;
    }
  }
  bool is_best = all_reduce(p.group, best, FoldInts{MAX}) == best;
  position = all_reduce(p.group, is_best ? position : HIGHEST_WORD, FoldInts{MIN});
  if (work.stores) ((i64*)p.output)[work.output_offset] = p.length ? position : 0;
}
