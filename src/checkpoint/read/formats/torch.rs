//! What `torch.save` writes: a zip archive with a pickle, whose tensors are strided views of the
//! archive's other members.

use super::limits::{CatalogBudget, MOST_AXES, MOST_TENSORS, check_count};
use super::pickle::{Call, Id, Object, Pickle};
use super::zip::{self, Members, read_failure};
use crate::checkpoint::read::checksum::Checksum;
use crate::checkpoint::read::contents::{Contents, FileRange, Placement};
use crate::checkpoint::read::header_cache::{HeaderCache, HeaderKind};
use crate::checkpoint::read::rearrange::dense_strides;
use crate::checkpoint::read::window::Files;
use crate::checkpoint::{StoredTensor, StoredType};
use crate::error::{Result, ensure, error};
use crate::tensor::Extents;
use flate2::CrcReader;
use safetensors::Dtype;
use std::collections::HashSet;
use std::io::{self, BufReader};

/// One container may stand in many places, so a small pickle can describe a vast tree.
const MOST_VISITS_PER_STEP: usize = 8;
/// Handling this much of a key counts as one visit.
const BYTES_PER_VISIT: usize = 64;
const MOST_DEPTH: usize = 64;
/// Views may share or repeat their storages, and so add this much to them in any file.
const MOST_EXPANDED_BYTES: u64 = 64 << 20;
const MOST_EXPANDED_PER_BYTE: u64 = 256;
const TOO_EXPANDED: &str =
    "view that expands the storages past the limit of 64 MiB plus 256 times the file's size";

/// Each with the name of its typed storage, if it has one, and of its `torch.dtype`.
const TYPES: [(Dtype, &str, &str); 18] = [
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

/// `prefix` goes in front of every name. `length` is that of the outermost file.
pub(super) fn parse(
    files: &mut Files<'_>,
    members: &Members,
    prefix: &str,
    length: u64,
    cache: &mut HeaderCache,
) -> Result<Contents> {
    let found =
        members.iter().find_map(|(name, extent)| Some((name.strip_suffix("data.pkl")?, *extent)));
    let (folder, member) = found.ok_or_else(|| error!(Corrupt, "it has no `data.pkl`"))?;
    let (mut allowance, mut bytes) = (CatalogBudget::for_file(length), Vec::new());
    // A pickle that is too long for the cache is never in memory whole.
    let streamed = read_member(files, member, |input| match member.length as usize {
        long if long > cache.most_bytes() => Pickle::read(input, &mut allowance).map(Some),
        _ => input.read_to_end(&mut bytes).map(|_| None).map_err(read_failure),
    })?;
    let is_big_endian = match members.get(&format!("{folder}byteorder")) {
        Some(&order) => read_member(files, order, |input| {
            let mut word = [0; 3];
            input.read_exact(&mut word).map_err(read_failure).map(|()| word == *b"big")
        })?,
        None => false,
    };
    let expansion =
        length.saturating_mul(MOST_EXPANDED_PER_BYTE).saturating_add(MOST_EXPANDED_BYTES);
    let room = members.values().fold(expansion, |room, member| room.saturating_add(member.length));
    let storages = Storages { members, folder };
    let is_cacheable = streamed.is_none() && !is_big_endian;
    if is_cacheable && let Some(known) = recall(cache, (&bytes, prefix), storages, length, room) {
        return Ok(known);
    }

    let pickle = streamed.map_or_else(|| Pickle::read(&mut &bytes[..], &mut allowance), Ok)?;
    let Walk { contents, storage_keys, allowance, .. } =
        Walk::run(&pickle, storages, prefix, is_big_endian, allowance, room)?;
    if is_cacheable {
        let Contents { format, main_branch, ref tensors, ref branches, .. } = contents;
        let kind = HeaderKind::Pickle { format, main_branch, spent: allowance.spent() };
        let texts =
            [prefix].into_iter().chain(storage_keys).chain(branches.iter().map(|text| &**text));
        cache.store(kind, [&bytes, &[]], tensors, texts);
    }
    Ok(contents)
}

/// What walking the pickle gives, if it is the cached one and this file's limits allow it. Where the
/// storages lie and what their checksums are is taken from this file.
fn recall(
    cache: &HeaderCache,
    (pickle, prefix): (&[u8], &str),
    storages: Storages<'_>,
    length: u64,
    mut room: u64,
) -> Option<Contents> {
    let Some((HeaderKind::Pickle { format, main_branch, spent }, known)) = cache.header() else {
        return None;
    };
    let mut texts = cache.further_texts();
    if known != pickle || texts.next() != Some(prefix) {
        return None;
    }
    CatalogBudget::for_file(length).spend(spent).ok()?;
    let mut tensors = cache.tensors();
    for tensor in &mut tensors {
        tensor.1.extent = storages.get(texts.next()?)?;
        room = room.checked_sub(bytes_to_read(tensor))?;
    }
    let (branches, has_distinct_names) = (texts.map(String::from).collect(), true);
    Some(Contents { tensors, has_distinct_names, branches, main_branch, ..Contents::new(format) })
}

/// The members that hold the tensors' data.
#[derive(Clone, Copy)]
struct Storages<'a> {
    members: &'a Members,
    folder: &'a str,
}

impl Storages<'_> {
    fn get(self, key: &str) -> Option<FileRange> {
        self.members.get(&[self.folder, "data/", key].concat()).copied()
    }
}

/// A failed checksum outranks an error from `read`, since it is the cause.
fn read_member<T>(
    files: &mut Files<'_>,
    member: FileRange,
    read: impl FnOnce(&mut dyn io::BufRead) -> Result<T>,
) -> Result<T> {
    let mut input = BufReader::new(CrcReader::new(zip::open(files, member)?));
    let outcome = read(&mut input);
    io::copy(&mut input, &mut io::sink()).map_err(read_failure)?;
    let found = Checksum::Crc32 { seed: 0, sum: input.get_ref().crc().sum() };
    let is_intact = member.checksum.is_none_or(|wanted| wanted == found);
    ensure!(is_intact, Corrupt, "its list of tensors fails its checksum: the file is damaged");
    outcome
}

/// A tensor, or a word for it if it cannot be read.
type View<'a> = Result<(StoredTensor, Placement), &'a str>;

/// Finds the tensors in dicts, lists and modules, and passes over all other objects.
struct Walk<'a> {
    pickle: &'a Pickle,
    storages: Storages<'a>,
    is_big_endian: bool,
    contents: Contents,
    /// Per tensor, if all are views of storages.
    storage_keys: Vec<&'a str>,
    /// The key of the value that is being visited, with a dot after it.
    name: String,
    /// The containers around that value.
    open: Vec<Id>,
    visits: usize,
    allowance: CatalogBudget,
    /// The bytes that further tensors may have.
    room: u64,
}

impl<'a> Walk<'a> {
    fn run(
        pickle: &'a Pickle,
        storages: Storages<'a>,
        prefix: &str,
        is_big_endian: bool,
        allowance: CatalogBudget,
        room: u64,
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
            room,
        };
        walk.visit(pickle.root, true)?;
        let contents = &mut walk.contents;
        ensure!(
            !contents.tensors.is_empty(),
            Unsupported,
            "it has no tensors in its dicts, lists and modules; NumPy's arrays and other objects are \
             passed over, so save a `state_dict()`"
        );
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
        ensure!(
            self.open.len() <= MOST_DEPTH,
            Unsupported,
            "its containers are too deep: the limit is {MOST_DEPTH} levels; save the weights apart"
        );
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
        for &[key, value] in pickle.items(dict) {
            match (self.key(key)?, pickle.get(key)) {
                (text @ Some(key), _) if !skipped.contains(&text) => {
                    self.visit_under(&key, value, may_branch)?
                }
                (_, Object::Integer(key)) => self.visit_under(key, value, may_branch)?,
                _ => {}
            }
        }
        Ok(())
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
        if let (Some("torch._dynamo.eval_frame.OptimizedModule"), &[inner, ..]) =
            (pickle.global(callee), arguments)
        {
            return self.visit_under(&"_orig_mod", inner, false).map(|()| true);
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

    fn add(&mut self, recipe: &str, arguments: &[Id]) -> Result<()> {
        let name = self.name.strip_suffix('.').unwrap_or("tensor");
        check_count(self.contents.tensors.len() + 1, MOST_TENSORS, "tensors")?;
        let axes = arguments.get(2).filter(|_| recipe.starts_with("tensor"));
        let axes = axes.map_or(0, |&shape| self.pickle.sequence(shape).len());
        self.allowance.spend_on_tensor(name, axes)?;
        let opaque = |word: &str| {
            (
                StoredTensor::new(name.into(), StoredType::Opaque(word.into()), Extents::new()),
                Placement::default(),
            )
        };
        let tensor = match recipe {
            "tensor" | "tensor_v2" | "tensor_v3" => {
                let view = self.view(name, recipe == "tensor_v3", arguments);
                let malformed =
                    || error!(Corrupt, "`{name}` is malformed, or its storage is missing");
                let (key, view) = view.ok_or_else(malformed)?;
                self.storage_keys.push(key);
                view.unwrap_or_else(opaque)
            }
            other => opaque(other),
        };
        let tensor = match self.room.checked_sub(bytes_to_read(&tensor)) {
            Some(room) => {
                self.room = room;
                tensor
            }
            None => opaque(TOO_EXPANDED),
        };
        self.contents.tensors.push(tensor);
        Ok(())
    }

    /// Gives `None` if it is malformed, and otherwise the key of its storage as well.
    fn view(&self, name: &str, has_dtype: bool, arguments: &[Id]) -> Option<(&'a str, View<'a>)> {
        let pickle = self.pickle;
        let &[storage, offset, shape, strides, ref rest @ ..] = arguments else { return None };
        let Object::Persistent(storage) = pickle.get(storage) else { return None };
        let &[_, class, key, ..] = pickle.sequence(*storage) else { return None };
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
        let axes = |id| {
            let axes = Some(pickle.sequence(id)).filter(|axes| axes.len() <= MOST_AXES)?;
            axes.iter().map(|&axis| pickle.count(axis)).collect::<Option<Extents>>()
        };
        let (shape, strides) = (axes(shape)?, axes(strides)?);
        let dense = dense_strides(&shape);
        let is_dense =
            (0..shape.len()).all(|axis| shape[axis] <= 1 || strides.get(axis) == dense.get(axis));
        let placement = Placement {
            offset: pickle.count(offset)?.checked_mul(dtype.bitsize() / 8)? as u64,
            strides: (!is_dense).then(|| strides.to_vec()),
            is_big_endian: self.is_big_endian,
            ..Placement::of(extent)
        };
        (strides.len() == shape.len())
            .then(|| (key, Ok((StoredTensor::new(name.into(), dtype.into(), shape), placement))))
    }
}

/// A view's own size or, if that is more, the part of its storage that it lies across.
fn bytes_to_read((stored, placement): &(StoredTensor, Placement)) -> u64 {
    let width = stored.dtype.width().unwrap_or(0);
    match placement.span(&stored.shape, width) {
        Some(span) if width > 0 && span as u64 <= placement.extent.length => {
            span.max(width * stored.shape.iter().product::<usize>()) as u64
        }
        // Such a tensor is refused later.
        _ => 0,
    }
}
