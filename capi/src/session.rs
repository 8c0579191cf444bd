//! Running a model, and the state between runs.

use crate::arguments::{array, invalid, lend_array, number, optional_place, place, text};
use crate::handle::{Handle, create, exclusive, free, shared};
use crate::model::sg_model;
use crate::status::{guard, sg_status};
use crate::tensor::{Descriptions, borrow_in_order, in_tensor, sg_tensor_view};
use crate::version::sg_version;
use std::ffi::c_char;
use std::mem::MaybeUninit;
use steadygraph::{DType, Error, ErrorKind, OnSwap, Result, Session, Tensor, TensorView};

/// What one thread needs to run a model: the memory for its activations, its state and its seed.
pub struct sg_session {
    inner: Session,
    /// Room for a run's inputs, so that it allocates nothing. They are only read during that run.
    inputs: Vec<TensorView<'static>>,
    outputs: Vec<sg_tensor_view>,
    /// The last copy of the state, and the views of it that C has.
    state: Vec<Tensor>,
    state_views: Vec<sg_tensor_view>,
    /// These hold the views' names.
    _descriptions: [Descriptions; 2],
}

impl Handle for sg_session {
    const NAME: &str = "session";
    const TAG: [u8; 8] = *b"sg:sessi";
}

/// The results of a run. The tensors last until the session is next run, reserved, trimmed or freed.
#[repr(C)]
pub struct sg_outputs {
    /// The outputs with their names, in the order of `sg_model_outputs`.
    pub tensors: *const sg_tensor_view,
    pub count: usize,
    /// The one version of the weights that all of them came from.
    pub version: sg_version,
    /// The oldest version that the session's state rests on. With no state, it is `version`.
    pub state_version: sg_version,
}

/// A named size, such as "batch", with its length.
#[repr(C)]
pub struct sg_size {
    pub name: *const c_char,
    pub length: usize,
}

/// What becomes of a session's state when the weights are replaced.
#[repr(u32)]
pub enum sg_on_swap {
    /// The new weights go on from the state that the old ones made. This is the default.
    SG_ON_SWAP_KEEP = 0,
    /// The first run that finds new weights resets the state.
    SG_ON_SWAP_RESET = 1,
    /// The session stays on its weights until its state is reset, it is unpinned, or it has made a
    /// number of runs.
    SG_ON_SWAP_PIN = 2,
}

fn on_swap(given: u32, runs: u64) -> Result<OnSwap> {
    match given {
        _ if given == sg_on_swap::SG_ON_SWAP_KEEP as u32 => Ok(OnSwap::Keep),
        _ if given == sg_on_swap::SG_ON_SWAP_RESET as u32 => Ok(OnSwap::Reset),
        _ if given != sg_on_swap::SG_ON_SWAP_PIN as u32 => {
            Err(invalid("policy", format_args!("is {given}, which is no `sg_on_swap`")))
        }
        _ if runs == 0 => Err(invalid("runs", "must be at least 1 for a pin")),
        _ => Ok(OnSwap::Pin(runs)),
    }
}

impl sg_session {
    fn new(inner: Session) -> Result<Self> {
        let entry = inner.entry();
        let [outputs, state] =
            [Descriptions::new(entry.outputs())?, Descriptions::new(entry.state())?];
        Ok(Self {
            inputs: Vec::with_capacity(entry.inputs().len()),
            outputs: outputs.empty_views(),
            state: Vec::new(),
            state_views: state.empty_views(),
            _descriptions: [outputs, state],
            inner,
        })
    }

    #[inline(always)]
    unsafe fn run(
        &mut self,
        inputs: &[sg_tensor_view],
        to: &mut MaybeUninit<sg_outputs>,
    ) -> Result<()> {
        // Rust's borrows rule this out. The run would overwrite or unmap what it reads.
        if inputs.iter().any(|input| self.outputs.iter().any(|output| input.overlaps(output))) {
            let message = "an input lies in this session's last outputs, which the run overwrites; \
                           copy it first, or make it state with `sg_options_carry`";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let only;
        let wanted = self.inner.entry().inputs();
        // SAFETY: the crate's contract.
        let views = unsafe {
            match (inputs, wanted) {
                // Most policies have one input, and a run so short that moving its view would show.
                ([input], [info]) if input.name.is_null() => {
                    only = input.borrow();
                    std::slice::from_ref(only.as_ref().map_err(|it| in_tensor(info.name(), it))?)
                }
                _ => {
                    borrow_in_order(inputs, wanted, &mut self.inputs)?;
                    &self.inputs
                }
            }
        };
        let results = self.inner.run(views).inspect_err(|_| forget(&mut self.outputs))?;
        for (position, output) in self.outputs.iter_mut().enumerate() {
            let (shape, bytes) =
                results.host_parts(position).expect("C's outputs stay on the host");
            output.show(shape, bytes);
        }
        to.write(sg_outputs {
            tensors: self.outputs.as_ptr(),
            count: self.outputs.len(),
            version: results.version().into(),
            state_version: results.state_version().into(),
        });
        Ok(())
    }
}

/// Empties views whose memory may have gone, since its addresses could become the caller's.
fn forget(outputs: &mut [sg_tensor_view]) {
    outputs.iter_mut().for_each(|output| (output.data, output.size_bytes) = (std::ptr::null(), 0));
}

/// Makes a session. Make one for each thread, and keep it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_session(
    model: *const sg_model,
    session: *mut *mut sg_session,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { create(session, || sg_session::new(shared(model)?.inner.session()?)) })
}

/// Frees a session, with its outputs and its state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_session_free(session: *mut sg_session) {
    // SAFETY: the crate's contract.
    unsafe { free(session) }
}

/// Runs the model on its live weights. The inputs go by name, or in the order of `sg_model_inputs`.
/// A refused run leaves the state as it was, and does not write `outputs`.
///
/// A run is warm if it is no larger than an earlier one or than was reserved. On the CPU, with
/// `sg_options_threads(options, 1)` and `SG_RESTORE_SWAP`, a warm run that succeeds allocates nothing,
/// takes no lock and makes no system call, even during a restore.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_session_run(
    session: *mut sg_session,
    inputs: *const sg_tensor_view,
    count: usize,
    outputs: *mut sg_outputs,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let (session, outputs) = (exclusive(session)?, place(outputs, "outputs")?);
        session.run(array(inputs, count, "inputs")?, outputs)
    })
}

/// Takes the memory for runs up to these sizes now, so that all of them are warm.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_session_reserve(
    session: *mut sg_session,
    sizes: *const sg_size,
    count: usize,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let (session, sizes) = (exclusive(session)?, array(sizes, count, "sizes")?);
        let sizes = sizes.iter().map(|size| Ok((text(size.name, "name")?, size.length)));
        let sizes = sizes.collect::<Result<Vec<_>>>()?;
        forget(&mut session.outputs);
        session.inner.reserve(&sizes)
    })
}

/// Gives the memory for activations back. The next run takes what it needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_session_trim(session: *mut sg_session) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let session = exclusive(session)?;
        forget(&mut session.outputs);
        session.inner.trim();
        Ok(())
    })
}

/// Restarts the random draws: they depend on the seed and on the runs since.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_session_seed(session: *mut sg_session, seed: u64) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { exclusive(session) }.map(|session| session.inner.seed(seed)))
}

/// Keeps the session on the live version until `sg_session_unpin`. One restore can go ahead meanwhile,
/// and the one after it times out. `version` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_session_pin(
    session: *mut sg_session,
    version: *mut sg_version,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let (session, version) = (exclusive(session)?, optional_place(version, "version")?);
        let pinned = session.inner.pin();
        if let Some(version) = version {
            version.write(pinned.into());
        }
        Ok(())
    })
}

/// Lets runs use the live version again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_session_unpin(session: *mut sg_session) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { exclusive(session) }.map(|session| session.inner.unpin()))
}

/// Chooses what a restore does to the state. Only `SG_ON_SWAP_PIN` reads `runs`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_session_on_swap(
    session: *mut sg_session,
    policy: MaybeUninit<sg_on_swap>,
    runs: u64,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        exclusive(session)?.inner.on_swap(on_swap(number(policy), runs)?);
        Ok(())
    })
}

/// Starts the state again from zeros. The next run may have another batch size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_session_reset_state(session: *mut sg_session) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { exclusive(session) }.map(|session| session.inner.reset_state()))
}

/// Zeroes one environment's part of the state, as when its episode ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_session_reset_state_of(
    session: *mut sg_session,
    environment: usize,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { exclusive(session) }?.inner.reset_state_of(environment))
}

/// Zeroes the state of each environment whose flag is set. There must be one flag for each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_session_reset_state_where(
    session: *mut sg_session,
    done: *const bool,
    count: usize,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        // A view checks that each byte is 0 or 1.
        let done =
            TensorView::from_bytes(DType::Bool, array(done.cast(), count, "done")?, &[count])?;
        exclusive(session)?.inner.reset_state_where(done.as_slice()?)
    })
}

/// Copies the state, in the order of `sg_model_state`. The copy lasts until this is next called for the
/// session, or that is freed. Before the first run after a reset, `count` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_session_state(
    session: *mut sg_session,
    tensors: *mut *const sg_tensor_view,
    count: *mut usize,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let sg_session { inner, state, state_views, .. } = exclusive(session)?;
        *state = inner.state()?.unwrap_or_default();
        for (view, tensor) in state_views.iter_mut().zip(&*state) {
            view.show(tensor.shape(), tensor.view().as_bytes()?);
        }
        lend_array(&state_views[..state.len()], tensors, count)
    })
}

/// Replaces the state, by name or in the order of `sg_model_state`. With a `count` of 0 it is reset, so
/// whatever `sg_session_state` gave can be set again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_session_set_state(
    session: *mut sg_session,
    tensors: *const sg_tensor_view,
    count: usize,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let (session, mut views) = (&mut exclusive(session)?.inner, Vec::new());
        if count == 0 {
            session.reset_state();
            return Ok(());
        }
        borrow_in_order(array(tensors, count, "tensors")?, session.entry().state(), &mut views)?;
        session.set_state(&views)
    })
}
