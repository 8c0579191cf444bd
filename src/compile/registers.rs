//! Which register each instruction of elementwise code fills. Few registers stay in the fastest
//! memory, so one is used again once its value is dead.

use super::kernel::{Code, Instruction, Register, Registers};

/// The `results` last to the end. An instruction that `is_kept` has a register to itself.
pub(super) fn allocate(
    code: &Code,
    results: impl IntoIterator<Item = usize>,
    is_kept: impl Fn(&Instruction) -> bool,
) -> Registers {
    let mut last_uses: Vec<usize> = (0..code.len()).collect();
    for (position, (instruction, _)) in code.iter().enumerate() {
        instruction.operands().for_each(|operand| last_uses[operand] = position);
    }
    results.into_iter().for_each(|result| last_uses[result] = usize::MAX);
    // Per register, the last position at which its value is needed.
    let mut needed_until: Vec<usize> = Vec::new();
    let take = |(position, (instruction, _)): (usize, &(Instruction, _))| {
        let is_kept = is_kept(instruction);
        let free = needed_until.iter().position(|&last| last < position && !is_kept);
        let index = free.unwrap_or_else(|| {
            needed_until.push(0);
            needed_until.len() - 1
        });
        needed_until[index] = if is_kept { usize::MAX } else { last_uses[position] };
        Register { index, is_kept }
    };
    code.iter().enumerate().map(take).collect()
}
