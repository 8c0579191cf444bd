//! The cases at a precision that rounds the operands of products.

use super::reference::Reference;
use super::{Case, magnitude};
use crate::backend::Sizing;
use crate::backend::cuda::AnyGpu;
use crate::compile::kernel::Kernel;
use crate::graph::{Node, Op};
use crate::tensor::fixed_extents;
use crate::{DType, Precision, Tensor};

fn rounded(x: f32, precision: Precision) -> f32 {
    match precision {
        Precision::BF16 => half::bf16::from_f32(x).to_f32(),
        Precision::TF32 if x.is_finite() => {
            let step = 2f64.powi(libm::ilogbf(x).max(-126) - 10);
            ((f64::from(x) / step).round() * step) as f32
        }
        _ => x,
    }
}

impl Case {
    /// For each node, whether it is a product whose operands are rounded. Depthwise convolutions,
    /// attention, and products that need no input stay in full `f32`.
    fn rounded_nodes(&self) -> Vec<bool> {
        let (nodes, mut needs_input) = (&self.graph.structure.nodes, Vec::new());
        for node in nodes.iter() {
            let varies = matches!(node.op, Op::Input(_) | Op::Scan(_))
                || fixed_extents(&node.ty.shape).is_none();
            needs_input.push(varies || node.operands.iter().any(|&id| needs_input[id]));
        }
        let compiled = crate::compile::compile(&self.graph.structure, AnyGpu.target(), DType::F32);
        let has_attention =
            compiled.unwrap().steps[0].all_kernels().any(|it| matches!(it, Kernel::Attention(_)));
        let is_rounded = |node: &Node| match node.op {
            Op::MatMul => !(has_attention && needs_input[node.operands[1]]),
            Op::Conv { groups, .. } => {
                let weight = &nodes[node.operands[1]].ty.shape;
                !(groups > 1 && weight[0] == groups.into() && weight[1].is(1))
            }
            _ => false,
        };
        nodes.iter().zip(&needs_input).map(|(node, &varies)| varies && is_rounded(node)).collect()
    }

    /// The reference evaluator's results with rounded operands.
    pub(crate) fn expected_at(&self, precision: Precision) -> Vec<Tensor> {
        let is_rounded = self.rounded_nodes();
        if !is_rounded.contains(&true) {
            return self.expected.clone();
        }
        let round = |id: usize, operand: Tensor| match is_rounded[id] {
            true => {
                let values = operand.as_slice::<f32>().unwrap().iter();
                let values: Vec<f32> = values.map(|&x| rounded(x, precision)).collect();
                Tensor::new(&values, operand.shape()).unwrap()
            }
            false => operand,
        };
        let values = self.input_nodes.iter().copied().zip(self.inputs.iter().cloned()).collect();
        let mut reference =
            Reference { graph: &self.graph, sizes: &self.sizes, values, operand_of: &round };
        self.output_nodes.iter().map(|&node| reference.value(node)).collect()
    }

    /// An operand that was computed may differ in its last bit, and so round the other way. That is
    /// rare, so the errors must stay well below what the rounding itself has changed.
    pub(crate) fn check_rounded(&self, outputs: &[Tensor], wanted: &[Tensor], context: &str) {
        assert_eq!(outputs.len(), wanted.len());
        for (index, (got, wanted)) in outputs.iter().zip(wanted).enumerate() {
            let context = format!("{context}: {}, output {index}", self.name);
            if wanted.dtype() != DType::F32 {
                self.check_output(got, wanted, 0.0, &context);
                continue;
            }
            let [error, effect] = [got, &self.expected[index]].map(|it| distances(it, wanted));
            self.check_output(got, wanted, effect.largest, &context);
            let noise = 1e-5 * magnitude(wanted).max(self.min_scale);
            assert!(
                error.mean <= effect.mean / 4.0 + noise,
                "{context}: off by {} on average, and rounding changes {}\n{}",
                error.mean,
                effect.mean,
                self.graph
            );
        }
    }
}

struct Distances {
    mean: f32,
    largest: f32,
}

/// Between the finite elements.
fn distances(a: &Tensor, b: &Tensor) -> Distances {
    let [a, b] = [a, b].map(|tensor| tensor.as_slice::<f32>().unwrap());
    let each = a.iter().zip(b).map(|(a, b)| (a - b).abs()).filter(|gap| gap.is_finite());
    Distances {
        mean: each.clone().sum::<f32>() / a.len().max(1) as f32,
        largest: each.fold(0.0, f32::max),
    }
}
