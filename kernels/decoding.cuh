// What the kernels of paged attention share. src/graph/decoding.rs explains the operands.
#pragma once
#include "common.cuh"

constexpr u32 PAGE_TOKENS = 16;

struct TokenSpan {
  u32 first_token, tokens, position, first_page;
};

// A block takes the span of its first index in the grid.
struct PagedAttentionParams {
  const float *queries, *keys, *values;
  // This is null in a layer with no rotary embedding.
  const float* rotations;
  const TokenSpan* spans;
  // The address of each page.
  const u64* pages;
  float* output;
  // `first_head` counts the key heads of the layers before this one.
  u32 heads, kv_heads, head_dim, padded_dim, first_head, window;
  float scale;
};

// Where a key head's keys start, in the page of a sequence that holds `position`. Its values follow.
template <class Element>
INLINE Element* head_in_page(const PagedAttentionParams& p, const TokenSpan& span, u32 kv_head,
                             u32 position) {
  Element* page = (Element*)p.pages[span.first_page + position / PAGE_TOKENS];
  return page + (p.first_head + kv_head) * 2 * PAGE_TOKENS * p.padded_dim;
}

// One element of a token's query or key, after the rotary embedding.
INLINE float rotated(const PagedAttentionParams& p, u32 token, const float* head, u32 index) {
  if (!p.rotations) return head[index];
  const u32 half = p.head_dim / 2, pair = index < half ? index : index - half;
  const float* cosine = p.rotations + token * p.head_dim + pair;
  const float partner = index < half ? -head[index + half] : head[pair];
  return fmaf(head[index], cosine[0], partner * cosine[half]);
}

INLINE u32 first_seen(const PagedAttentionParams& p, u32 position) {
  return position < p.window ? 0 : position + 1 - p.window;
}

// Passes on each slot and index of the span, for the key head of the grid's second index, with the
// key's and the value's element.
template <class Put>
INLINE void for_each_new_element(const PagedAttentionParams& p, const TokenSpan& span, Put put) {
  for (u32 at = threadIdx.x; at < span.tokens * p.head_dim; at += THREADS) {
    const u32 nth = at / p.head_dim, index = at % p.head_dim, token = span.first_token + nth;
    const u32 start = (token * p.kv_heads + blockIdx.y) * p.head_dim;
    put(span.position % PAGE_TOKENS + nth, index, rotated(p, token, p.keys + start, index),
        p.values[start + index]);
  }
}
