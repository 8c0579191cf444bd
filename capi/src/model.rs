//! Loading a model, and what it tells of itself.

use crate::arguments::{self, array, lend_array, place};
use crate::handle::{Handle, cloned_or_default, create, free, shared};
use crate::options::sg_options;
use crate::status::{guard, sg_status};
use crate::tensor::{Descriptions, sg_tensor_info};
use crate::version::sg_version;
use std::ffi::{c_char, c_void};
use steadygraph::{Graph, Model, Result, onnx};

/// A compiled graph with its weights. Any threads may use it at once.
pub struct sg_model {
    pub(crate) inner: Model,
    inputs: Descriptions,
    outputs: Descriptions,
    state: Descriptions,
    variables: Descriptions,
}

impl Handle for sg_model {
    const NAME: &str = "model";
    const TAG: [u8; 8] = *b"sg:model";
}

impl sg_model {
    fn new(inner: Model) -> Result<Self> {
        let entry = &inner.entries()[0];
        Ok(Self {
            inputs: Descriptions::new(entry.inputs())?,
            outputs: Descriptions::new(entry.outputs())?,
            state: Descriptions::new(entry.state())?,
            variables: Descriptions::new(inner.variables())?,
            inner,
        })
    }

    fn compile(graph: Graph, options: sg_options) -> Result<Self> {
        let graph = match &options.state {
            Some(state) => graph.with_state(state)?,
            None => graph,
        };
        Self::new(Model::new(&graph, options.runtime)?)
    }
}

/// Compiles an ONNX file, with its own weights as version 0. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_load(
    path: *const c_char,
    options: *const sg_options,
    model: *mut *mut sg_model,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        create(model, || {
            let path = arguments::path(path, "path")?;
            let options: sg_options = cloned_or_default(options)?;
            match (&options.state, &options.sizes()[..]) {
                // This streams the weights from the file, and never holds them twice.
                (None, []) => sg_model::new(Model::load(path, options.runtime)?),
                (_, sizes) => {
                    sg_model::compile(onnx::load_with_sizes(path, sizes)?, options.clone())
                }
            }
        })
    })
}

/// As `sg_model_load`, from the bytes of an ONNX file that has no external data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_load_bytes(
    bytes: *const c_void,
    size_bytes: usize,
    options: *const sg_options,
    model: *mut *mut sg_model,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        create(model, || {
            let options: sg_options = cloned_or_default(options)?;
            let bytes = array(bytes.cast(), size_bytes, "bytes")?;
            sg_model::compile(onnx::load_bytes_with_sizes(bytes, &options.sizes())?, options)
        })
    })
}

/// Frees the handle. The weights stay for as long as a session or a follower uses them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_free(model: *mut sg_model) {
    // SAFETY: the crate's contract.
    unsafe { free(model) }
}

/// Describes the inputs, in the order of a run. The list lasts until `sg_model_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_inputs(
    model: *const sg_model,
    tensors: *mut *const sg_tensor_info,
    count: *mut usize,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { lend_array(&shared(model)?.inputs.list, tensors, count) })
}

/// Describes the outputs, as `sg_model_inputs` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_outputs(
    model: *const sg_model,
    tensors: *mut *const sg_tensor_info,
    count: *mut usize,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { lend_array(&shared(model)?.outputs.list, tensors, count) })
}

/// Describes the state that sessions keep, as `sg_model_inputs` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_state(
    model: *const sg_model,
    tensors: *mut *const sg_tensor_info,
    count: *mut usize,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { lend_array(&shared(model)?.state.list, tensors, count) })
}

/// Describes the weights, as `sg_model_inputs` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_variables(
    model: *const sg_model,
    tensors: *mut *const sg_tensor_info,
    count: *mut usize,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { lend_array(&shared(model)?.variables.list, tensors, count) })
}

/// Gives the version that a run which starts now will use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_version(
    model: *const sg_model,
    version: *mut sg_version,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        place(version, "version")?.write(shared(model)?.inner.version().into());
        Ok(())
    })
}

/// Gives back the memory that only restores need. The next restore takes it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_trim(model: *const sg_model) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { shared(model) }.map(|model| model.inner.trim()))
}
