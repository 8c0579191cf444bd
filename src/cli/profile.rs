//! A profile as a table, as JSON, and as a trace.

use crate::error::{Result, error};
use crate::memory::human_bytes;
use crate::runtime::TimedKernel;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;

const MAX_ROWS: usize = 30;

#[derive(Default)]
struct Total {
    count: usize,
    micros: f64,
    operations: f64,
    bytes: usize,
}

fn micros(kernel: &TimedKernel) -> f64 {
    kernel.time.as_secs_f64() * 1e6
}

/// The totals by kind, and then those by kind and size, the slowest first.
pub(super) fn table(kernels: &[TimedKernel]) -> String {
    let all: f64 = kernels.iter().map(micros).sum();
    let rows = |key: fn(&str) -> &str| {
        let mut totals = BTreeMap::<&str, Total>::new();
        for kernel in kernels {
            let total = totals.entry(key(&kernel.title)).or_default();
            total.count += 1;
            total.micros += micros(kernel);
            total.operations += kernel.operations;
            total.bytes += kernel.bytes;
        }
        let mut totals = Vec::from_iter(totals);
        totals.sort_by(|a, b| b.1.micros.total_cmp(&a.1.micros));
        let row = |(title, Total { count, micros, operations, bytes }): (&str, Total)| {
            let (share, per_ns) = (100.0 * micros / all, |amount: f64| amount / micros / 1e3);
            format!(
                "{micros:>12.1} {share:>5.1}% {:>9.1} {:>10} {:>7.1} {count:>6}  {title}\n",
                per_ns(operations),
                human_bytes(bytes),
                per_ns(bytes as f64)
            )
        };
        totals.into_iter().take(MAX_ROWS).map(row).collect::<String>()
    };
    format!(
        "          µs  share   GFLOP/s      bytes    GB/s  count  kernel\n{}\n{}",
        rows(|title| title.split(' ').next().unwrap_or(title)),
        rows(|title| title)
    )
}

/// Lists the kernels in the order in which they run.
pub(super) fn to_json(kernels: &[TimedKernel]) -> Value {
    let each = |kernel: &TimedKernel| {
        json!({"kernel": kernel.title, "origin": kernel.origin, "us": micros(kernel),
            "flops": kernel.operations, "bytes": kernel.bytes})
    };
    kernels.iter().map(each).collect()
}

/// Writes Chrome's trace format, which Perfetto opens.
pub(super) fn write_trace(path: &Path, kernels: &[TimedKernel]) -> Result<()> {
    let events = kernels.iter().scan(0.0, |start, kernel| {
        let event = json!({"name": kernel.title, "ph": "X", "pid": 1, "tid": 1,
            "ts": *start / 1e3, "dur": micros(kernel),
            "args": {"origin": kernel.origin, "flops": kernel.operations, "bytes": kernel.bytes}});
        *start += kernel.time.as_nanos() as f64;
        Some(event)
    });
    let trace = json!({"traceEvents": Vec::from_iter(events), "displayTimeUnit": "ns"});
    std::fs::write(path, trace.to_string())
        .map_err(|cause| error!(Io, "cannot write {}: {cause}", path.display()))
}
