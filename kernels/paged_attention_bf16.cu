// Causal attention on tensor cores over a paged bf16 cache, for prompts and decoding alike. In a page,
// a head's keys lie as [tokens, head_dim] and its values as [head_dim, tokens].
// architecture: compute_80
#include "decoding.cuh"
#include "group.cuh"
#include "scalar.cuh"
#include "tensor_instructions.cuh"

constexpr u32 WARPS = 4, TILE_QUERIES = 16, KEYS_PER_ROUND = 2 * PAGE_TOKENS;

KERNEL(store_bf16, THREADS, 4)(const PagedAttentionParams p) {
  start_after_inputs();
  const TokenSpan span = p.spans[blockIdx.x];
  if (span.tokens == 0) return;
  u16* keys = head_in_page<u16>(p, span, blockIdx.y, span.position);
  u16* values = keys + PAGE_TOKENS * p.head_dim;
  for_each_new_element(p, span, [&](u32 slot, u32 index, float key, float value) {
    keys[slot * p.head_dim + index] = to_bf16(key);
    values[index * PAGE_TOKENS + slot] = to_bf16(value);
  });
  // A hidden key adds nothing only if its value is finite, so a new page's other slots are cleared.
  if (span.position % PAGE_TOKENS != 0) return;
  for (u32 at = threadIdx.x; at < PAGE_TOKENS * p.head_dim; at += THREADS) {
    if (at % PAGE_TOKENS >= span.tokens) values[at] = 0;
  }
}

// Adds the products over 32 elements, of which a lane has eight neighbours: of its upper and its
// lower row, and of its column.
INLINE void multiply(float* sums, uint4 upper, uint4 lower, uint4 column) {
  const u32 first[4] = {upper.x, lower.x, upper.y, lower.y};
  const u32 second[4] = {upper.z, lower.z, upper.w, lower.w};
  mma<BF16_OPERANDS>(sums, first, column.x, column.y);
  mma<BF16_OPERANDS>(sums, second, column.z, column.w);
}

INLINE uint4 to_bf16_octet(const float (&x)[8]) {
  return make_uint4(to_bf16_pair(x[0], x[1]), to_bf16_pair(x[2], x[3]), to_bf16_pair(x[4], x[5]),
                    to_bf16_pair(x[6], x[7]));
}

// A block takes 16 queries of a span that share a key head; they count by token and then by head.
// Warp w takes the rounds of keys w, w + WARPS, .. with an online softmax, and the warps' results are
// merged in order. So a query's bits depend on its own position alone.
template <u32 DIM>
INLINE void attend(const PagedAttentionParams& p) {
  constexpr float LOWEST = -1e30f, LOG2_E = 1.44269504f;
  __shared__ float merged[WARPS][TILE_QUERIES][DIM + 2];
  start_after_inputs();
  const TokenSpan span = p.spans[blockIdx.x];
  const u32 group = p.heads / p.kv_heads, kv_head = blockIdx.y / group;
  const u32 first_query = blockIdx.y % group * TILE_QUERIES;
  if (first_query >= span.tokens * group) return;
  const u32 count = min(span.tokens * group - first_query, TILE_QUERIES);
  // Rows past the last query repeat it.
  auto query = [&](u32 row) { return first_query + min(row, count - 1); };
  auto token = [&](u32 row) { return span.first_token + query(row) / group; };
  auto position = [&](u32 row) { return span.position + query(row) / group; };
  auto place = [&](u32 row) {
    return (token(row) * p.heads + kv_head * group + query(row) % group) * DIM;
  };
  // Lane 4g + t holds parts of the rows g and g + 8.
  const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, g = lane / 4, t = lane % 4;
  const ThreadGroup quad = {0, 2};
  uint4 queries[2][DIM / 32];
#pragma unroll
  for (u32 i = 0; i < DIM / 16; i++) {
    const u32 row = g + i % 2 * 8;
    float x[8];
#pragma unroll
    for (u32 j = 0; j < 8; j++) {
      x[j] = rotated(p, token(row), p.queries + place(row), i / 2 * 32 + t * 8 + j);
    }
    queries[i % 2][i / 2] = to_bf16_octet(x);
  }
  const u32 lasts[2] = {position(g), position(g + 8)}, last = position(count - 1);
  const u32 stride = WARPS * KEYS_PER_ROUND;
  float most[2] = {LOWEST, LOWEST}, total[2] = {}, sums[DIM / 8][4] = {};
#pragma unroll 1
  for (u32 start = first_seen(p, position(0)) / stride * stride + warp * KEYS_PER_ROUND;
       start <= last; start += stride) {
    // Where a round has no second page it repeats the first, whose scores are then hidden.
    auto page = [&](u32 nth) {
      return (const uint4*)head_in_page<u16>(p, span, kv_head, min(start + nth * PAGE_TOKENS, last));
    };
    // The keys are taken in an order that leaves lane t with the scores of the keys 8t to 8t + 7.
    const uint4* own_keys = page(g / 4) + (g / 2 % 2 * 8 + g % 2) * (DIM / 8) + t;
    const uint4* own_values = page(t / 2) + 2 * DIM + g * 2 + t % 2;
    uint4 keys[DIM / 8], values[DIM / 8], weights[2];
#pragma unroll
    for (u32 i = 0; i < DIM / 8; i++) {
      keys[i] = own_keys[i % 4 * 2 * (DIM / 8) + i / 4 * 4];
      values[i] = own_values[i * 16];
    }
    float scores[4][4] = {}, kept[2];
#pragma unroll
    for (u32 i = 0; i < DIM / 8; i++) {
      multiply(scores[i % 4], queries[0][i / 4], queries[1][i / 4], keys[i]);
    }
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      float x[8], top = most[half];
#pragma unroll
      for (u32 i = 0; i < 8; i++) {
        const u32 key = start + t * 8 + i;
        const bool is_seen = key <= lasts[half] && key >= first_seen(p, lasts[half]);
        x[i] = is_seen ? __fmul_rn(scores[i / 2][half * 2 + i % 2], p.scale * LOG2_E) : 2 * LOWEST;
        top = fmaxf(top, x[i]);
      }
      top = warp_all_reduce(quad, top, Max());
      kept[half] = exp2f(most[half] - top);
      most[half] = top;
      total[half] = __fmul_rn(total[half], kept[half]);
#pragma unroll
      for (u32 i = 0; i < 8; i++) total[half] += x[i] = exp2f(x[i] - top);
      weights[half] = to_bf16_octet(x);
    }
#pragma unroll
    for (u32 i = 0; i < DIM / 8; i++) {
#pragma unroll
      for (u32 j = 0; j < 4; j++) sums[i][j] *= kept[j / 2];
      multiply(sums[i], weights[0], weights[1], values[i]);
    }
  }
#pragma unroll
  for (u32 half = 0; half < 2; half++) {
    float* row = merged[warp][g + half * 8];
    const float whole = warp_all_reduce(quad, total[half], Sum());
    if (t < 2) row[DIM + t] = t == 0 ? most[half] : whole;
#pragma unroll
    for (u32 i = 0; i < DIM / 4; i++) row[i / 2 * 8 + t * 2 + i % 2] = sums[i / 2][half * 2 + i % 2];
  }
  __syncthreads();
  for (u32 row = warp; row < count; row += WARPS) {
    float top = LOWEST, whole = 0, sum[DIM / WARP] = {};
#pragma unroll
    for (u32 w = 0; w < WARPS; w++) top = fmaxf(top, merged[w][row][DIM]);
#pragma unroll
    for (u32 w = 0; w < WARPS; w++) {
      const float* part = merged[w][row];
      const float share = exp2f(part[DIM] - top);
      whole = fmaf(share, part[DIM + 1], whole);
#pragma unroll
      for (u32 i = 0; i < DIM / WARP; i++) sum[i] = fmaf(share, part[i * WARP + lane], sum[i]);
    }
#pragma unroll
    for (u32 i = 0; i < DIM / WARP; i++) p.output[place(row) + i * WARP + lane] = sum[i] / whole;
  }
}

KERNEL(attend_bf16_64, 128, 2)(const PagedAttentionParams p) { attend<64>(p); }
KERNEL(attend_bf16_128, 128, 2)(const PagedAttentionParams p) { attend<128>(p); }
