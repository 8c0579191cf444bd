// Chooses the token after each row of logits, with a block for each row. src/graph/decoding.rs
// explains the records. Top-k and top-p are thresholds on the weights, found by bisection.
#include "group.cuh"

constexpr i32 DRAW = -1, GREEDY = -2;
constexpr u32 RESULT_WORDS = 42;

struct SampleSettings {
  float inverse_temperature, top_p;
  u32 top_k;
  i32 token;
  u32 alternatives, random[2];
};

struct SampleParams {
  const float* logits;
  const SampleSettings* settings;
  float* output;
  u32 length;
};

// A thread has the tokens that equal its index modulo THREADS, and only it touches their weights.
struct Row {
  const float* logits;
  float* weights;
  u32 length;

  template <class Term, class Combine>
  INLINE float own_fold(float total, Term term, Combine combine) const {
#pragma unroll 8
    for (u32 id = threadIdx.x; id < length; id += THREADS) total = combine(total, term(id));
    return total;
  }

  template <class Term, class Combine>
  INLINE float fold(float total, Term term, Combine combine) const {
    return all_reduce(ThreadGroup{0, THREAD_BITS}, own_fold(total, term, combine), combine);
  }

  INLINE float largest(const float* values) const {
    return fold(-infinity(), [=](u32 id) { return values[id]; }, Max());
  }

  // Gives 0 if no value is the wanted one.
  INLINE u32 first_of(const float* values, float wanted) const {
    auto from_end = [=](u32 id) { return values[id] == wanted ? (float)(length - id) : 0.f; };
    return (length - (u32)fold(0, from_end, Max())) % length;
  }

  INLINE float weight_from(float least, u32 id) const { return weights[id] >= least ? weights[id] : 0; }

  // The mass or the count of the weights that are at least `least`.
  INLINE float sum_from(float least, bool counts) const {
    auto term = [=](u32 id) { return counts ? (float)(weights[id] >= least) : weight_from(least, id); };
    return fold(0, term, Sum());
  }

  // The highest threshold from `least` to 1 at which that sum reaches `wanted`. Floats that are not
  // negative order as their bits do.
  INLINE float bisect(float least, float wanted, bool counts) const {
    u32 low = __float_as_uint(least), high = __float_as_uint(1.f) + 1;
    while (high - low > 1) {
      const u32 middle = (low + high) / 2;
      const bool reaches = sum_from(__uint_as_float(middle), counts) >= wanted;
      low = reaches ? middle : low;
      high = reaches ? high : middle;
    }
    return __uint_as_float(low);
  }

  // Inverts the cumulative distribution: first among the threads, and then among one thread's tokens.
  // If rounding leaves the point beyond all items, the last one with any mass is taken.
  INLINE u32 draw(const SampleSettings& settings) const {
    __shared__ float masses[THREADS];
    __shared__ u32 drawn;
    float least = 0;
    if (settings.top_k > 0 && settings.top_k < length) least = bisect(0, settings.top_k, true);
    if (settings.top_p < 1) least = bisect(least, sum_from(least, false) * settings.top_p, false);
    masses[threadIdx.x] = own_fold(0, [=](u32 id) { return weight_from(least, id); }, Sum());
    __syncthreads();
    if (threadIdx.x == 0) {
      double left = 0;
      for (u32 thread = 0; thread < THREADS; thread++) left += masses[thread];
      left *= (((u64)settings.random[1] << 32 | settings.random[0]) >> 11) * 0x1p-53;
      u32 chosen = 0;
      auto offer = [&](u32 item, float mass) {
        if (left >= 0 && mass > 0) chosen = item;
        if (left >= 0) left -= mass;
      };
      for (u32 thread = 0; thread < THREADS; thread++) offer(thread, masses[thread]);
      left += masses[chosen];
#pragma unroll 8
      for (u32 id = chosen; id < length; id += THREADS) offer(id, weight_from(least, id));
      drawn = chosen;
    }
    __syncthreads();
    return drawn;
  }
};

KERNEL(sample, THREADS, 2)(const SampleParams p) {
  start_after_inputs();
  float* result = p.output + blockIdx.x * (RESULT_WORDS + p.length);
  const Row row = {p.logits + blockIdx.x * p.length, result + RESULT_WORDS, p.length};
  const SampleSettings settings = p.settings[blockIdx.x];
  const float most = row.largest(row.logits);
  auto scaled = [&](u32 id) { return __fmul_rn(row.logits[id] - most, settings.inverse_temperature); };
  const float total = row.fold(0, [&](u32 id) { return row.weights[id] = expf(scaled(id)); }, Sum());
  auto report = [&](u32 nth, u32 id) {
    if (threadIdx.x < 2) result[2 * nth + threadIdx.x] = threadIdx.x ? scaled(id) - logf(total) : id;
  };
  report(0, total != total             ? 0
            : settings.token == GREEDY ? row.first_of(row.logits, most)
            : settings.token == DRAW   ? row.draw(settings)
                                       : settings.token);
  if (settings.alternatives == 0) return;
  for (u32 id = threadIdx.x; id < p.length; id += THREADS) row.weights[id] = row.logits[id];
#pragma unroll 1
  for (u32 nth = 1; nth <= min(settings.alternatives, p.length); nth++) {
    const u32 id = row.first_of(row.weights, row.largest(row.weights));
    if (id % THREADS == threadIdx.x) row.weights[id] = -infinity();
    report(nth, id);
  }
}
