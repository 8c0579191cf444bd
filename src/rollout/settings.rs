//! Checks and schedules for the built-in agents' settings.

use crate::error::{Result, ensure};

/// A linear schedule from `start` to `end` over `steps`, which then stays at `end`.
pub(super) fn ramp([start, end]: [f32; 2], step: u64, steps: u64) -> f32 {
    start + (end - start) * (step as f32 / steps.max(1) as f32).min(1.0)
}

pub(super) fn check_fraction(name: &str, value: f32) -> Result<()> {
    ensure!((0.0..=1.0).contains(&value), InvalidArgument, "`{name}` must be 0 to 1, not {value}");
    Ok(())
}

pub(super) fn check_non_negative(name: &str, size: f32) -> Result<()> {
    let fits = size >= 0.0 && size.is_finite();
    ensure!(fits, InvalidArgument, "`{name}` must be finite and at least 0, not {size}");
    Ok(())
}

/// Checks named settings: fractions are 0 to 1, and counts are at least 1.
pub(super) fn check_settings(
    fractions: &[(&str, f32)],
    non_negative: &[(&str, f32)],
    counts: &[(&str, usize)],
) -> Result<()> {
    fractions.iter().try_for_each(|&(name, fraction)| check_fraction(name, fraction))?;
    non_negative.iter().try_for_each(|&(name, size)| check_non_negative(name, size))?;
    for &(name, count) in counts {
        ensure!(count > 0, InvalidArgument, "`{name}` must be at least 1");
    }
    Ok(())
}
