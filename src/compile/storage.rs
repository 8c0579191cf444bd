//! Decides how each variable is stored in a bank: raw or packed, and as `f32` or in a narrow type.
//!
//! The graph computes in `f32` throughout. A weight can be narrow because matrix products and gathers
//! widen what they read, and copying and packing only move it.

use super::fusion::Stage;
use super::kernel::{BufferId, Gather, Instruction, Kernel, Map, MatMul, Packing, SizeId};
use super::lowered::{BufferKind, Lowered};
use crate::graph::Structure;
use crate::tensor::DType;

/// Makes gathers read a tied embedding from the copy that is packed for the output layer.
pub(super) fn gather_from_packed(lowered: &mut Lowered) {
    let readers = readers(lowered);
    let mut moved = vec![None; lowered.buffers.len()];
    for &variable in &lowered.variables {
        let (gathers, others): (Vec<_>, Vec<_>) =
            readers[variable].iter().partition(|kernel| matches!(kernel, Kernel::Gather(_)));
        let [&pack] = others[..] else { continue };
        let Some(packing) = packing_by(lowered, pack) else { continue };
        let takes_rows = |kernel: &&Kernel| matches!(kernel, Kernel::Gather(gather) if takes_columns(lowered, gather, packing));
        if gathers.iter().copied().all(takes_rows) {
            moved[variable] = Some((pack.output(), packing));
        }
    }
    for_each_kernel(&mut lowered.kernels, |kernel| {
        if let Kernel::Gather(Gather { indexing, packing, .. }) = kernel
            && let Some((packed, how)) = moved[indexing.data.view.buffer]
        {
            (indexing.data.view.buffer, *packing) = (packed, Some(how));
        }
    });
}

/// Whether the rows that a gather takes are whole columns of the packed matrix.
fn takes_columns(lowered: &Lowered, gather: &Gather, packing: Packing) -> bool {
    let (data, Packing { k, n, by_columns, taps }) = (&gather.indexing.data, packing);
    let sizes = [data.view.offset, data.outer, data.length, data.inner];
    (by_columns && taps == 1 && !gather.indexing.per_element)
        && sizes.map(|size| lowered.sizes[size.0].as_usize()) == [0, 1, n, k].map(Some)
}

/// A variable whose only use is to be packed needs no raw copy: a restore writes the panels
/// directly. Afterwards `lowered.variables` has the buffer that each variable lives in.
pub(super) fn pack_in_place(lowered: &mut Lowered) {
    let readers = readers(lowered);
    let home = |&variable: &BufferId| match readers[variable][..] {
        [pack] if packing_by(lowered, pack).is_some() => pack.output(),
        _ => variable,
    };
    lowered.variables = lowered.variables.iter().map(home).collect();
    let Lowered { variables, buffers, kernels, .. } = lowered;
    variables.iter().for_each(|&home| buffers[home].kind = BufferKind::Variable);
    kernels.retain(|kernel| !matches!(buffers[kernel.output()].kind, BufferKind::Variable));
}

/// How a kernel packs a whole variable, if it does so once for each version.
fn packing_by(lowered: &Lowered, kernel: &Kernel) -> Option<Packing> {
    let is_hoisted = lowered.buffers[kernel.output()].stage == Stage::Assign;
    lowered.packings.get(&kernel.output()).copied().filter(|_| is_hoisted)
}

/// Stores as `dtype` each matrix that is only copied, packed, multiplied by and gathered from, and
/// those copies too. Returns the type in which each variable is stored.
pub(super) fn narrow(lowered: &mut Lowered, graph: &Structure, dtype: DType) -> Vec<DType> {
    let is_narrow = match dtype {
        DType::F32 => vec![false; lowered.buffers.len()],
        _ => narrowable_buffers(lowered, graph),
    };
    for (buffer, _) in lowered.buffers.iter_mut().zip(&is_narrow).filter(|pair| *pair.1) {
        let count = lowered.sizes[buffer.bytes.0].floor_div(DType::F32.size());
        lowered.sizes.push(count * dtype.size());
        buffer.bytes = SizeId(lowered.sizes.len() - 1);
    }
    for_each_kernel(&mut lowered.kernels, |kernel| match kernel {
        Kernel::Map(Map { code, output, .. }) if is_narrow[output.buffer] => {
            if let [(Instruction::Load(from), loaded)] = &mut code[..] {
                (from.dtype, *loaded, output.dtype) = (dtype, dtype, dtype);
            }
        }
        Kernel::Pack(pack) if is_narrow[pack.output] => pack.matrices.dtype = dtype,
        Kernel::MatMul(matmul) if is_narrow[matmul.b] => matmul.b_dtype = dtype,
        Kernel::Gather(Gather { indexing, .. }) if is_narrow[indexing.data.view.buffer] => {
            indexing.data.view.dtype = dtype;
        }
        _ => {}
    });
    let variables = lowered.variables.iter().zip(&graph.variables);
    variables.map(|(&home, info)| if is_narrow[home] { dtype } else { info.dtype() }).collect()
}

fn narrowable_buffers(lowered: &Lowered, graph: &Structure) -> Vec<bool> {
    let buffers = lowered.buffers.iter();
    let mut can_be: Vec<bool> = buffers
        .map(|it| it.stage == Stage::Assign && matches!(it.kind, BufferKind::Computed))
        .collect();
    for (&home, info) in lowered.variables.iter().zip(&graph.variables) {
        // No checkpoint holds a frozen variable, such as a table of rotations, so it stays exact.
        can_be[home] = lowered.buffers[home].stage == Stage::Assign
            && (info.dtype() == DType::F32 && info.shape().len() > 1)
            && !graph.naming.frozen.contains(info.name());
    }
    // A copy has the type of its source, so what rules one of them out spreads to the other.
    let mut copies = vec![Vec::new(); can_be.len()];
    for kernel in all_kernels(lowered) {
        let (mut needs_f32, output) = (kernel.own_reads(), kernel.output());
        let is_copy = matches!(kernel, Kernel::Map(map) if matches!(map.code[..], [(Instruction::Load(_), _)]));
        if is_copy || matches!(kernel, Kernel::Pack(_)) {
            copies[needs_f32[0]].push(output);
            copies[output].push(needs_f32[0]);
            continue;
        }
        let widened = match kernel {
            Kernel::MatMul(MatMul { b, unpacked: None, .. }) => Some(*b),
            Kernel::Gather(gather) => Some(gather.indexing.data.view.buffer),
            _ => None,
        };
        if let Some(index) = needs_f32.iter().position(|&buffer| Some(buffer) == widened) {
            needs_f32.remove(index);
        }
        needs_f32.into_iter().chain(kernel.writes()).for_each(|buffer| can_be[buffer] = false);
    }
    let mut ruled_out: Vec<BufferId> = (0..can_be.len()).filter(|&it| !can_be[it]).collect();
    while let Some(buffer) = ruled_out.pop() {
        ruled_out.extend(copies[buffer].iter().filter(|&&copy| std::mem::take(&mut can_be[copy])));
    }
    can_be
}

/// Every kernel, with a loop's body after the loop.
fn all_kernels(lowered: &Lowered) -> impl Iterator<Item = &Kernel> {
    let commits = lowered.io.iter().flat_map(|io| &io.commit);
    lowered.kernels.iter().chain(commits).flat_map(|kernel| match kernel {
        Kernel::Loop(repeated) => [kernel].into_iter().chain(&repeated.body),
        _ => [kernel].into_iter().chain(&[]),
    })
}

fn for_each_kernel(kernels: &mut [Kernel], mut change: impl FnMut(&mut Kernel)) {
    for kernel in kernels {
        match kernel {
            Kernel::Loop(repeated) => repeated.body.iter_mut().for_each(&mut change),
            _ => change(kernel),
        }
    }
}

/// For each buffer, the kernels that read it.
fn readers(lowered: &Lowered) -> Vec<Vec<&Kernel>> {
    let mut readers = vec![Vec::new(); lowered.buffers.len()];
    for kernel in all_kernels(lowered) {
        kernel.own_reads().into_iter().for_each(|buffer| readers[buffer].push(kernel));
    }
    readers
}
