//! Loads a contestant that is written in C, and times it with the same loop as the Rust ones.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use peers::{Job, Task, Values, serve};

/// `Task` in `c/contestant.h`.
#[repr(C)]
struct CTask {
    frozen: *const c_char,
    reloadable: *const c_char,
    weights: *const c_char,
    convention: *const c_char,
    threads: usize,
    input: *const f32,
    rows: usize,
    columns: usize,
}

type Prepare = unsafe extern "C" fn(*const CTask);
type Call = unsafe extern "C" fn();
type Output = unsafe extern "C" fn(*mut usize) -> *const f32;

const RTLD_NOW: c_int = 2;

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dlerror() -> *const c_char;
}

fn c_path(path: &Path) -> Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// The contestant's functions. They end the process if they fail.
fn load(path: &Path) -> Result<(Prepare, Call, Output)> {
    // SAFETY: the library was built from `c/`, whose header gives the functions these types.
    unsafe {
        let library = dlopen(c_path(path)?.as_ptr(), RTLD_NOW);
        ensure!(!library.is_null(), "{:?}", CStr::from_ptr(dlerror()));
        let found = [c"prepare", c"call", c"output"].map(|name| dlsym(library, name.as_ptr()));
        ensure!(!found.contains(&std::ptr::null_mut()), "{path:?} lacks a function");
        Ok((
            std::mem::transmute::<*mut c_void, Prepare>(found[0]),
            std::mem::transmute::<*mut c_void, Call>(found[1]),
            std::mem::transmute::<*mut c_void, Output>(found[2]),
        ))
    }
}

fn main() -> Result<()> {
    let library = std::env::args_os().nth(1).context("start this through benches/peers/run")?;
    let (task, (prepare, call, output)) = (Task::from_args()?, load(library.as_ref())?);
    let case = task.case()?;
    let (Job::Run, Values::Float32(input), &[rows, columns]) =
        (task.job, &case.values, &case.shape[..])
    else {
        bail!("the C contestants only run a matrix of floats");
    };
    let (frozen, reloadable) = (c_path(&task.frozen()[0])?, c_path(&task.reloadable())?);
    let (weights, convention) = (c_path(&task.weights()[0])?, CString::new(&*task.convention)?);
    let given = CTask {
        frozen: frozen.as_ptr(),
        reloadable: reloadable.as_ptr(),
        weights: weights.as_ptr(),
        convention: convention.as_ptr(),
        threads: task.threads,
        input: input.as_ptr(),
        rows,
        columns,
    };
    // SAFETY: all that the task points to outlives the calls, and an output lasts until the next.
    unsafe {
        prepare(&given);
        serve(|probe| {
            call();
            probe.record(|| {
                let mut count = 0;
                let values = output(&mut count);
                Ok(std::slice::from_raw_parts(values, count).to_vec())
            })
        })
    }
}
