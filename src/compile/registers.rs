//! Register allocation for elementwise code. Only a few registers fit the fastest memory, so each
//! is reused once its value is dead.

use super::kernel::{Code, Instruction, Register, Registers};

/// The `results` stay live to the end. An instruction that `is_dedicated` shares no register.
pub(super) fn allocate(
    code: &Code,
    results: impl IntoIterator<Item = usize>,
    is_dedicated: impl Fn(&Instruction) -> bool,
) -> Registers {
    let mut last_uses: Vec<usize> = (0..code.len()).collect();
    for (position, (instruction, _)) in code.iter().enumerate() {
        instruction.operands().for_each(|operand| last_uses[operand] = position);
    }
    results.into_iter().for_each(|result| last_uses[result] = usize::MAX);
    // For each register, the last position at which its value is needed.
    let mut needed_until: Vec<usize> = Vec::new();
    let take = |(position, (instruction, _)): (usize, &(Instruction, _))| {
        let is_dedicated = is_dedicated(instruction);
        let free = needed_until.iter().position(|&last| last < position && !is_dedicated);
        let index = free.unwrap_or_else(|| {
            needed_until.push(0);
            needed_until.len() - 1
        });
        needed_until[index] = if is_dedicated { usize::MAX } else { last_uses[position] };
        Register { index, is_dedicated }
    };
    code.iter().enumerate().map(take).collect()
}
