//! Naming the line of Python that makes a model, a session or a trainer, for the ledger.

use crate::failure::{Outcome, lock};
use crate::{fork, records};
use pyo3::prelude::*;
use std::collections::BTreeSet;
use std::sync::Mutex;
use steadygraph::__python;

/// Makes it without the GIL.
pub fn make<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> steadygraph::Result<T> + Send,
) -> Outcome<T> {
    let line = interned(records::make(py, "calling_line", ())?.extract()?);
    Ok(fork::without_gil(py, || __python::on_behalf_of(line, work))?)
}

/// Each line is kept once, and for good.
fn interned(line: String) -> &'static str {
    static LINES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut lines = lock(&LINES);
    lines.get(line.as_str()).copied().unwrap_or_else(|| {
        let kept = &*line.leak();
        lines.insert(kept);
        kept
    })
}
