//! Finding the tensors and arrays in a pickle, whichever file it is part of.

use super::limits::{CatalogBudget, MOST_TENSORS, check_count, check_depth};
use super::pickle::{Call, Id, Object, Pickle};
use super::pickled_array::PickledArray;
use super::zip::Members;
use crate::checkpoint::read::contents::{Contents, FileRange, Placement};
use crate::checkpoint::read::rearrange::dense_strides;
use crate::checkpoint::{StoredTensor, StoredType};
use crate::error::{Result, ensure, error};
use crate::tensor::Extents;
use safetensors::Dtype;
use std::collections::HashSet;

/// One container may stand in many places, so a small pickle can describe a vast tree.
const MOST_VISITS_PER_STEP: usize = 8;
/// Handling this much of a key counts as one visit.
const BYTES_PER_VISIT: usize = 64;
/// Views may share or repeat their storages, and so add this much to them in any file.
const MOST_EXPANDED_BYTES: u64 = 64 << 20;
const MOST_EXPANDED_PER_BYTE: u64 = 256;
const TOO_EXPANDED: &str =
    "view that expands the storages past the limit of 64 MiB plus 256 times the file's size";

/// Each with the name of its typed storage, if it has one, and of its `torch.dtype`.
pub(super) const TYPES: [(Dtype, &str, &str); 18] = [
    (Dtype::F32, "FloatStorage", "float32"),
    (Dtype::F64, "DoubleStorage", "float64"),
    (Dtype::F16, "HalfStorage", "float16"),
    (Dtype::BF16, "BFloat16Storage", "bfloat16"),
    (Dtype::I64, "LongStorage", "int64"),
    (Dtype::I32, "IntStorage", "int32"),
    (Dtype::I16, "ShortStorage", "int16"),
    (Dtype::I8, "CharStorage", "int8"),
    (Dtype::U8, "ByteStorage", "uint8"),
    (Dtype::BOOL, "BoolStorage", "bool"),
    (Dtype::C64, "ComplexFloatStorage", "complex64"),
    (Dtype::U16, "", "uint16"),
    (Dtype::U32, "", "uint32"),
    (Dtype::U64, "", "uint64"),
    (Dtype::F8_E4M3, "", "float8_e4m3fn"),
    (Dtype::F8_E5M2, "", "float8_e5m2"),
    (Dtype::F8_E4M3FNUZ, "", "float8_e4m3fnuz"),
    (Dtype::F8_E5M2FNUZ, "", "float8_e5m2fnuz"),
];

/// The key under which an array's data lies in the pickle itself.
const IN_PICKLE: &str = "../data.pkl";
/// TorchScript's classes are under this module.
const SCRIPTED: &str = "__torch__.";

/// Where the tensors' data lies.
#[derive(Clone, Copy)]
pub(super) struct Storages<'a> {
    /// Each storage is `data/KEY` in the folder.
    pub(super) members: &'a Members,
    pub(super) folder: &'a str,
    /// What the pickle was read from.
    pub(super) pickle: FileRange,
    /// The length of the outermost file.
    pub(super) file_length: u64,
}

impl Storages<'_> {
    pub(super) fn get(self, key: &str) -> Option<FileRange> {
        if key == IN_PICKLE {
            return Some(self.pickle);
        }
        self.members.get(&[self.folder, "data/", key].concat()).copied()
    }

    /// The bytes that all views together may have.
    pub(super) fn room(self) -> u64 {
        let expansion = self.file_length.saturating_mul(MOST_EXPANDED_PER_BYTE);
        let lengths = self.members.values().map(|member| member.length);
        lengths.fold(expansion.saturating_add(MOST_EXPANDED_BYTES), u64::saturating_add)
    }

    /// Beside tensors, arrays are mostly statistics and random states, which no model has to use.
    pub(super) fn mark_extras(self, tensors: &mut [(StoredTensor, Placement)]) {
        if tensors.iter().any(|(_, placement)| placement.extent != self.pickle) {
            for (stored, placement) in tensors {
                stored.is_extra = placement.extent == self.pickle;
            }
        }
    }
}

/// A tensor, or a word for it if it cannot be read.
type View<'a> = Result<(StoredTensor, Placement), &'a str>;

/// Finds the tensors in dicts, lists and modules, and passes over all other objects.
pub(super) struct Walk<'a> {
    pickle: &'a Pickle,
    storages: Storages<'a>,
    is_big_endian: bool,
    pub(super) contents: Contents,
    /// Per tensor, if all are views of storages.
    pub(super) storage_keys: Vec<&'a str>,
    /// The key of the value that is being visited, with a dot after it.
    name: String,
    /// The containers around that value.
    open: Vec<Id>,
    visits: usize,
    pub(super) allowance: CatalogBudget,
    /// The bytes that further tensors may have.
    room: u64,
}

impl<'a> Walk<'a> {
    pub(super) fn run(
        pickle: &'a Pickle,
        storages: Storages<'a>,
        prefix: &str,
        is_big_endian: bool,
        allowance: CatalogBudget,
    ) -> Result<Self> {
        let mut walk = Self {
            pickle,
            storages,
            is_big_endian,
            contents: Contents::new("PyTorch"),
            storage_keys: Vec::new(),
            name: prefix.into(),
            open: Vec::new(),
            visits: 0,
            allowance,
            room: storages.room(),
        };
        walk.visit(pickle.root, true)?;
        let contents = &mut walk.contents;
        let is_scripted = pickle.called(pickle.root).is_some_and(|it| it.0.starts_with(SCRIPTED));
        let cure = match is_scripted {
            true => "freezing a module takes their names, so save it without `torch.jit.freeze`",
            false => "other objects are passed over, so save a `state_dict()`",
        };
        ensure!(
            !contents.tensors.is_empty(),
            Unsupported,
            "it has no tensors or arrays in its dicts, lists and modules; {cure}"
        );
        storages.mark_extras(&mut contents.tensors);
        if is_scripted {
            contents.format = "TorchScript";
        }
        let is_lightning = pickle.item(pickle.root, "pytorch-lightning_version").is_some();
        if is_lightning && contents.branches.iter().any(|branch| branch == "state_dict.") {
            (contents.format, contents.main_branch) = ("Lightning", "state_dict.");
        }
        Ok(walk)
    }

    fn count_visits(&mut self, count: usize) -> Result<()> {
        self.visits += count;
        ensure!(
            self.visits <= MOST_VISITS_PER_STEP * self.pickle.steps,
            Unsupported,
            "its containers stand in too many places: the limit is {MOST_VISITS_PER_STEP} items \
             for each opcode of its pickle; save the weights apart"
        );
        Ok(())
    }

    fn key(&mut self, id: Id) -> Result<Option<&'a str>> {
        let text = self.pickle.text(id);
        self.count_visits(1 + text.map_or(0, str::len) / BYTES_PER_VISIT).map(|()| text)
    }

    /// The parts of a module are no branches, since its state dict would be flat.
    fn visit(&mut self, id: Id, may_branch: bool) -> Result<()> {
        self.count_visits(1)?;
        check_depth(self.open.len())?;
        if self.open.contains(&id) {
            return Ok(());
        }
        self.open.push(id);
        let (pickle, before) = (self.pickle, self.contents.tensors.len());
        let mut is_container = true;
        match pickle.get(id) {
            Object::Sequence(items) => {
                for (position, &item) in items.iter().enumerate() {
                    self.visit_under(&position, item, true)?;
                }
            }
            Object::Call(call) if call.items.is_empty() => {
                is_container = self.visit_object(call)?
            }
            _ => self.visit_items(id, &[], true)?,
        }
        if is_container
            && may_branch
            && !self.name.is_empty()
            && self.contents.tensors.len() > before
        {
            self.allowance.spend(size_of::<String>() + self.name.len())?;
            self.contents.branches.push(self.name.clone());
        }
        self.open.pop();
        Ok(())
    }

    fn visit_under(&mut self, key: &dyn std::fmt::Display, id: Id, may_branch: bool) -> Result<()> {
        if !matches!(self.pickle.get(id), Object::Sequence(_) | Object::Dict(_) | Object::Call(_)) {
            return self.count_visits(1);
        }
        let length = self.name.len();
        self.name += &format!("{key}.");
        self.visit(id, may_branch)?;
        self.name.truncate(length);
        Ok(())
    }

    fn visit_items(&mut self, dict: Id, skipped: &[Id], may_branch: bool) -> Result<()> {
        let pickle = self.pickle;
        let skipped: HashSet<_> =
            skipped.iter().map(|&key| self.key(key)).collect::<Result<_>>()?;
        for &item in pickle.items(dict) {
            match pickle.text(item[0]) {
                text @ Some(_) if skipped.contains(&text) => self.key(item[0]).map(drop)?,
                _ => self.visit_item(item, may_branch)?,
            }
        }
        Ok(())
    }

    fn visit_item(&mut self, [key, value]: [Id; 2], may_branch: bool) -> Result<()> {
        match (self.key(key)?, self.pickle.get(key)) {
            (Some(key), _) => self.visit_under(&key, value, may_branch),
            (_, Object::Integer(key)) => self.visit_under(key, value, may_branch),
            _ => Ok(()),
        }
    }

    /// Says whether it is a container.
    fn visit_object(&mut self, call: &Call) -> Result<bool> {
        let pickle = self.pickle;
        self.count_visits(call.state.map_or(0, |state| pickle.items(state).len()))?;
        let part = |key| pickle.item(call.state?, key);
        if let (Some(parameters), Some(buffers), Some(modules)) =
            (part("_parameters"), part("_buffers"), part("_modules"))
        {
            // Protocol 2 writes a set as a call on a list.
            let unsaved = part("_non_persistent_buffers_set").map(|set| match pickle.get(set) {
                Object::Call(call) => {
                    pickle.sequence(call.arguments).first().copied().unwrap_or(set)
                }
                _ => set,
            });
            self.visit_items(parameters, &[], false)?;
            self.visit_items(buffers, unsaved.map_or(&[], |set| pickle.sequence(set)), false)?;
            return self.visit_items(modules, &[], false).map(|()| true);
        }
        let (mut callee, mut arguments) = (call.callee, pickle.sequence(call.arguments));
        if let Some(array) = PickledArray::of(pickle, call) {
            return self.add_array(&array).map(|()| false);
        }
        match (pickle.global(callee).unwrap_or_default(), arguments) {
            ("torch._dynamo.eval_frame.OptimizedModule", &[inner, ..]) => {
                return self.visit_under(&"_orig_mod", inner, false).map(|()| true);
            }
            // Before 0.4.1, PyTorch wrote a parameter as a call of its class.
            ("flax.core.frozen_dict.FrozenDict" | "torch.nn.parameter.Parameter", &[inner, ..]) => {
                self.visit(inner, false)?;
                return Ok(matches!(pickle.get(inner), Object::Dict(_)));
            }
            // Python 2 writes it as a call on a list of pairs.
            ("collections.OrderedDict", &[pairs]) => {
                for &pair in pickle.sequence(pairs) {
                    self.count_visits(1)?;
                    if let &[key, value] = pickle.sequence(pair) {
                        self.visit_item([key, value], true)?;
                    }
                }
                return Ok(true);
            }
            (class, _) if class.starts_with(SCRIPTED) => {
                // Its lists only repeat its weights, as an LSTM's does.
                let attributes = call.state.map_or(&[][..], |state| pickle.items(state));
                for &item in attributes.iter().filter(|item| pickle.called(item[1]).is_some()) {
                    self.visit_item(item, false)?;
                }
                return Ok(true);
            }
            _ => {}
        }
        // A tensor of a subclass, or with attributes, has the plain recipe inside its own.
        if let (
            Some("torch._tensor._rebuild_from_type_v2" | "torch._tensor._rebuild_from_type"),
            &[inner, _, theirs, ..],
        ) = (pickle.global(callee), arguments)
        {
            (callee, arguments) = (inner, pickle.sequence(theirs));
        }
        let recipe =
            pickle.global(callee).and_then(|name| name.strip_prefix("torch._utils._rebuild_"));
        match (recipe, arguments) {
            (None, _) => {}
            (Some("parameter" | "parameter_with_state"), &[data, ..]) => self.visit(data, false)?,
            (Some(recipe), _) => self.add(recipe, arguments)?,
        }
        Ok(false)
    }

    /// Checks the limits for one more tensor, and gives its name.
    fn admit(&mut self, shape: Option<Id>) -> Result<String> {
        let name = self.name.strip_suffix('.').unwrap_or("tensor");
        check_count(self.contents.tensors.len() + 1, MOST_TENSORS, "tensors")?;
        let axes = shape.map_or(0, |shape| self.pickle.sequence(shape).len());
        self.allowance.spend_on_tensor(name, axes).map(|()| name.into())
    }

    fn add_array(&mut self, array: &PickledArray) -> Result<()> {
        let Some(element) = array.element(self.pickle) else { return Ok(()) };
        let name = self.admit(Some(array.shape))?;
        let tensor = array.locate(self.pickle, self.storages.pickle, &name, element);
        self.storage_keys.push(IN_PICKLE);
        self.push(
            tensor.ok_or_else(|| error!(Corrupt, "the data of `{name}` does not fit its shape"))?,
        );
        Ok(())
    }

    fn add(&mut self, recipe: &str, arguments: &[Id]) -> Result<()> {
        let name =
            &self.admit(arguments.get(2).copied().filter(|_| recipe.starts_with("tensor")))?;
        let storage = arguments.first().and_then(|&storage| self.pickle.called(storage));
        let tensor = match recipe {
            _ if storage.is_some_and(|it| it.0 == "torch.storage._load_from_bytes") => {
                opaque(name, "of a tensor that `pickle.dump` wrote; write it with `torch.save`")
            }
            "tensor" | "tensor_v2" | "tensor_v3" => {
                let view = self.view(name, recipe == "tensor_v3", arguments);
                let malformed =
                    || error!(Corrupt, "`{name}` is malformed, or its storage is missing");
                let (key, view) = view.ok_or_else(malformed)?;
                self.storage_keys.push(key);
                view.unwrap_or_else(|word| opaque(name, word))
            }
            other => opaque(name, other),
        };
        self.push(tensor);
        Ok(())
    }

    fn push(&mut self, tensor: (StoredTensor, Placement)) {
        let tensor = match self.room.checked_sub(bytes_to_read(&tensor)) {
            Some(room) => {
                self.room = room;
                tensor
            }
            None => opaque(&tensor.0.name, TOO_EXPANDED),
        };
        self.contents.tensors.push(tensor);
    }

    /// Gives `None` if it is malformed, and otherwise the key of its storage as well.
    fn view(&self, name: &str, has_dtype: bool, arguments: &[Id]) -> Option<(&'a str, View<'a>)> {
        let pickle = self.pickle;
        let &[storage, offset, shape, strides, ref rest @ ..] = arguments else { return None };
        let Object::Persistent(storage) = pickle.get(storage) else { return None };
        let &[_, class, key, ref more @ ..] = pickle.sequence(*storage) else { return None };
        // Up to 0.4, a storage could itself be a view: its key, its offset and its length.
        let skipped = match more.get(2).map(|&view| pickle.sequence(view)) {
            Some(&[_, offset, _]) => pickle.count(offset)?,
            _ => 0,
        };
        let key = pickle.text(key)?;
        let extent = self.storages.get(key)?;
        let word =
            pickle.global(if has_dtype { *rest.get(2)? } else { class })?.rsplit('.').next()?;
        let known =
            TYPES.iter().find(|(_, class, dtype)| word == if has_dtype { *dtype } else { *class });
        let Some(&(dtype, ..)) = known.filter(|known| known.0 != Dtype::C64 || !self.is_big_endian)
        else {
            return Some((key, Err(word)));
        };
        if rest
            .get(2 + usize::from(has_dtype))
            .is_some_and(|&flags| !pickle.items(flags).is_empty())
        {
            return Some((key, Err("negated or conjugated view")));
        }
        let (shape, strides) = (pickle.axes(shape)?, pickle.axes(strides)?);
        let dense = dense_strides(&shape);
        let is_dense =
            (0..shape.len()).all(|axis| shape[axis] <= 1 || strides.get(axis) == dense.get(axis));
        let placement = Placement {
            offset: pickle.count(offset)?.checked_add(skipped)?.checked_mul(dtype.bitsize() / 8)?
                as u64,
            strides: (!is_dense).then(|| strides.to_vec()),
            is_big_endian: self.is_big_endian,
            ..Placement::of(extent)
        };
        (strides.len() == shape.len())
            .then(|| (key, Ok((StoredTensor::new(name.into(), dtype.into(), shape), placement))))
    }
}

fn opaque(name: &str, word: &str) -> (StoredTensor, Placement) {
    let dtype = StoredType::Opaque(word.into());
    (StoredTensor::new(name.into(), dtype, Extents::new()), Placement::default())
}

/// A view's own size or, if that is more, the part of its storage that it lies across.
pub(super) fn bytes_to_read((stored, placement): &(StoredTensor, Placement)) -> u64 {
    let width = stored.dtype.width().unwrap_or(0);
    match placement.span(&stored.shape, width) {
        Some(span) if width > 0 && span as u64 <= placement.extent.length => {
            span.max(width * stored.shape.iter().product::<usize>()) as u64
        }
        // Such a tensor is refused later.
        _ => 0,
    }
}
