//! Batches to and from dicts of arrays, whose keys are the batch's fields.

use crate::arrays;
use crate::borrowed::BorrowedTensors;
use crate::failure::Outcome;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use steadygraph::rollout::{Batch, Column};
use steadygraph::{DType, Device, Element, TensorView};

fn with_view<T>(
    name: &str,
    array: &Bound<'_, PyAny>,
    dtype: DType,
    work: impl FnOnce(&TensorView<'_>) -> steadygraph::Result<T>,
) -> Outcome<T> {
    let mut borrowed = BorrowedTensors::new(Device::Cpu);
    borrowed.add(name, array, Some(dtype))?;
    Ok(work(&borrowed.views()[0])?)
}

fn fill_column(column: &mut Column, array: &Bound<'_, PyAny>) -> Outcome<()> {
    let (name, dtype) = (column.name().to_owned(), column.view().dtype());
    with_view(&name, array, dtype, |view| column.fill(view))
}

fn fill_list<T: Element>(list: &mut Vec<T>, fields: &Bound<'_, PyAny>, name: &str) -> Outcome<()> {
    with_view(name, &fields.get_item(name)?, T::DTYPE, |view| {
        view.as_slice().map(|it| it.clone_into(list))
    })
}

/// The observations are lists with an array for each part.
pub fn fill(batch: &mut Batch, fields: &Bound<'_, PyAny>) -> Outcome<()> {
    let lists = [
        (&mut batch.observations, "observations"),
        (&mut batch.next_observations, "next_observations"),
    ];
    for (columns, name) in lists {
        for (column, array) in columns.iter_mut().zip(fields.get_item(name)?.try_iter()?) {
            fill_column(column, &array?)?;
        }
    }
    fill_column(&mut batch.actions, &fields.get_item("actions")?)?;
    fill_list(&mut batch.log_probs, fields, "log_probs")?;
    fill_list(&mut batch.rewards, fields, "rewards")?;
    fill_list(&mut batch.terminated, fields, "terminated")?;
    fill_list(&mut batch.truncated, fields, "truncated")?;
    fill_list(&mut batch.valid, fields, "valid")?;
    batch.versions.resize(batch.len(), 0);
    batch.envs = fields.get_item("envs")?.extract()?;
    Ok(())
}

/// The fields that a replay buffer keeps.
pub fn transitions<'py>(py: Python<'py>, batch: &Batch) -> Outcome<Bound<'py, PyDict>> {
    let (fields, rows) = (PyDict::new(py), [batch.len()]);
    for (name, columns) in
        [("observations", &batch.observations), ("next_observations", &batch.next_observations)]
    {
        let parts = columns.iter().map(|column| arrays::copy_of(py, &column.view()));
        fields.set_item(name, parts.collect::<Outcome<Vec<_>>>()?)?;
    }
    let others = [
        ("actions", batch.actions.view()),
        ("rewards", TensorView::new(&batch.rewards, &rows)?),
        ("terminated", TensorView::new(&batch.terminated, &rows)?),
    ];
    for (name, view) in others {
        fields.set_item(name, arrays::copy_of(py, &view)?)?;
    }
    Ok(fields)
}
