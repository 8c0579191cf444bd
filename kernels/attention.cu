// Attention over a tile of keys at a time with an online softmax, so that no score is stored.
#include "group.cuh"

// A batch of matrices whose rows are each contiguous.
struct DeviceMatrices {
  DeviceView starts;
  i32 row_stride;
};

struct AttentionParams {
  // A mask that is not there starts at null.
  DeviceMatrices queries, keys, values, mask, output;
  Divisor query_tiles;
  u32 query_count, key_count, key_width, value_width, zeroes_nan;
  float scale;
};

struct Matrix {
  float* start;
  i32 stride;

  INLINE Matrix(const DeviceMatrices& all, u32 index)
      : start(address_of(all.starts, index)), stride(all.row_stride) {}

  INLINE float* row(u32 index) const { return start + (i32)index * stride; }
};

// One matrix of each operand.
struct Head {
  Matrix queries, keys, values, mask, output;

  INLINE Head(const AttentionParams& p, u32 index)
      : queries(p.queries, index),
        keys(p.keys, index),
        values(p.values, index),
        mask(p.mask, index),
        output(p.output, index) {}

  INLINE float score(const AttentionParams& p, u32 query, u32 key, float dot) const {
    if (key >= p.key_count) return -infinity();
    return p.mask.starts.start ? dot * p.scale + __ldg(mask.row(query) + key) : dot * p.scale;
  }
};

// One thread's part of a query's softmax so far.
struct OnlineSoftmax {
  float peak = -infinity(), sum = 0;

  // Takes in a score whose tile peaks at `highest`, and gives its weight. What was summed before
  // has to shrink by `factor`.
  INLINE float update(float score, float highest, float& factor) {
    factor = highest > peak ? expf(peak - highest) : 1;
    peak = fmaxf(peak, highest);
    // While all keys are masked their weights are 0, since later ones may not be.
    float weight = expf(score - (peak == -infinity() ? 0 : peak));
    sum = sum * factor + weight;
    return weight;
  }
};

INLINE float normalised(const AttentionParams& p, float total, float sum) {
  bool is_void = p.key_count == 0 || (p.zeroes_nan && (sum == 0 || sum != sum));
  return is_void ? 0 : total / sum;
}

INLINE float add_dot(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// Each warp takes QUERIES queries. Its lanes are the keys of a tile while it scores, and the columns
// while it sums the values. Heads pass through shared memory in CHUNKS of 64 columns.
template <u32 CHUNKS, u32 QUERIES>
struct Tiled {
  static constexpr u32 KEYS = WARP, CHUNK = 64, ROWS = THREADS / WARP * QUERIES;

  struct Shared {
    float4 queries[CHUNKS][ROWS][CHUNK / 4 + 1];
    float4 tile[KEYS][CHUNK / 4 + 1];
    float4 weights[ROWS][KEYS / 4];
  };

  // Zeros stand for what lies outside the matrix.
  template <u32 COUNT>
  static INLINE void load(float4 (&to)[COUNT][CHUNK / 4 + 1], Matrix from, u32 first_row, u32 rows,
                          u32 chunk, u32 columns) {
    u32 column = chunk * CHUNK + threadIdx.x % CHUNK;
    __syncthreads();
#pragma unroll 4
    for (u32 row = threadIdx.x / CHUNK; row < COUNT; row += THREADS / CHUNK) {
      bool exists = first_row + row < rows && column < columns;
      ((float*)to[row])[column % CHUNK] = exists ? __ldg(from.row(first_row + row) + column) : 0;
    }
    __syncthreads();
  }

  static INLINE void add_dots(const Shared& shared, u32 chunk, float (&dots)[QUERIES]) {
    u32 own = threadIdx.x / WARP * QUERIES;
#pragma unroll 4
    for (u32 vec4 = 0; vec4 < CHUNK / 4; vec4++) {
      float4 key = shared.tile[threadIdx.x % WARP][vec4];
#pragma unroll
      for (u32 i = 0; i < QUERIES; i++) {
        dots[i] = add_dot(dots[i], shared.queries[chunk][own + i][vec4], key);
      }
    }
  }

  static INLINE void add_values(const Shared& shared, u32 column, float (&totals)[QUERIES]) {
    u32 own = threadIdx.x / WARP * QUERIES;
#pragma unroll 2
    for (u32 vec4 = 0; vec4 < KEYS / 4; vec4++) {
      auto of_key = [&](u32 key) { return ((const float*)shared.tile[vec4 * 4 + key])[column]; };
      float4 values = make_float4(of_key(0), of_key(1), of_key(2), of_key(3));
#pragma unroll
      for (u32 i = 0; i < QUERIES; i++) {
        totals[i] = add_dot(totals[i], shared.weights[own + i][vec4], values);
      }
    }
  }

  static INLINE void attend(const AttentionParams& p) {
    start_after_inputs();
    __shared__ Shared shared;
    const ThreadGroup warp = {0, WARP_BITS};
    u32 index = blockIdx.x, lane = threadIdx.x % WARP, own = threadIdx.x / WARP * QUERIES;
    u32 first_query = divmod(index, p.query_tiles) * ROWS;
    Head head(p, index);
    for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
      load(shared.queries[chunk], head.queries, first_query, p.query_count, chunk, p.key_width);
    }
    OnlineSoftmax softmax[QUERIES];
    float totals[2 * CHUNKS][QUERIES] = {};
    for (u32 first_key = 0; first_key < p.key_count; first_key += KEYS) {
      float dots[QUERIES] = {};
      for (u32 chunk = 0; chunk * CHUNK < p.key_width; chunk++) {
        load(shared.tile, head.keys, first_key, p.key_count, chunk, p.key_width);
        add_dots(shared, chunk, dots);
      }
#pragma unroll
      for (u32 i = 0; i < QUERIES; i++) {
        u32 query = min(first_query + own + i, p.query_count - 1);
        float score = head.score(p, query, first_key + lane, dots[i]), factor;
        float weight = softmax[i].update(score, warp_all_reduce(warp, score, Max()), factor);
        ((float*)shared.weights[own + i])[lane] = weight;
#pragma unroll
        for (u32 j = 0; j < 2 * CHUNKS; j++) totals[j][i] *= factor;
      }
#pragma unroll
      for (u32 chunk = 0; chunk < CHUNKS; chunk++) {
        load(shared.tile, head.values, first_key, p.key_count, chunk, p.value_width);
        add_values(shared, lane, totals[2 * chunk]);
        add_values(shared, WARP + lane, totals[2 * chunk + 1]);
      }
    }
#pragma unroll
    for (u32 i = 0; i < QUERIES; i++) {
      float sum = warp_all_reduce(warp, softmax[i].sum, Sum());
#pragma unroll
      for (u32 j = 0; j < 2 * CHUNKS; j++) {
        u32 query = first_query + own + i, column = j * WARP + lane;
        if (query < p.query_count && column < p.value_width) {
          head.output.row(query)[column] = normalised(p, totals[j][i], sum);
        }
      }
    }
  }
};

KERNEL(attend_64, THREADS, 2)(const AttentionParams p) { Tiled<1, 8>::attend(p); }
KERNEL(attend_128, THREADS, 2)(const AttentionParams p) { Tiled<2, 4>::attend(p); }
KERNEL(attend_256, THREADS, 2)(const AttentionParams p) { Tiled<4, 2>::attend(p); }

// A block for each query, as in decoding, so that all its threads read keys and values.
KERNEL(attend_one, THREADS, 3)(const AttentionParams p) {
  start_after_inputs();
  __shared__ float weights[THREADS];
  const ThreadGroup block = {0, THREAD_BITS}, per_key = {0, 3};
  ThreadGroup per_column = {0, THREAD_BITS};
  while (1u << per_column.low < p.value_width) per_column.low++;
  u32 index = blockIdx.x, column = threadIdx.x & ((1u << per_column.low) - 1);
  u32 query = divmod(index, p.query_tiles);
  Head head(p, index);
  OnlineSoftmax softmax;
  float total = 0;
  for (u32 first_key = 0; first_key < p.key_count; first_key += THREADS) {
    u32 count = min(p.key_count - first_key, THREADS);
    for (u32 done = 0; done < count; done += THREADS / size_of(per_key)) {
      u32 own = done + threadIdx.x / size_of(per_key);
      const float* key = head.keys.row(first_key + min(own, count - 1));
      float dot = 0;
#pragma unroll 4
      for (u32 at = rank_in(per_key); at < p.key_width; at += size_of(per_key)) {
        dot = fmaf(__ldg(head.queries.row(query) + at), __ldg(key + at), dot);
      }
      dot = warp_all_reduce(per_key, dot, Sum());
      if (rank_in(per_key) == 0) weights[own] = dot;
    }
    __syncthreads();
    float dot = threadIdx.x < count ? weights[threadIdx.x] : 0, factor;
    float score = head.score(p, query, first_key + threadIdx.x, dot);
    weights[threadIdx.x] = softmax.update(score, all_reduce(block, score, Max()), factor);
    __syncthreads();
    total *= factor;
#pragma unroll 4
    for (u32 own = rank_in(per_column); own < count && column < p.value_width;
         own += size_of(per_column)) {
      total = fmaf(weights[own], __ldg(head.values.row(first_key + own) + column), total);
    }
    __syncthreads();
  }
  float sum = all_reduce(block, softmax.sum, Sum());
  total = all_reduce(per_column, total, Sum());
  if (threadIdx.x < p.value_width) head.output.row(query)[column] = normalised(p, total, sum);
}
