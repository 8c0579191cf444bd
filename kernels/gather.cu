// Gathers and scatters between [outer, length, inner] and [outer, index_count, inner]. Indices are
// data, so each is checked.
#include "scalar.cuh"

struct IndexParams {
  Status* status;
  const void* indices;
  void* data;
  // What a gather writes, or what a scatter reads.
  void* selected;
  Divisor inner, index_count;
  u32 outer, length, per_element, index_dtype, kernel;
  // For a gather, the bytes in one of the `inner` units.
  u32 unit_bytes;
  // For a gather, the steps in the data along `length` and `inner`. A packed table is transposed.
  u32 index_stride, column_stride;
  // The data's type. A gather that widens it writes f32.
  u32 dtype, widens;
  // Only a scatter uses this.
  u32 combine;
};

// Returns false, and refuses the run, if the index is out of range.
INLINE bool resolve(const IndexParams& p, u32 nth, u32 element, u32& index) {
  u32 position = p.per_element ? element : nth;
  i64 given = p.index_dtype == I32 ? __ldg((const i32*)p.indices + position)
                                   : __ldg((const i64*)p.indices + position);
  u64 resolved = given < 0 ? given + p.length : given;
  if (resolved >= p.length) refuse(p.status, p.kernel, position, given);
  index = (u32)resolved;
  return resolved < p.length;
}

template <class Unit>
INLINE void take(const IndexParams& p, u32 element, u32 place) {
  ((Unit*)p.selected)[element] = ((const Unit*)p.data)[place];
}

KERNEL(gather, THREADS, 4)(const IndexParams p) {
  start_after_inputs();
  u32 element = thread_in_grid(), slab = element, index;
  u32 column = divmod(slab, p.inner);
  u32 nth = divmod(slab, p.index_count);
  if (slab >= p.outer || !resolve(p, nth, element, index)) return;
  u32 place = slab * p.length * p.inner.value + index * p.index_stride + column * p.column_stride;
  if (p.widens) {
    u16 bits = ((const u16*)p.data)[place];
    ((float*)p.selected)[element] = p.dtype == F16 ? from_f16(bits) : from_bf16(bits);
    return;
  }
  switch (p.unit_bytes) {
    case 1: return take<u8>(p, element, place);
    case 4: return take<u32>(p, element, place);
    case 8: return take<u64>(p, element, place);
    default: return take<float4>(p, element, place);
  }
}

// One thread owns each element and applies its updates in order, so no sum needs an atomic. The
// grid's second dimension, a power of two, divides the indices.
KERNEL(scatter, THREADS, 4)(const IndexParams p) {
  start_after_inputs();
  u32 slab = thread_in_grid();
  u32 column = divmod(slab, p.inner);
  if (slab >= p.outer) return;
  for (u32 nth = 0; nth < p.index_count.value; nth++) {
    u32 element = (slab * p.index_count.value + nth) * p.inner.value + column, index;
    if (!resolve(p, nth, element, index)) return;
    if ((index & (gridDim.y - 1)) != blockIdx.y) continue;
    u32 place = (slab * p.length + index) * p.inner.value + column;
    i64 word = load_word(p.selected, p.dtype, element);
    if (p.combine != NO_OP) {
      word = on_words(p.combine, p.dtype, load_word(p.data, p.dtype, place), word);
    }
    store_word(p.data, p.dtype, place, word);
  }
}
