// Causal attention in full f32 over a paged cache, whose pages lie as on the CPU: a head's keys as
// [head_dim, tokens], and its values as [tokens, head_dim].
#include "decoding.cuh"
#include "group.cuh"

KERNEL(store_f32, THREADS, 4)(const PagedAttentionParams p) {
  start_after_inputs();
  const TokenSpan span = p.spans[blockIdx.x];
  if (span.tokens == 0) return;
  float* page = head_in_page<float>(p, span, blockIdx.y, span.position);
  for_each_new_element(p, span, [&](u32 slot, u32 index, float key, float value) {
    page[index * PAGE_TOKENS + slot] = key;
    page[(PAGE_TOKENS + slot) * p.padded_dim + index] = value;
  });
}

// A block takes one query head of a span, a token at a time. It takes the keys in rounds at fixed
// positions, one to a thread, so a query's bits depend on its own position alone.
KERNEL(attend_f32, THREADS, 4)(const PagedAttentionParams p) {
  __shared__ float query[THREADS], weights[THREADS];
  start_after_inputs();
  const TokenSpan span = p.spans[blockIdx.x];
  const ThreadGroup block = {0, THREAD_BITS};
  const u32 kv_head = blockIdx.y / (p.heads / p.kv_heads);
  // For the values, the threads form parts that each take every column of some of the keys.
  const u32 parts = THREADS / p.head_dim, part = threadIdx.x / p.head_dim;
  const u32 column = threadIdx.x % p.head_dim;
#pragma unroll 1
  for (u32 nth = 0; nth < span.tokens; nth++) {
    const u32 token = span.first_token + nth, last = span.position + nth;
    const u32 first = first_seen(p, last), place = (token * p.heads + blockIdx.y) * p.head_dim;
    if (part == 0) query[column] = rotated(p, token, p.queries + place, column) * p.scale;
    __syncthreads();
    float most = -infinity(), total = 0, sum = 0;
#pragma unroll 1
    for (u32 start = first / THREADS * THREADS; start <= last; start += THREADS) {
      const u32 own = start + threadIdx.x;
      float score = -infinity();
      if (own >= first && own <= last) {
        const float* key = head_in_page<float>(p, span, kv_head, own) + own % PAGE_TOKENS;
        score = 0;
#pragma unroll 8
        for (u32 i = 0; i < p.head_dim; i++) score = fmaf(query[i], key[i * PAGE_TOKENS], score);
      }
      const float top = fmaxf(most, all_reduce(block, score, Max()));
      const float kept = expf(most - top), weight = expf(score - top);
      weights[threadIdx.x] = weight;
      total = fmaf(total, kept, all_reduce(block, weight, Sum()));
      most = top;
      sum *= kept;
      const u32 end = part < parts ? min(start + THREADS, last + 1) : 0;
#pragma unroll 4
      for (u32 key = max(start, first) + part; key < end; key += parts) {
        const float* values = head_in_page<float>(p, span, kv_head, key);
        const float value = values[(PAGE_TOKENS + key % PAGE_TOKENS) * p.padded_dim + column];
        sum = fmaf(weights[key - start], value, sum);
      }
    }
    __syncthreads();
    weights[threadIdx.x] = sum;
    __syncthreads();
    if (part == 0) {
      for (u32 other = 1; other < parts; other++) sum += weights[other * p.head_dim + column];
      p.output[place + column] = sum / total;
    }
  }
}
