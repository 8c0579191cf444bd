// Row-wise softmax and normalisation, with a group for each row. Later passes hit the cache.
#include "epilogue.cuh"
#include "group.cuh"

enum Function { SOFTMAX, LOG_SOFTMAX, NORMALIZE, RMS_NORMALIZE };

struct RowWiseParams {
  const float* input;
  float* output;
  EpilogueParams epilogue;
  ThreadGroup group;
  u32 function, count, length;
  float epsilon;
};

// One thread's elements of a row. A group past the last row has none.
struct RowPart {
  const float* x;
  u32 first, end, step;

  template <class Term, class Combine>
  INLINE float fold(ThreadGroup group, float total, Term term, Combine combine) const {
#pragma unroll 4
    for (u32 at = first; at < end; at += step) total = combine(total, term(__ldg(x + at)));
    return all_reduce(group, total, combine);
  }
};

KERNEL(rowwise, THREADS, 4)(const RowWiseParams p) {
  start_after_inputs();
  u32 row = min(index_of(p.group), p.count - 1);
  RowPart part = {p.input + row * p.length, rank_in(p.group),
                  row == index_of(p.group) ? p.length : 0, size_of(p.group)};
  auto itself = [](float x) { return x; };
  float centre = p.function == RMS_NORMALIZE ? 0
                 : p.function == NORMALIZE   ? part.fold(p.group, 0, itself, Sum()) / p.length
                                             : part.fold(p.group, -infinity(), itself, Max());
  auto weight = [=](float x) { return expf(x - centre); };
  float factor = 1, logarithm = 0;
  if (p.function >= NORMALIZE) {
    auto square = [=](float x) { return (x - centre) * (x - centre); };
    factor = 1 / sqrtf(part.fold(p.group, 0, square, Sum()) / p.length + p.epsilon);
  } else if (p.function == SOFTMAX) {
    factor = 1 / part.fold(p.group, 0, weight, Sum());
  } else {
    // Without the peak's own 1, a sum of tiny weights keeps its digits.
    float peaks = part.fold(p.group, 0, [=](float x) { return x - centre == 0 ? 1.f : 0.f; }, Sum());
    float rest = part.fold(p.group, 0, [=](float x) { return x - centre == 0 ? 0 : weight(x); }, Sum());
    logarithm = log1pf(rest + (peaks - 1));
  }
  RowEpilogue finish(p.epilogue, row);
  for (u32 at = part.first; at < part.end; at += part.step) {
    float x = __ldg(part.x + at);
    float y = p.function == SOFTMAX ? weight(x) * factor : (x - centre) * factor - logarithm;
    p.output[row * p.length + at] = finish(at, y);
  }
}
