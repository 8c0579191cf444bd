//! The rules that match a checkpoint's keys to a model's variables.

use crate::arguments::text;
use crate::handle::{Handle, create, exclusive, free};
use crate::status::{guard, sg_status};
use std::ffi::c_char;
use steadygraph::{Binding, Result};

/// Rules for matching a checkpoint's keys to a model's variables. With none, every variable must be
/// fed by a tensor of its name and shape, and every key must be used.
///
/// A `name` in a rule is a whole name or a whole leading part of one, in which `*` is any text.
#[derive(Clone, Default)]
pub struct sg_binding(pub(crate) Binding);

impl Handle for sg_binding {
    const NAME: &str = "binding";
    const TAG: [u8; 8] = *b"sg:bindi";
}

unsafe fn add_rule(
    binding: *mut sg_binding,
    rule: impl FnOnce(Binding) -> Result<Binding>,
) -> sg_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let sg_binding(binding) = unsafe { exclusive(binding) }?;
        *binding = rule(binding.clone())?;
        Ok(())
    })
}

/// Makes a binding with no rules.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_binding_new(binding: *mut *mut sg_binding) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { create(binding, || Ok(sg_binding::default())) })
}

/// Frees a binding. A follower that was given it has its own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_binding_free(binding: *mut sg_binding) {
    // SAFETY: the crate's contract.
    unsafe { free(binding) }
}

/// Takes one branch of a nested checkpoint, such as "ema", and ignores the rest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_binding_select(
    binding: *mut sg_binding,
    branch: *const c_char,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { add_rule(binding, |rules| Ok(rules.select(text(branch, "branch")?))) }
}

/// Replaces a prefix of the checkpoint's keys. Either may be empty. With a `*` in each, they are whole
/// names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_binding_rename(
    binding: *mut sg_binding,
    key_prefix: *const c_char,
    variable_prefix: *const c_char,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe {
        add_rule(binding, |rules| {
            Ok(rules
                .rename(text(key_prefix, "key_prefix")?, text(variable_prefix, "variable_prefix")?))
        })
    }
}

/// Declares that a key is another name for a variable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_binding_tie(
    binding: *mut sg_binding,
    key: *const c_char,
    variable: *const c_char,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe {
        add_rule(binding, |rules| Ok(rules.tie(text(key, "key")?, text(variable, "variable")?)))
    }
}

/// Declares keys that the model does not use, such as a critic's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_binding_ignore(
    binding: *mut sg_binding,
    name: *const c_char,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { add_rule(binding, |rules| Ok(rules.ignore(text(name, "name")?))) }
}

/// Reads tensors from TensorFlow's order of axes into PyTorch's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_binding_transpose(
    binding: *mut sg_binding,
    name: *const c_char,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { add_rule(binding, |rules| Ok(rules.transpose(text(name, "name")?))) }
}

/// Restores just the variables under this name and any others given so.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_binding_only(
    binding: *mut sg_binding,
    name: *const c_char,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { add_rule(binding, |rules| Ok(rules.only(text(name, "name")?))) }
}

/// Declares variables that keep their values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_binding_keep(
    binding: *mut sg_binding,
    name: *const c_char,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { add_rule(binding, |rules| Ok(rules.keep(text(name, "name")?))) }
}

/// Lets variables hold infinities, as masks do. NaN is always refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_binding_allow_infinite(
    binding: *mut sg_binding,
    name: *const c_char,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { add_rule(binding, |rules| Ok(rules.allow_infinite(text(name, "name")?))) }
}
