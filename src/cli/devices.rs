use super::report::Report;
use crate::backend::cpu::Cpu;
use crate::cuda::{self, GpuInfo};
use crate::memory::{host_bytes, human_bytes};
use crate::{Device, Result};
use serde_json::json;

/// A machine without a driver has no GPUs, which is no failure.
pub(super) fn execute() -> Result<Report> {
    let (kernels, memory) = (Cpu::new(None, 1)?.instruction_set(), host_bytes());
    let mut text = format!("{:<8} {:>10}  {kernels}\n", Device::Cpu, human_bytes(memory));
    let (gpus, mut listed) = (cuda::devices(), Vec::new());
    for gpu in gpus.iter().flatten() {
        let GpuInfo {
            device,
            name,
            total_bytes,
            compute_capability: (major, minor),
            has_virtual_memory,
        } = gpu;
        let capability = format!("{major}.{minor}");
        text += &format!(
            "{device:<8} {:>10}  {name}, compute capability {capability}",
            human_bytes(*total_bytes)
        );
        text += if *has_virtual_memory { "\n" } else { ", no virtual memory\n" };
        listed.push(json!({
            "device": device.to_string(), "name": name, "total_bytes": total_bytes,
            "compute_capability": capability, "has_virtual_memory": has_virtual_memory,
        }));
    }
    let why_none = listed
        .is_empty()
        .then(|| gpus.err().map_or("the driver sees none".into(), |cause| cause.to_string()));
    text.extend(why_none.iter().map(|reason| format!("no GPU: {reason}")));
    let cpu = json!({"instruction_set": kernels.to_string(), "total_bytes": memory});
    Ok(Report::new(text, json!({"cpu": cpu, "gpus": listed, "why_no_gpu": why_none})))
}
