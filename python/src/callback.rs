//! Calling Python from the runtime's threads: for the log, and for a follower's callback.

use log::{Level, LevelFilter, Log, Metadata, Record};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

/// Does nothing once the interpreter is ending, when asking for the GIL would end the thread.
pub fn call(work: impl FnOnce(Python<'_>) -> PyResult<()>) {
    crate::daemon::protect();
    UNDER_WAY.fetch_add(1, SeqCst);
    if !IS_EXITING.load(SeqCst) {
        Python::try_attach(|py| {
            // Ctrl-C is meant for the main thread's own code, which gets it once this call is over.
            let pass_on = |cause: PyErr| match cause.is_instance_of::<PyKeyboardInterrupt>(py) {
                true => py.import("_thread")?.call_method0("interrupt_main").map(drop),
                false => Err(cause),
            };
            work(py).or_else(pass_on).unwrap_or_else(|cause| cause.write_unraisable(py, None));
        });
    }
    // A callback that has forked returns in the child too, where the count has started again.
    UNDER_WAY.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)).ok();
}

pub fn forget_other_threads() {
    UNDER_WAY.store(0, SeqCst);
}

/// Lets no more calls begin, and gives those under way a moment to end.
#[pyfunction]
pub fn before_exit(py: Python<'_>) {
    IS_EXITING.store(true, SeqCst);
    let started = Instant::now();
    while UNDER_WAY.load(SeqCst) > 0 && started.elapsed() < Duration::from_secs(5) {
        py.detach(|| std::thread::sleep(Duration::from_millis(1)));
    }
}

/// Passes the runtime's lines to the logger `steadygraph`.
struct Bridge;

pub fn start_logging() {
    if log::set_logger(&Bridge).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

impl Log for Bridge {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "steadygraph"
    }

    fn log(&self, record: &Record<'_>) {
        let method = match record.level() {
            _ if !self.enabled(record.metadata()) => return,
            Level::Error => "error",
            Level::Warn => "warning",
            _ => "info",
        };
        call(|py| {
            let logger = py.import("logging")?.call_method1("getLogger", ("steadygraph",))?;
            logger.call_method1(method, ("%s", record.args().to_string())).map(drop)
        });
    }

    fn flush(&self) {}
}
