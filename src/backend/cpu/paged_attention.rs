//! Causal attention over a paged cache, for prompts and decoding alike.
//!
//! In a page, a head's keys lie as `[head_dim, tokens]` and its values as `[tokens, head_dim]`, so both
//! products broadcast one operand and load the other. Keys are taken in blocks at fixed positions,
//! with an online softmax, and a hidden key adds exactly nothing. So a query's bits depend on its own
//! position alone.
#![allow(unsafe_code)]

use super::frame::Frame;
use super::isa::Isa;
use super::math;
use super::simd::{CACHE_LINE, load, prefetch_near, store};
use super::threads::{Scratch, SharedOutput, Team, bump};
use super::vector::Vector;
use crate::backend::refusal::no_cache;
use crate::compile::kernel::PagedAttention;
use crate::error::Result;
use crate::graph::decoding::{AttentionLayer, PAGE_TOKENS, TokenSpan};
use crate::memory::PagedCache;
use std::ops::Range;

/// The keys of one round of the online softmax.
const BLOCK: usize = 4 * PAGE_TOKENS;
/// The queries that share a pass over the keys. Their state has to fit the scratch memory.
const QUERIES_PER_PASS: usize = 24;
/// A tile of this many queries and vectors fills 16 registers.
const TILE_ROWS: usize = 3;
const TILE_VECTORS: usize = 4;

struct Attention<'a> {
    layer: AttentionLayer,
    queries: &'a [f32],
    keys: &'a [f32],
    values: &'a [f32],
    rotations: Option<&'a [f32]>,
    pages: &'a [i64],
    cache: &'a PagedCache,
}

/// One query's online softmax.
#[derive(Clone, Copy)]
struct Softmax<I: Isa> {
    position: usize,
    max: f32,
    /// Each lane sums the weights of its own keys.
    totals: I::Vector,
}

#[inline(never)]
pub(super) fn run<I: Isa>(
    isa: I,
    kernel: &PagedAttention,
    frame: &Frame,
    output: &mut [u8],
    team: &mut Team,
) -> Result<()> {
    let (layer, cache) = (kernel.layer, frame.cache.ok_or_else(no_cache)?);
    assert!((layer.index + 1) * layer.kv_heads * layer.head_elements() * 4 <= cache.page_bytes());
    let attention = Attention {
        layer,
        queries: frame.elements(&kernel.queries),
        keys: frame.elements(&kernel.keys),
        values: frame.elements(&kernel.values),
        rotations: kernel.rotations.as_ref().map(|view| frame.elements(view)),
        pages: frame.elements(&kernel.pages),
        cache,
    };
    let spans: &[TokenSpan] = bytemuck::cast_slice(frame.elements::<u32>(&kernel.spans));
    let (tasks, output) =
        (spans.len() * layer.kv_heads, SharedOutput::new(bytemuck::cast_slice_mut(output)));
    let task = |index: usize| (&spans[index % spans.len()], index / spans.len());
    // Storing touches a cache line for each element of a key.
    team.for_each(tasks * layer.head_dim * 256, tasks, |index, _| {
        // SAFETY: no two spans of a step have the same position of the same page.
        isa.vectorize(
            #[inline(always)]
            || unsafe { attention.store(task(index)) },
        );
    });
    // With few queries, reading the keys takes longer than the arithmetic.
    let scores = |span: &TokenSpan| {
        (span.tokens as usize * layer.group()).max(16) * (span.position + span.tokens) as usize
    };
    let cost = spans.iter().map(scores).sum::<usize>() * 2 * layer.kv_heads * layer.head_dim;
    team.for_each(cost, tasks, |index, scratch| {
        let (span, head) = task(index);
        let count = span.tokens as usize * layer.group();
        for first in (0..count).step_by(QUERIES_PER_PASS) {
            let rows = first..count.min(first + QUERIES_PER_PASS);
            isa.vectorize(
                #[inline(always)]
                // SAFETY: the cache is only read now, and no two spans have the same token.
                || unsafe {
                    attention.attend(
                        isa,
                        [(span, head), task((index + 1) % tasks)],
                        rows,
                        &output,
                        scratch,
                    )
                },
            );
        }
    });
    Ok(())
}

impl Attention<'_> {
    /// Where a key head's keys start in the page of a sequence that holds `position`.
    #[inline(always)]
    fn head_in_page(&self, (span, head): (&TokenSpan, usize), position: usize) -> *mut f32 {
        let page = self.pages[span.first_page as usize + position / PAGE_TOKENS];
        let start: *mut f32 =
            std::ptr::with_exposed_provenance_mut(self.cache.address(page as usize) as usize);
        start.wrapping_add(
            (self.layer.index * self.layer.kv_heads + head) * self.layer.head_elements(),
        )
    }

    /// The pages of the block from `start` on. Past the span's own page it repeats that one, whose
    /// scores are then hidden.
    #[inline(always)]
    fn pages_of(
        &self,
        task: (&TokenSpan, usize),
        start: usize,
    ) -> [*const f32; BLOCK / PAGE_TOKENS] {
        let mut pages = [std::ptr::null(); BLOCK / PAGE_TOKENS];
        for (page, position) in pages.iter_mut().zip((start..).step_by(PAGE_TOKENS)) {
            *page = self.head_in_page(task, position.min(task.0.position as usize));
        }
        pages
    }

    /// Passes each element of a token's head to `put`, after the rotary embedding.
    #[inline(always)]
    fn rotate(&self, token: usize, head: &[f32], mut put: impl FnMut(usize, f32)) {
        let Some(rotations) = self.rotations else {
            return head.iter().enumerate().for_each(|(index, &x)| put(index, x));
        };
        let half = head.len() / 2;
        let (cosines, sines) = rotations[token * head.len()..][..head.len()].split_at(half);
        let pairs = head[..half].iter().zip(&head[half..]).zip(cosines.iter().zip(sines));
        for (index, ((x, y), (cos, sin))) in pairs.enumerate() {
            put(index, x * cos - y * sin);
            put(index + half, y * cos + x * sin);
        }
    }

    /// # Safety
    /// Nothing else touches the span's positions in its page.
    #[inline(always)]
    unsafe fn store(&self, (span, head): (&TokenSpan, usize)) {
        let (AttentionLayer { kv_heads, head_dim, .. }, padded) =
            (self.layer, self.layer.padded_dim());
        let first_slot = span.position as usize % PAGE_TOKENS;
        assert!(first_slot + span.tokens as usize <= PAGE_TOKENS);
        for (token, slot) in
            (span.first_token as usize..).zip(first_slot..).take(span.tokens as usize)
        {
            let keys = self.head_in_page((span, head), span.position as usize);
            let start = (token * kv_heads + head) * head_dim;
            let (key, value) = (&self.keys[start..][..head_dim], &self.values[start..][..head_dim]);
            // SAFETY: the page has this layer and head, and the caller vouches for the slot.
            unsafe {
                self.rotate(token, key, |index, x| *keys.add(index * PAGE_TOKENS + slot) = x);
                keys.add((PAGE_TOKENS + slot) * padded).copy_from(value.as_ptr(), head_dim);
            }
        }
    }

    /// Computes some of the queries of a span and a key head, which count by token and then by head.
    ///
    /// # Safety
    /// Nothing writes the cache, and nothing else touches the output of these queries.
    #[inline(always)]
    unsafe fn attend<I: Isa>(
        &self,
        isa: I,
        [task @ (span, head), next_task]: [(&TokenSpan, usize); 2],
        rows: Range<usize>,
        output: &SharedOutput<f32>,
        scratch: &mut Scratch,
    ) {
        let AttentionLayer { heads, head_dim, window, .. } = self.layer;
        let (group, padded) = (self.layer.group(), self.layer.padded_dim());
        let token = |row: usize| span.first_token as usize + row / group;
        let place = |row: usize| (token(row) * heads + head * group + row % group) * head_dim;
        let mut scratch = scratch.as_flattened_mut();
        let [queries, sums]: [&mut [f32]; 2] =
            [(); 2].map(|()| bump(&mut scratch, rows.len() * padded));
        let scores: &mut [[f32; BLOCK]] = bump(&mut scratch, TILE_ROWS);
        let mut softmaxes =
            [Softmax::<I> { position: 0, max: f32::MIN, totals: isa.splat(0.0) }; QUERIES_PER_PASS];
        let (softmaxes, factor) = (&mut softmaxes[..rows.len()], (head_dim as f32).sqrt().recip());
        for (row, (query, softmax)) in
            rows.clone().zip(queries.chunks_mut(padded).zip(&mut *softmaxes))
        {
            let given = &self.queries[place(row)..][..head_dim];
            self.rotate(token(row), given, |index, x| query[index] = x * factor);
            softmax.position = span.position as usize + row / group;
        }
        sums.fill(0.0);

        let first_seen =
            |position: usize| window.map_or(0, |keys| (position + 1).saturating_sub(keys));
        let last = softmaxes[rows.len() - 1].position;
        for start in (first_seen(softmaxes[0].position) / BLOCK * BLOCK..=last).step_by(BLOCK) {
            let pages = self.pages_of(task, start);
            let next = match start + BLOCK <= last {
                true => self.pages_of(task, start + BLOCK),
                false => self.pages_of(next_task, 0),
            };
            let length = BLOCK.min(last + 1 - start).next_multiple_of(PAGE_TOKENS);
            let tiles = queries.chunks(TILE_ROWS * padded).zip(sums.chunks_mut(TILE_ROWS * padded));
            for ((queries, sums), softmaxes) in tiles.zip(softmaxes.chunks_mut(TILE_ROWS)) {
                let block = Block { pages, next, length, head_dim, padded };
                let keys = BLOCK.min(softmaxes[softmaxes.len() - 1].position + 1 - start);
                // SAFETY: the pages have this layer and head.
                unsafe {
                    match softmaxes.len() {
                        1 => block.score::<I, 1>(isa, queries, scores),
                        2 => block.score::<I, 2>(isa, queries, scores),
                        _ => block.score::<I, TILE_ROWS>(isa, queries, scores),
                    }
                }
                let each = softmaxes.iter_mut().zip(scores.iter_mut().zip(sums.chunks_mut(padded)));
                for (softmax, (scores, sums)) in each {
                    let seen = first_seen(softmax.position).saturating_sub(start)
                        ..softmax.position + 1 - start;
                    softmax.add_block(isa, &mut scores[..length], seen, sums);
                }
                // SAFETY: as above.
                unsafe {
                    match softmaxes.len() {
                        1 => block.add_values::<I, 1>(isa, scores, keys, sums),
                        2 => block.add_values::<I, 2>(isa, scores, keys, sums),
                        _ => block.add_values::<I, TILE_ROWS>(isa, scores, keys, sums),
                    }
                }
            }
        }
        for (row, (sums, softmax)) in rows.zip(sums.chunks(padded).zip(softmaxes)) {
            // SAFETY: passed on from the caller.
            let output = unsafe { output.part(place(row), head_dim) };
            let factor = softmax.totals.reduce_sum().recip();
            output.iter_mut().zip(sums).for_each(|(to, sum)| *to = sum * factor);
        }
    }
}

impl<I: Isa> Softmax<I> {
    /// Turns a block's scores into weights, and rescales what the earlier blocks have summed.
    #[inline(always)]
    fn add_block(&mut self, isa: I, scores: &mut [f32], seen: Range<usize>, sums: &mut [f32]) {
        if seen.start > 0 || seen.end < scores.len() {
            for (key, score) in (0u32..).zip(&mut *scores) {
                let is_seen = key >= seen.start as u32 && key < seen.end as u32;
                *score = if is_seen { *score } else { f32::NEG_INFINITY };
            }
        }
        let mut maxima = isa.splat(self.max);
        for lanes in scores.chunks_exact(I::LANES) {
            maxima = maxima.max(isa.load(lanes));
        }
        let max = maxima.reduce_max();
        let kept = math::exp(isa, isa.splat(self.max - max));
        for lanes in sums.chunks_exact_mut(I::LANES) {
            (isa.load(lanes) * kept).store_slice(lanes);
        }
        (self.max, self.totals) = (max, self.totals * kept);
        for lanes in scores.chunks_exact_mut(I::LANES) {
            let weights = math::exp(isa, isa.load(lanes) - isa.splat(max));
            weights.store_slice(lanes);
            self.totals += weights;
        }
    }
}

/// The pages of one block of keys.
struct Block {
    pages: [*const f32; BLOCK / PAGE_TOKENS],
    /// Those whose keys are read next.
    next: [*const f32; BLOCK / PAGE_TOKENS],
    /// The keys up to the end of the queries' own page.
    length: usize,
    head_dim: usize,
    padded: usize,
}

// Indexing by constants is what lets the compiler keep the arrays in registers.
#[allow(clippy::needless_range_loop)]
impl Block {
    /// # Safety
    /// The pages are readable.
    #[inline(always)]
    unsafe fn score<I: Isa, const ROWS: usize>(
        &self,
        isa: I,
        queries: &[f32],
        scores: &mut [[f32; BLOCK]],
    ) {
        let (queries, scores) = (queries[..ROWS * self.padded].as_ptr(), &mut scores[..ROWS]);
        for first in (0..self.length).step_by(TILE_VECTORS * I::LANES) {
            let key = |vector: usize| first + vector * I::LANES;
            let columns: [_; TILE_VECTORS] = std::array::from_fn(|it| {
                self.pages[key(it) / PAGE_TOKENS].wrapping_add(key(it) % PAGE_TOKENS)
            });
            let mut tile = [[isa.splat(0.0); TILE_VECTORS]; ROWS];
            for index in 0..self.head_dim {
                // The values come from memory while the keys are multiplied.
                for vector in (0..TILE_VECTORS).step_by(CACHE_LINE / I::LANES) {
                    prefetch_near(
                        columns[vector].wrapping_add((self.padded + index) * PAGE_TOKENS),
                    );
                }
                // SAFETY: each query has `head_dim` elements, and each page as many rows of keys.
                unsafe {
                    add_outer_product(
                        isa,
                        &mut tile,
                        (queries.add(index), self.padded),
                        columns,
                        index * PAGE_TOKENS,
                    )
                };
            }
            for row in 0..ROWS {
                for vector in 0..TILE_VECTORS {
                    // SAFETY: the slice has a vector.
                    unsafe {
                        store::<I>(
                            tile[row][vector],
                            scores[row][key(vector)..][..I::LANES].as_mut_ptr(),
                        )
                    };
                }
            }
        }
    }

    /// Adds the weighted values of the first `keys` keys. Later slots may hold anything.
    ///
    /// # Safety
    /// The pages are readable.
    #[inline(always)]
    unsafe fn add_values<I: Isa, const ROWS: usize>(
        &self,
        isa: I,
        weights: &[[f32; BLOCK]],
        keys: usize,
        sums: &mut [f32],
    ) {
        let (weights, sums) =
            (weights[..ROWS].as_ptr().cast(), sums[..ROWS * self.padded].as_mut_ptr());
        let whole = self.padded - self.padded % (TILE_VECTORS * I::LANES);
        // SAFETY: the columns lie within the padded rows.
        unsafe {
            for column in (0..whole).step_by(TILE_VECTORS * I::LANES) {
                self.add_columns::<I, ROWS, TILE_VECTORS>(isa, (weights, keys), column, sums);
            }
            for column in (whole..self.padded).step_by(I::LANES) {
                self.add_columns::<I, ROWS, 1>(isa, (weights, keys), column, sums);
            }
        }
    }

    /// # Safety
    /// The weights and the sums have `ROWS` rows, and the sums and the values have these columns.
    #[inline(always)]
    unsafe fn add_columns<I: Isa, const ROWS: usize, const VECTORS: usize>(
        &self,
        isa: I,
        (weights, keys): (*const f32, usize),
        column: usize,
        sums: *mut f32,
    ) {
        let sum = |row: usize, vector: usize| {
            sums.wrapping_add(row * self.padded + column + vector * I::LANES)
        };
        let mut tile = [[isa.splat(0.0); VECTORS]; ROWS];
        // SAFETY: passed on from the caller.
        unsafe {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    tile[row][vector] = load(isa, sum(row, vector));
                }
            }
            for page in 0..keys.div_ceil(PAGE_TOKENS) {
                let (first, values) =
                    (page * PAGE_TOKENS, self.pages[page].add(PAGE_TOKENS * self.padded + column));
                let columns = std::array::from_fn(|vector| values.add(vector * I::LANES));
                for slot in 0..PAGE_TOKENS.min(keys - first) {
                    // The next keys come from memory while the values are multiplied.
                    for line in (0..VECTORS * I::LANES).step_by(CACHE_LINE) {
                        prefetch_near(
                            self.next[page].wrapping_add(
                                column * PAGE_TOKENS + slot * VECTORS * I::LANES + line,
                            ),
                        );
                    }
                    add_outer_product(
                        isa,
                        &mut tile,
                        (weights.add(first + slot), BLOCK),
                        columns,
                        slot * self.padded,
                    );
                }
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    store::<I>(tile[row][vector], sum(row, vector));
                }
            }
        }
    }
}

/// # Safety
/// `left` has `ROWS` elements at its stride, and each of `right` has a vector at `offset`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn add_outer_product<I: Isa, const ROWS: usize, const VECTORS: usize>(
    isa: I,
    tile: &mut [[I::Vector; VECTORS]; ROWS],
    (left, stride): (*const f32, usize),
    right: [*const f32; VECTORS],
    offset: usize,
) {
    for vector in 0..VECTORS {
        // SAFETY: passed on from the caller.
        let column = unsafe { load(isa, right[vector].add(offset)) };
        for row in 0..ROWS {
            // SAFETY: passed on from the caller.
            let factor = isa.splat(unsafe { *left.add(row * stride) });
            tile[row][vector] = factor.mul_add(column, tile[row][vector]);
        }
    }
}
