//! Timed restores from each kind of source, and the plain copy that they are held against.

use crate::driver::Context;
use crate::large::Large;
use crate::serve::serve;
use crate::{Result, on_gpu};
use serde_json::json;
use steadygraph::Model;

pub(crate) fn time(large: &Large) -> Result {
    let context = Context::open()?;
    let pinned_copy = context.pinned_copy(large.weight_bytes())?;
    let mut resident = [Vec::new(), Vec::new()];
    for (views, checkpoint) in resident.iter_mut().zip(&large.checkpoints) {
        for (name, tensor) in &checkpoint.tensors {
            views.push((name, context.upload(tensor)?));
        }
    }

    let model = Model::new(&large.graph, on_gpu().dtype(large.dtype))?;
    let restore = |way: &str, index: usize| -> Result {
        match way {
            "file" => model.restore(&large.checkpoints[index].file)?,
            "host" => model.assign(&large.checkpoints[index].tensors)?,
            "device" => model.assign(resident[index].iter().cloned())?,
            _ => return Err(format!("there is no way `{way}`").into()),
        };
        Ok(())
    };

    // In this order each bank always held the other checkpoint, so a restore must write all of it.
    let mut session = model.session()?;
    for way in ["file", "host", "device"] {
        for index in [0, 0, 1, 1] {
            restore(way, index)?;
            large.check(&mut session, &large.checkpoints[index])?;
        }
    }

    let mut index = 0;
    serve(&json!({"bytes": large.weight_bytes(), "tensors": resident[0].len()}), |way| {
        index = 1 - index;
        if way == "pinned" { pinned_copy() } else { restore(way, index) }
    })
}
