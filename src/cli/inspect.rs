use super::arguments::{BindingArgs, SizeArgs, StorageArgs};
use super::report::Report;
use crate::checkpoint::discover::{self, Query};
use crate::checkpoint::{ReadBuffers, Reader, TensorData};
use crate::error::{Result, ensure};
use crate::memory::human_bytes;
use crate::tensor::{bracketed, element_count};
use crate::{Dim, Model, Options, RestoreReport, TensorInfo};
use serde_json::{Value, json};
use std::io::Read;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[command(mut_args = super::arguments::needs_weights)]
pub(super) struct InspectCommand {
    /// An ONNX file, a checkpoint, or a folder for its newest checkpoint
    #[arg(value_name = "MODEL|CKPT")]
    path: PathBuf,
    /// Print every node of the model, slots and assign ops included
    #[arg(long)]
    nodes: bool,
    /// Draw the model with its slots and assign ops instead, for Graphviz: `| dot -Tsvg`
    #[arg(long, conflicts_with_all = ["nodes", "weights"])]
    dot: bool,
    /// Try restoring this checkpoint into the model
    #[arg(long, value_name = "CKPT")]
    weights: Option<PathBuf>,
    #[command(flatten)]
    names: BindingArgs,
    #[command(flatten)]
    storage: StorageArgs,
    #[command(flatten)]
    sizes: SizeArgs,
}

impl InspectCommand {
    pub(super) fn execute(self) -> Result<Report> {
        if is_model(&self.path) {
            return self.model();
        }
        let for_models = self.nodes || self.dot || self.weights.is_some();
        ensure!(!for_models, InvalidArgument, "--nodes, --dot and --weights need an ONNX model");
        ensure!(self.sizes.size.is_empty(), InvalidArgument, "--size needs an ONNX model");
        checkpoint(&self.path)
    }

    fn model(&self) -> Result<Report> {
        let graph = self.sizes.open(&self.path)?;
        if self.dot {
            return Ok(Report::new(graph.to_dot(), json!({"dot": graph.to_dot()})));
        }
        let entry = &graph.entries()[0];
        let mut report =
            Report::new(String::new(), json!({"kind": "model", "nodes": graph.node_count()}));
        for (title, tensors) in [
            ("inputs", entry.inputs()),
            ("outputs", entry.outputs()),
            ("variables", graph.variables()),
        ] {
            report.text += &format!("{title}\n");
            report.text.extend(tensors.iter().map(|tensor| format!("  {tensor}\n")));
            report.json[title] = tensors.iter().map(describe).collect();
        }
        let counts = graph.variables().iter().filter_map(|v| element_count(v.shape()).as_usize());
        let parameters: usize = counts.sum();
        report.json["parameters"] = parameters.into();
        report.text += &format!("{parameters} parameters, {} nodes\n", graph.node_count());
        if self.nodes {
            report.text += &graph.to_string();
            report.json["listing"] = graph.to_string().into();
        }
        let mut reason = graph.why_not_restorable().map(String::from);
        if let Some(weights) = &self.weights {
            let options = Options::default().dtype(self.storage.dtype);
            let model = Model::new(&graph, self.names.adapt(options, reason.is_none()))?;
            match model.restore_with(weights, &self.names.binding()) {
                Ok(restored) => {
                    report.text += &format!("{restored}\n");
                    report.json["restore"] = restore(&restored);
                }
                Err(cause) => report.failure = Some(cause),
            }
            reason = reason.or(report.failure.as_ref().map(ToString::to_string));
        }
        Ok(with_verdict(report, reason))
    }
}

/// An ONNX file starts with the tag of its version field. So may a safetensors file, whose header
/// length is then followed by a brace.
fn is_model(path: &Path) -> bool {
    let mut start = [0; 9];
    let read = path.is_file()
        && std::fs::File::open(path).and_then(|mut f| f.read_exact(&mut start)).is_ok();
    let is_safetensors = start[4..] == *b"\0\0\0\0{";
    !is_safetensors
        && (path.extension().is_some_and(|end| end == "onnx") || (read && start[0] == 8))
}

fn describe(tensor: &TensorInfo) -> Value {
    let dim = |dim: &Dim| dim.fixed().map_or_else(|| dim.to_string().into(), Value::from);
    let shape: Vec<Value> = tensor.shape().iter().map(dim).collect();
    json!({"name": tensor.name(), "dtype": tensor.dtype().to_string(), "shape": shape})
}

fn restore(report: &RestoreReport) -> Value {
    json!({
        "path": report.path().map(Path::to_string_lossy), "branch": report.branch(),
        "bound": Value::from_iter(report.bound()), "tied": Value::from_iter(report.tied()),
        "converted": Value::from_iter(report.converted()), "transposed": Vec::from_iter(report.transposed()),
        "ignored": Vec::from_iter(report.ignored()), "kept": Vec::from_iter(report.kept()),
    })
}

fn checkpoint(path: &Path) -> Result<Report> {
    let mut buffers = ReadBuffers::unowned()?;
    let (mut file, catalog) = Reader::open(discover::find(path, &Query::default())?, &mut buffers)?;
    let (mut text, mut listed, mut bytes) =
        (format!("{}\n", file.path().display()), Vec::new(), 0usize);
    let keys = || catalog.tensors.iter().enumerate().filter(|(_, tensor)| !tensor.is_alias);
    let mut ties = serde_json::Map::new();
    for tensor in &catalog.tensors {
        text += &format!("  {}: {}{}", tensor.name, tensor.dtype, bracketed(&tensor.shape));
        if let Some(twin) = tensor.same_data_as.map(|twin| catalog.tensors[twin].name.as_str()) {
            text += &format!(", the same as {twin}");
            ties.insert(tensor.name.clone(), twin.into());
        }
        text += "\n";
    }
    for (_, tensor) in keys() {
        listed.push(json!({"name": tensor.name, "dtype": tensor.dtype.to_string(), "shape": tensor.shape[..]}));
        bytes = bytes.saturating_add(tensor.byte_length().unwrap_or(0));
    }
    let (stamp, checksums) = (file.stamp, file.has_checksums());
    let (count, size, with) =
        (listed.len(), human_bytes(bytes), if checksums { "with" } else { "no" });
    text += &format!("{}, {count} tensors, {size}, {with} checksums", file.format);
    text.extend(stamp.generation.map(|generation| format!(", generation {generation}")));
    text.extend(stamp.step.map(|step| format!(", step {step}")));
    let base = file.base_name().map(String::from);
    text.extend(base.iter().map(|base| {
        let listed = keys().map(|(_, tensor)| match tensor.changes {
            Some(list) => list.count,
            None => tensor.shape.iter().product(),
        });
        format!(
            "\nit lists {} elements, and takes the rest from {base}",
            listed.fold(0, usize::saturating_add)
        )
    }));
    let mut readable = keys().filter(|(_, tensor)| tensor.dtype.width().is_some());
    let checked =
        readable.try_for_each(|(index, tensor)| tensor.check_values(index, &mut file, false));
    let checked = checked.map_err(|cause| file.diagnose(cause));
    let fault = checked.and_then(|()| file.check_unchanged()).err();
    let json = json!({
        "kind": "checkpoint", "path": file.path().to_string_lossy(), "format": file.format, "tensors": listed,
        "ties": ties, "checksums": checksums, "generation": stamp.generation, "step": stamp.step,
        "base": base,
    });
    Ok(with_verdict(Report::new(text + "\n", json), fault.map(|fault| fault.to_string())))
}

fn with_verdict(mut report: Report, why_not: Option<String>) -> Report {
    report.text += &why_not
        .as_ref()
        .map_or("can be restored".into(), |why| format!("cannot be restored: {why}"));
    report.json["restorable"] = why_not.is_none().into();
    report.json["why_not_restorable"] = why_not.into();
    report
}
