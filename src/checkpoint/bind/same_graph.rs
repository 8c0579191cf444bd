//! An ONNX file feeds only a model of the same graph. It is then right even for a model whose exporter
//! folded the weights, since it has folded the new ones in the same way.

use crate::checkpoint::read::catalog::FileGraph;
use crate::checkpoint::{Binding, Variables};
use crate::error::{Result, ensure, error, quoted};
use crate::graph::OnnxIdentity;

impl Variables {
    /// Fails unless weights can be replaced by their names.
    pub(crate) fn check_restorable(&self) -> Result<()> {
        let Some(reason) = &self.naming.why_not_restorable else { return Ok(()) };
        let other_way = match self.naming.onnx_identity {
            Some(_) => "; as it is, it takes only newer ONNX files of the same graph",
            None => "",
        };
        Err(error!(NotRestorable, "this model cannot be restored: {reason}{other_way}"))
    }

    /// Fails if no file of any format could be restored.
    pub(crate) fn check_takes_files(&self) -> Result<()> {
        if self.naming.onnx_identity.is_some() { Ok(()) } else { self.check_restorable() }
    }
}

impl Binding {
    pub(super) fn check_graph(
        &self,
        variables: &Variables,
        file: Option<&FileGraph>,
    ) -> Result<()> {
        let (Some(file), naming) = (file, &variables.naming) else {
            return variables.check_restorable();
        };
        let own = naming.onnx_identity.as_ref().ok_or_else(|| {
            error!(
                Unsupported,
                "it is an ONNX model, which restores only into a model that was loaded from a file \
                 of the same graph; load it, or `convert` it to take its tensors by their names"
            )
        })?;
        if let Some(difference) = difference(own, file) {
            return Err(error!(
                Mismatch,
                "it is not the model's graph: {difference}; load it as a new model"
            ));
        }
        let is_fed = |name: &str| self.wants(name, naming) || naming.frozen.contains(name);
        ensure!(
            naming.why_not_restorable.is_none() || variables.list.iter().all(|it| is_fed(&it.name)),
            NotRestorable,
            "the exporter folded or merged this model's weights, so that names do not say which a \
             tensor holds; restore all of them, with no `only` or `keep`"
        );
        Ok(())
    }
}

/// The difference that is likeliest to be the cause of any others.
fn difference(own: &OnnxIdentity, file: &FileGraph) -> Option<String> {
    let FileGraph { identity: new, labels } = file;
    let only_in = |one: &OnnxIdentity, other: &OnnxIdentity, verb: &str| {
        let names = one.initializers.keys().filter(|name| !other.initializers.contains_key(*name));
        let names = Vec::from_iter(names);
        (!names.is_empty()).then(|| format!("{verb} {}", quoted(names)))
    };
    let changes = [only_in(own, new, "lacks"), only_in(new, own, "adds")];
    let changes = Vec::from_iter(changes.into_iter().flatten()).join(", and ");
    if !changes.is_empty() {
        return Some(format!(
            "it {changes}, so it is another network, or its exporter merged, dropped or renamed other \
             tensors this time, as exporters do with weights that are equal or zero"
        ));
    }
    let pairs = || own.initializers.iter().zip(new.initializers.values());
    let reshaped = pairs().filter(|((_, own), new)| own.type_and_shape != new.type_and_shape);
    let changed = pairs().filter(|((_, own), new)| own.value != new.value);
    let reshaped = Vec::from_iter(reshaped.map(|((name, _), _)| name));
    let changed = Vec::from_iter(changed.map(|((name, _), _)| name));
    let node = own.nodes.iter().zip(&new.nodes).position(|(own, new)| own != new);
    Some(match node {
        _ if !reshaped.is_empty() => format!("the type or shape of {} differs", quoted(reshaped)),
        _ if !changed.is_empty() => {
            format!("the value of {} differs, which the model holds as a constant", quoted(changed))
        }
        _ if own.nodes.len() != new.nodes.len() => {
            format!(
                "it has {} nodes, and the model's file has {}",
                new.nodes.len(),
                own.nodes.len()
            )
        }
        Some(node) => format!(
            "its node {} has another op, other operands, or another attribute or constant",
            labels[node]
        ),
        None if own.interface != new.interface => "its inputs, outputs or opsets differ".into(),
        None => return None,
    })
}
