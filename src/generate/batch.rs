//! The inputs of one step. Sequences' lengths are data in them, so that shapes repeat.

use crate::error::Result;
use crate::graph::decoding::{PAGE_TOKENS, SampleSettings, TokenSpan, words_of};
use crate::tensor::TensorView;
use bytemuck::{Zeroable, cast_slice};
use std::ops::Range;

#[derive(Default)]
pub(super) struct Batch {
    tokens: Vec<i32>,
    positions: Vec<f32>,
    spans: Vec<TokenSpan>,
    pages: Vec<i64>,
    /// The tokens after which one is sampled.
    rows: Vec<i32>,
    settings: Vec<SampleSettings>,
}

impl Batch {
    pub(super) fn clear(&mut self) {
        self.tokens.clear();
        self.positions.clear();
        self.spans.clear();
        self.pages.clear();
        self.rows.clear();
        self.settings.clear();
    }

    pub(super) fn tokens(&self) -> usize {
        self.tokens.len()
    }

    pub(super) fn rows(&self) -> usize {
        self.rows.len()
    }

    /// Adds consecutive positions of a sequence. `at` gives the token at a position, and how the next
    /// one is chosen if that is wanted.
    pub(super) fn add(
        &mut self,
        pages: impl Iterator<Item = i64>,
        positions: Range<usize>,
        at: impl Fn(usize) -> (u32, Option<SampleSettings>),
    ) {
        let first_page = self.pages.len() as u32;
        self.pages.extend(pages.take(positions.end.div_ceil(PAGE_TOKENS)));
        for position in positions.clone() {
            let ((token, settings), index) = (at(position), self.tokens.len());
            if position == positions.start || position.is_multiple_of(PAGE_TOKENS) {
                let tokens =
                    (positions.end - position).min(PAGE_TOKENS - position % PAGE_TOKENS) as u32;
                let (first_token, position) = (index as u32, position as u32);
                self.spans.push(TokenSpan { first_token, tokens, position, first_page });
            }
            self.tokens.push(token as i32);
            self.positions.push(position as f32);
            self.rows.extend(settings.map(|_| index as i32));
            self.settings.extend(settings);
        }
    }

    /// Pads every length to one of few, so that a GPU replays a graph that it has.
    pub(super) fn pad_to_buckets(&mut self) {
        const FEWEST_PAGES: usize = 1024;
        let bucket = |length: usize| match length {
            ..=32 => length.next_power_of_two(),
            _ => length.next_multiple_of((length.next_power_of_two() / 8).max(32)),
        };
        self.tokens.resize(bucket(self.tokens.len()), 0);
        self.positions.resize(self.tokens.len(), 0.0);
        self.spans.resize(bucket(self.spans.len()), TokenSpan::default());
        self.pages.resize(self.pages.len().next_power_of_two().max(FEWEST_PAGES), 0);
        self.rows.resize(bucket(self.rows.len()), 0);
        self.settings.resize(self.rows.len(), SampleSettings::zeroed());
    }

    pub(super) fn inputs(&self) -> Result<[TensorView<'_>; 6]> {
        let Self { tokens, positions, spans, pages, rows, settings } = self;
        Ok([
            TensorView::new(tokens, &[tokens.len()])?,
            TensorView::new(positions, &[positions.len(), 1])?,
            TensorView::new::<i32>(cast_slice(spans), &[spans.len(), words_of::<TokenSpan>()])?,
            TensorView::new(pages, &[pages.len()])?,
            TensorView::new(rows, &[rows.len()])?,
            TensorView::new::<i32>(
                cast_slice(settings),
                &[rows.len(), words_of::<SampleSettings>()],
            )?,
        ])
    }
}
