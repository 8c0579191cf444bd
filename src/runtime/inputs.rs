//! Putting inputs that are given by name in their entry's order.

use crate::error::{Result, error, quoted};
use crate::graph::{Entry, TensorInfo};
use crate::tensor::TensorView;
use smallvec::SmallVec;

pub(super) fn in_order<'a>(
    entry: &Entry,
    given: &[(&str, TensorView<'a>)],
) -> Result<SmallVec<[TensorView<'a>; 16]>> {
    let wanted = entry.inputs().iter().map(TensorInfo::name);
    let find = |name| given.iter().find(|input| input.0 == name).map(|input| input.1.clone());
    let ordered: Option<SmallVec<_>> = wanted.clone().map(find).collect();
    ordered.filter(|ordered| ordered.len() == given.len()).ok_or_else(|| {
        let (wanted, given) = (quoted(wanted), quoted(given.iter().map(|input| input.0)));
        error!(InvalidInput, "`{}` takes the inputs {wanted}, and got {given}", entry.name())
    })
}
