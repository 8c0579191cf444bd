//! Loops over a symbolic length.
//!
//! A loop's body lies among the other nodes. So every pass works on it unchanged, and whatever in
//! it is loop-invariant, such as packing a weight, is computed outside.

use super::{GraphBuilder, Op, ScanOp, Value};
use crate::error::Result;

/// The carries for the next iteration, and the values to stack.
type CarriesAndOutputs = (Vec<Value>, Vec<Value>);

impl GraphBuilder {
    /// Repeats `body` for each slice of the `sequences` along axis 0, from the last if `reverse`.
    ///
    /// The body is built once. It gets one iteration's slices and carries, and gives the next
    /// carries and any values to keep. The result is the last carries, and the kept values stacked
    /// along a new axis 0. Scans do not nest.
    ///
    /// ```
    /// # use steadygraph::{DType, GraphBuilder, shape};
    /// # let mut builder = GraphBuilder::new();
    /// let rewards = builder.input("rewards", DType::F32, shape!["steps"])?;
    /// let zero = builder.expr(0.0)?;
    /// let (_, returns) = builder.scan(&[rewards], &[zero], true, |builder, reward, later| {
    ///     let total = builder.expr(reward[0] + 0.99 * later[0])?;
    ///     Ok((vec![total], vec![total]))
    /// })?;
    /// assert_eq!(builder.shape(returns[0])?, shape!["steps"]);
    /// # Ok::<(), steadygraph::Error>(())
    /// ```
    #[track_caller]
    pub fn scan(
        &mut self,
        sequences: &[Value],
        initial: &[Value],
        reverse: bool,
        body: impl FnOnce(&mut Self, &[Value], &[Value]) -> Result<CarriesAndOutputs>,
    ) -> Result<CarriesAndOutputs> {
        let open = self.begin_scan(sequences, initial)?;
        let outcome = body(self, &open.items, &open.carries);
        self.end_scan(open, reverse, outcome)
    }

    /// As [`scan`](Self::scan), but a single iteration is built with no loop, and so with no copies.
    /// The body must give carries of the shapes that it gets.
    #[track_caller]
    pub(super) fn scan_or_inline(
        &mut self,
        sequences: &[Value],
        initial: &[Value],
        reverse: bool,
        body: impl FnOnce(&mut Self, &[Value], &[Value]) -> Result<CarriesAndOutputs>,
    ) -> Result<CarriesAndOutputs> {
        if !self.shape(sequences[0])?.first().is_some_and(|length| length.is(1)) {
            return self.scan(sequences, initial, reverse, body);
        }
        let items: Result<Vec<_>> = sequences.iter().map(|&it| self.squeeze(it, 0)).collect();
        let (next, kept) = body(self, &items?, initial)?;
        Ok((next, kept.into_iter().map(|it| self.unsqueeze(it, 0)).collect::<Result<_>>()?))
    }

    #[track_caller]
    pub(crate) fn begin_scan(
        &mut self,
        sequences: &[Value],
        initial: &[Value],
    ) -> Result<OpenScan> {
        self.require(self.open_scan.is_none(), "scans do not nest")?;
        let first = sequences.first().map(|&first| self.shape(first)).transpose()?;
        let Some(length) = first.and_then(|shape| shape.into_iter().next()) else {
            return Err(self.invalid("a scan needs a sequence with at least one axis"));
        };
        let (scan, mut items, mut carries) = (self.nodes().len(), Vec::new(), Vec::new());
        for &sequence in sequences {
            let mut shape = self.shape(sequence)?;
            shape.iter_mut().take(1).for_each(|own| *own = length.clone());
            let sequence = self.reshape(sequence, &shape)?;
            items.push(self.apply(Op::Scan(ScanOp::Item { scan }), &[sequence])?);
        }
        for (index, &initial) in initial.iter().enumerate() {
            carries.push(self.apply(Op::Scan(ScanOp::Carry { scan, index }), &[initial])?);
        }
        self.open_scan = Some(scan);
        Ok(OpenScan { scan, length, items, carries })
    }

    #[track_caller]
    pub(crate) fn end_scan(
        &mut self,
        OpenScan { scan, length, carries, .. }: OpenScan,
        reverse: bool,
        outcome: Result<CarriesAndOutputs>,
    ) -> Result<CarriesAndOutputs> {
        self.open_scan = None;
        let (next, kept) = outcome?;
        let (given, wanted) = (next.len(), carries.len());
        self.require(given == wanted, format_args!("the body gives {given} carries for {wanted}"))?;
        let mut operands = Vec::new();
        for (&carry, next) in carries.iter().zip(next) {
            operands.extend([carry, self.broadcast(next, &self.shape(carry)?)?]);
        }
        operands.extend(&kept);
        let op = ScanOp::Loop { scan, length: length.clone(), carries: carries.len(), reverse };
        let loop_node = self.apply(Op::Scan(op), &operands)?;
        let (mut last, mut stacked) = (Vec::new(), Vec::new());
        for carry in carries {
            last.push(self.apply(Op::Scan(ScanOp::Last), &[loop_node, carry])?);
        }
        for value in kept {
            let op = ScanOp::Stacked { length: length.clone() };
            stacked.push(self.apply(Op::Scan(op), &[loop_node, value])?);
        }
        Ok((last, stacked))
    }
}

/// A scan whose body is being built.
pub(crate) struct OpenScan {
    scan: usize,
    length: crate::tensor::Dim,
    pub(crate) items: Vec<Value>,
    pub(crate) carries: Vec<Value>,
}
