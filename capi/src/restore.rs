//! Replacing a model's weights.

use crate::arguments::{array, optional_place, path, text};
use crate::binding::sg_binding;
use crate::handle::{cloned_or_default, shared};
use crate::model::sg_model;
use crate::status::{guard, lend_text, sg_status};
use crate::tensor::{in_tensor, sg_tensor_view};
use crate::version::sg_version;
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use steadygraph::{Binding, Model, RestoreReport, Result};

/// What a restore did.
#[repr(C)]
pub struct sg_restore_report {
    /// The version that it made.
    pub version: sg_version,
    /// For people: the file, and what was tied, converted, ignored and kept. The text lasts until
    /// this thread's next restore.
    pub summary: *const c_char,
}

thread_local! {
    static SUMMARY: RefCell<CString> = RefCell::default();
}

/// Checks the arguments that all restores have before `restore` changes anything.
unsafe fn restoring(
    model: *const sg_model,
    binding: *const sg_binding,
    report: *mut sg_restore_report,
    restore: impl FnOnce(&Model, &Binding) -> Result<RestoreReport>,
) -> sg_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let (model, binding, report) = unsafe {
            (shared(model)?, cloned_or_default(binding)?, optional_place(report, "report")?)
        };
        let restored = restore(&model.inner, &binding.0)?;
        if let Some(report) = report {
            let summary = lend_text(&SUMMARY, &restored.to_string());
            report.write(sg_restore_report { version: restored.version().into(), summary });
        }
        Ok(())
    })
}

/// Replaces the weights from a checkpoint, or from a folder's newest. Runs go on meanwhile, and a
/// refused restore changes nothing. `binding` and `report` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_restore(
    model: *const sg_model,
    checkpoint: *const c_char,
    binding: *const sg_binding,
    report: *mut sg_restore_report,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe {
        restoring(model, binding, report, |model, binding| {
            model.restore_with(path(checkpoint, "checkpoint")?, binding)
        })
    }
}

/// As `sg_model_restore`, from the bytes of a checkpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_restore_bytes(
    model: *const sg_model,
    bytes: *const c_void,
    size_bytes: usize,
    binding: *const sg_binding,
    report: *mut sg_restore_report,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe {
        restoring(model, binding, report, |model, binding| {
            model.restore_bytes(array(bytes.cast(), size_bytes, "bytes")?, binding)
        })
    }
}

/// As `sg_model_restore`, from named tensors in memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_assign(
    model: *const sg_model,
    tensors: *const sg_tensor_view,
    count: usize,
    binding: *const sg_binding,
    report: *mut sg_restore_report,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe {
        restoring(model, binding, report, |model, binding| {
            let named = |tensor: &sg_tensor_view| {
                let name = text(tensor.name, "name")?;
                Ok((name, tensor.borrow().map_err(|cause| in_tensor(name, &cause))?))
            };
            let tensors = array(tensors, count, "tensors")?.iter().map(named);
            model.assign_with(tensors.collect::<Result<Vec<_>>>()?, binding)
        })
    }
}
