//! What a kernel's outermost loop runs over, which is where a batch can be cut.

use super::kernel::{BufferId, Code, Epilogue, Instruction, Kernel, PoolOp, SizeId, View};

pub(super) enum Access<'a> {
    /// The length of the loop.
    Length(&'a mut SizeId),
    /// A view whose first axis the loop follows.
    Along(&'a mut View),
    /// A dense buffer that the loop goes through from front to back.
    Dense(&'a mut BufferId),
    /// A buffer that every step may read anywhere, such as a weight.
    Whole(BufferId),
}

/// Lists all of a kernel's accesses, or gives `None` if its steps are not independent and alike.
pub(super) fn accesses(kernel: &mut Kernel) -> Option<Vec<Access<'_>>> {
    use Access::{Along, Dense, Length, Whole};
    let (mut all, more) = match kernel {
        Kernel::Map(x) => (vec![Length(&mut x.count), Along(&mut x.output)], of_code(&mut x.code)?),
        Kernel::MapSum(x) => {
            (vec![Length(&mut x.lengths[0]), Dense(&mut x.output)], of_code(&mut x.code)?)
        }
        Kernel::MatMul(x) if !x.is_batch_invariant => {
            let own = vec![Length(&mut x.m), Along(&mut x.a), Along(&mut x.output), Whole(x.b)];
            (own, of_epilogue(&mut x.epilogue))
        }
        Kernel::Pool(x) => {
            let mut own = vec![Length(&mut x.images), Along(&mut x.input), Dense(&mut x.output)];
            if let PoolOp::Depthwise(weights) = x.op {
                own.push(Whole(weights));
            }
            (own, of_epilogue(&mut x.epilogue))
        }
        Kernel::Unpool(x) => {
            let operands = x.operands.iter_mut().map(Along).collect();
            (vec![Length(&mut x.images), Dense(&mut x.output)], operands)
        }
        Kernel::RowWise(x) => {
            let own = vec![Length(&mut x.count), Along(&mut x.input), Dense(&mut x.output)];
            (own, of_epilogue(&mut x.epilogue))
        }
        Kernel::Attention(x) => {
            let matrices = [&mut x.queries, &mut x.keys, &mut x.values, &mut x.output];
            let matrices = matrices.into_iter().chain(&mut x.mask);
            (vec![Length(&mut x.batch)], matrices.map(|own| Along(&mut own.starts)).collect())
        }
        Kernel::Reduce(x) => {
            (vec![Length(&mut x.input.outer), Dense(&mut x.output)], vec![Along(&mut x.input.view)])
        }
        _ => return None,
    };
    all.extend(more);
    Some(all)
}

fn of_code(code: &mut Code) -> Option<Vec<Access<'_>>> {
    let mut loads = Vec::new();
    for (instruction, _) in code {
        match instruction {
            Instruction::Load(view) => loads.push(Access::Along(view)),
            Instruction::Position | Instruction::Random(_) => return None,
            _ => {}
        }
    }
    Some(loads)
}

fn of_epilogue(epilogue: &mut Epilogue) -> Vec<Access<'_>> {
    let per_column = [epilogue.bias, epilogue.scale, epilogue.shift].into_iter().flatten();
    per_column.map(Access::Whole).chain(epilogue.residual.as_mut().map(Access::Along)).collect()
}
