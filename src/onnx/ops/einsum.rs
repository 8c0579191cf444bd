//! Einstein sums, as one batched matrix product for each further operand.

use super::Handler::One;
use super::{NodeContext, OpTable};
use crate::error::{Result, ensure, error};
use crate::graph::Value;
use crate::onnx::budget::check_count;
use crate::tensor::{DType, Dim, element_count};

pub(super) const OPS: OpTable = &[("Einsum", One(einsum))];

const MAX_TERMS: usize = 100;

/// A letter or, for an axis under `...`, how far it is from the end of those.
type Label = u8;

struct Term {
    value: Value,
    labels: Vec<Label>,
}

fn parse(text: &str, unnamed: usize) -> Result<Vec<Label>> {
    let (before, after) = text.split_once("...").map_or((text, None), |(a, b)| (a, Some(b)));
    let letters = || before.bytes().chain(after.unwrap_or("").bytes());
    ensure!(
        letters().all(|letter| letter.is_ascii_alphabetic()),
        InvalidGraph,
        "`{text}` is not a term"
    );
    let dots = (0..unnamed as u8).rev().filter(|_| after.is_some());
    Ok(before.bytes().chain(dots).chain(after.unwrap_or("").bytes()).collect())
}

fn einsum(c: &mut NodeContext) -> Result<Value> {
    let (equation, values) = (c.text("equation", "").replace(' ', ""), c.args()?);
    check_count(values.len(), MAX_TERMS, "terms")?;
    let (left, right) =
        equation.split_once("->").map_or((&equation[..], None), |(a, b)| (a, Some(b)));
    ensure!(
        left.split(',').count() == values.len(),
        InvalidGraph,
        "it needs a term for each input"
    );
    let (mut terms, mut unnamed) = (Vec::new(), 0);
    for (text, value) in left.split(',').zip(values) {
        let own = c.rank(value)?.saturating_sub(parse(text, 0)?.len());
        let labels = parse(text, own)?;
        ensure!(labels.len() == c.rank(value)?, InvalidGraph, "`{text}` does not suit its input");
        unnamed = unnamed.max(own);
        terms.push(diagonals(c, Term { value, labels })?);
    }
    let once =
        (b'A'..=b'z').filter(|letter| left.bytes().filter(|other| other == letter).count() == 1);
    let wanted = right.map_or_else(
        || Ok(parse("...", unnamed)?.into_iter().chain(once).collect()),
        |text| parse(text, unnamed),
    )?;

    let mut total = terms.remove(0);
    while !terms.is_empty() {
        let next = terms.remove(0);
        let later: Vec<Label> =
            terms.iter().flat_map(|term| &term.labels).chain(&wanted).copied().collect();
        total = contract(c, total, next, &later)?;
    }
    arranged(c, &total, &wanted)
}

/// Takes the diagonal over each label that comes twice.
fn diagonals(c: &mut NodeContext, Term { mut value, mut labels }: Term) -> Result<Term> {
    while let Some((first, second)) = (0..labels.len()).find_map(|second| {
        Some((labels[..second].iter().position(|&label| label == labels[second])?, second))
    }) {
        let moved = c.move_axis(value, second, labels.len())?;
        let moved = c.move_axis(moved, first, labels.len())?;
        let mut shape = c.shape(moved)?;
        let side = shape.split_off(shape.len() - 2).swap_remove(0);
        let flat = c.reshape(moved, &[&shape[..], &[&side * &side]].concat())?;
        let (counting, step) = (c.iota(&side)?, c.size(side + 1)?);
        value = c.expr(flat.gather(counting * step, -1))?;
        let label = labels.remove(second);
        labels.remove(first);
        labels.push(label);
    }
    Ok(Term { value, labels })
}

/// Transposes a term to these axes in this order, and sums over the others.
fn arranged(c: &mut NodeContext, term: &Term, wanted: &[Label]) -> Result<Value> {
    let axis_of = |label: &Label| term.labels.iter().position(|own| own == label);
    let kept: Option<Vec<usize>> = wanted.iter().map(axis_of).collect();
    let mut order =
        kept.ok_or_else(|| error!(InvalidGraph, "its result has a label that no input has"))?;
    order.extend((0..term.labels.len()).filter(|&axis| !wanted.contains(&term.labels[axis])));
    let moved = c.transpose(term.value, &order)?;
    c.sum(moved, &Vec::from_iter(wanted.len() as isize..order.len() as isize))
}

/// Multiplies two terms, and sums over the labels that are not needed `later`.
fn contract(c: &mut NodeContext, a: Term, b: Term, later: &[Label]) -> Result<Term> {
    let those = |term: &Term, other: &Term, is_shared: bool, is_kept: bool| {
        let fits = |label: &&Label| {
            other.labels.contains(label) == is_shared && later.contains(label) == is_kept
        };
        term.labels.iter().filter(fits).copied().collect::<Vec<_>>()
    };
    let (batch, inner) = (those(&a, &b, true, true), those(&a, &b, true, false));
    let (rows, columns) = (those(&a, &b, false, true), those(&b, &a, false, true));
    let (mut factors, mut free) = (Vec::new(), Vec::<Dim>::new());
    for (term, own) in [(&a, &rows), (&b, &columns)] {
        let value = arranged(c, term, &[&batch[..], own, &inner].concat())?;
        let shape = c.shape(value)?;
        let (leading, (own, summed)) =
            (&shape[..batch.len()], shape[batch.len()..].split_at(own.len()));
        free.extend_from_slice(own);
        factors.push(
            c.reshape(value, &[leading, &[element_count(own), element_count(summed)]].concat())?,
        );
    }
    let product = if c.dtype(a.value)? == DType::F32 {
        let transposed = c.move_axis(factors[1], batch.len(), batch.len() + 1)?;
        c.matmul(factors[0], transposed)?
    } else {
        c.expr((factors[0].unsqueeze(-2) * factors[1].unsqueeze(-3)).sum(&[-1]))?
    };
    let shape = [&c.shape(product)?[..batch.len()], &free].concat();
    Ok(Term { value: c.reshape(product, &shape)?, labels: [batch, rows, columns].concat() })
}
