//! The named sizes of a run: read off its inputs, and checked against what the graph demands.

use crate::error::{Result, ensure, error, quoted};
use crate::graph::{Entry, Growth, TensorInfo};
use crate::tensor::{Dim, Extents, TensorView};

pub(super) struct NamedSizes(Vec<(Box<str>, Option<i64>)>);

impl NamedSizes {
    pub(super) fn new(entry: &Entry) -> Self {
        let mut names: Vec<&str> = entry.size_names().collect();
        names.sort_unstable();
        names.dedup();
        Self(names.into_iter().map(|name| (name.into(), None)).collect())
    }

    pub(super) fn get(&self, name: &str) -> Option<i64> {
        self.0.iter().find(|size| *size.0 == *name)?.1
    }

    pub(super) fn length(&self, dim: &Dim) -> usize {
        dim.evaluate(&|name| self.get(name)).unwrap_or(0) as usize
    }

    pub(super) fn shape(&self, tensor: &TensorInfo) -> Extents {
        tensor.shape().iter().map(|dim| self.length(dim)).collect()
    }

    fn slot(&mut self, name: &str) -> Option<&mut Option<i64>> {
        self.0.iter_mut().find(|size| *size.0 == *name).map(|size| &mut size.1)
    }

    pub(super) fn clear(&mut self) {
        self.0.iter_mut().for_each(|size| size.1 = None);
    }

    pub(super) fn copy_from(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(size, other)| size.1 = other.1);
    }

    /// Replaces the sizes that the state sets.
    pub(super) fn set_growths(&mut self, entry: &Entry, length: impl Fn(&Growth) -> i64) {
        for growth in &entry.growths {
            if let Some(slot) = self.slot(&growth.name) {
                *slot = Some(length(growth));
            }
        }
    }

    /// Checks the inputs' types and shapes, and takes from them the sizes that are not set yet.
    /// It allocates only to report a fault.
    pub(super) fn read_from(
        &mut self,
        callee: &str,
        wanted: &[TensorInfo],
        inputs: &[TensorView<'_>],
    ) -> Result<()> {
        ensure!(
            inputs.len() == wanted.len(),
            InvalidInput,
            "`{callee}` takes {} input(s), {}, and got {}",
            wanted.len(),
            quoted(wanted.iter().map(TensorInfo::name)),
            inputs.len()
        );
        let pairs = || wanted.iter().zip(inputs);
        for (dim, &length) in
            pairs().flat_map(|(info, input)| info.shape().iter().zip(input.shape()))
        {
            if let Some(slot) = dim.name().and_then(|name| self.slot(name)) {
                slot.get_or_insert(i64::try_from(length).unwrap_or(i64::MAX));
            }
        }
        let wrong = |info: &TensorInfo, input: &TensorView<'_>, sizes: &str| {
            let (name, wanted) = (info.name(), &info.ty);
            Err(error!(InvalidInput, "input `{name}` must be {wanted}{sizes}, and is {input:?}"))
        };
        for (info, input) in pairs() {
            if info.dtype() != input.dtype() || info.shape().len() != input.shape().len() {
                return wrong(info, input, "");
            }
        }
        for (info, input) in pairs() {
            let mut axes = info.shape().iter().zip(input.shape());
            let size = |name: &str| self.get(name);
            match axes.find(|&(dim, &length)| dim.evaluate(&size) != i64::try_from(length).ok()) {
                Some((dim, _)) if dim.fixed().is_some() => return wrong(info, input, ""),
                Some(_) => return wrong(info, input, &format!(" with {self}")),
                None => {}
            }
        }
        Ok(())
    }

    pub(super) fn set(&mut self, entry: &Entry, sizes: &[(&str, usize)]) -> Result<()> {
        self.clear();
        self.set_growths(entry, |growth| growth.capacity as i64);
        for &(name, length) in sizes {
            let Some(slot) = self.slot(name) else {
                let known = quoted(self.0.iter().map(|size| &size.0));
                return Err(error!(
                    InvalidArgument,
                    "no size is called `{name}`; there are {known}"
                ));
            };
            *slot = Some(i64::try_from(length).unwrap_or(i64::MAX));
        }
        // An input that is only passed through is usually fed at the batch's length, or empty.
        let longest = self.0.iter().filter_map(|size| size.1).max();
        for (name, length) in self.0.iter_mut().filter(|size| size.1.is_none()) {
            *length = longest.filter(|_| entry.only_passes_through(name));
        }
        match self.0.iter().find(|size| size.1.is_none()) {
            Some((name, _)) => Err(error!(InvalidArgument, "the size `{name}` is not given")),
            None => Ok(()),
        }
    }

    pub(super) fn check(&self, entry: &Entry) -> Result<()> {
        for (condition, origin) in &entry.conditions {
            let holds = condition.holds(&|name| self.get(name)) == Some(true);
            ensure!(holds, InvalidInput, "{origin} needs {condition}, and the inputs have {self}");
        }
        Ok(())
    }
}

impl std::fmt::Display for NamedSizes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let known = self.0.iter().filter_map(|(name, size)| Some(format!("{name} = {}", (*size)?)));
        let known = known.collect::<Vec<_>>().join(", ");
        f.write_str(if known.is_empty() { "fixed sizes" } else { &known })
    }
}
