//! What `flax.serialization` writes: nested MessagePack maps, in which an array is an extension value
//! that holds its shape, its type's name and its data.

use super::limits::{CatalogBudget, MOST_AXES, MOST_NAME_BYTES, MOST_TENSORS};
use super::limits::{check_count, check_depth};
use super::pickle_walk::TYPES;
use super::section::Section;
use crate::checkpoint::read::contents::{Contents, FileRange, Placement, Slice};
use crate::checkpoint::read::window::Files;
use crate::checkpoint::{StoredTensor, StoredType};
use crate::error::{Error, Result, ensure, error};
use crate::tensor::Extents;

/// A checkpoint takes about ten for each array.
const MOST_VALUES: usize = 20_000_000;
/// The extension types of an array, and of a NumPy scalar, which is written as one.
const ARRAYS: [u8; 2] = [1, 3];
/// Flax replaces an array of over 1 GiB with a map of this key, `shape` and flat `chunks`.
const CHUNKED: &str = "__msgpack_chunked_array__";

/// The start of a value. What it has a length or a count of is still to be read.
enum Head {
    Integer(i64),
    Text(u64),
    Bytes(u64),
    List(u64),
    Map(u64),
    Extension { kind: u8, length: u64 },
    Other,
}

struct Parser<'a, 'b> {
    input: Section<'a, 'b>,
    contents: Contents,
    allowance: CatalogBudget,
    /// The key of the value that is being read, with a dot after it.
    name: String,
    values: usize,
}

pub(super) fn parse(files: &mut Files<'_>, file: usize) -> Result<Contents> {
    let allowance = CatalogBudget::for_file(files.length(file));
    let (input, contents) = (Section::whole(files, file), Contents::new("Flax"));
    let mut parser = Parser { input, contents, allowance, name: String::new(), values: 0 };
    parser.value(0)?;
    let surplus = parser.input.extent.length - parser.input.position;
    ensure!(surplus == 0, Corrupt, "{surplus} stray bytes follow its MessagePack");
    let has_arrays = !parser.contents.tensors.is_empty();
    ensure!(has_arrays, Unsupported, "it is MessagePack with no arrays as Flax writes them");
    Ok(parser.contents)
}

impl Parser<'_, '_> {
    fn number(&mut self, length: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.input.fill(&mut bytes[8 - length..]).map(|()| u64::from_be_bytes(bytes))
    }

    fn head(&mut self) -> Result<Head> {
        self.values += 1;
        check_count(self.values, MOST_VALUES, "values")?;
        let marker = self.number(1)? as u8;
        Ok(match marker {
            0x00..=0x7f | 0xe0..=0xff => Head::Integer(marker.cast_signed().into()),
            0x80..=0x8f => Head::Map((marker & 0x0f).into()),
            0x90..=0x9f => Head::List((marker & 0x0f).into()),
            0xa0..=0xbf => Head::Text((marker & 0x1f).into()),
            // These are nil, false and true, and then the floats.
            0xc0 | 0xc2 | 0xc3 => Head::Other,
            0xca | 0xcb => self.input.pass(4 << (marker - 0xca)).map(|()| Head::Other)?,
            0xc1 => return Err(self.malformed()),
            0xc4..=0xc6 => Head::Bytes(self.number(1 << (marker - 0xc4))?),
            0xc7..=0xc9 => {
                let length = self.number(1 << (marker - 0xc7))?;
                Head::Extension { kind: self.number(1)? as u8, length }
            }
            0xcc..=0xcf => {
                self.number(1 << (marker - 0xcc))?.try_into().map_or(Head::Other, Head::Integer)
            }
            0xd0..=0xd3 => {
                let length = 1 << (marker - 0xd0);
                let unused = 64 - 8 * length;
                Head::Integer((self.number(length)? << unused).cast_signed() >> unused)
            }
            0xd4..=0xd8 => {
                Head::Extension { kind: self.number(1)? as u8, length: 1 << (marker - 0xd4) }
            }
            0xd9..=0xdb => Head::Text(self.number(1 << (marker - 0xd9))?),
            0xdc | 0xdd => Head::List(self.number(2 << (marker - 0xdc))?),
            0xde | 0xdf => Head::Map(self.number(2 << (marker - 0xde))?),
        })
    }

    /// Reads a key or a type's name.
    fn word(&mut self) -> Result<String> {
        match self.head()? {
            Head::Integer(number) => Ok(number.to_string()),
            Head::Text(length) | Head::Bytes(length) => {
                check_count(length as usize, MOST_NAME_BYTES, "bytes in a key")?;
                let mut bytes = vec![0; length as usize];
                self.input.fill(&mut bytes).map(|()| String::from_utf8_lossy(&bytes).into())
            }
            _ => Err(error!(Unsupported, "it has a key that is neither a text nor an integer")),
        }
    }

    fn value(&mut self, depth: usize) -> Result<()> {
        check_depth(depth)?;
        let (count, has_keys) = match self.head()? {
            Head::Map(count) => (count, true),
            Head::List(count) => (count, false),
            Head::Extension { kind, length } if ARRAYS.contains(&kind) => {
                let (dtype, shape, extent) = self.array(length)?;
                return self.add(dtype, shape, Placement::of(extent));
            }
            Head::Text(length) | Head::Bytes(length) | Head::Extension { length, .. } => {
                return self.input.pass(length);
            }
            Head::Integer(_) | Head::Other => return Ok(()),
        };
        let (length, before) = (self.name.len(), self.contents.tensors.len());
        for position in 0..count {
            let key = if has_keys { self.word()? } else { position.to_string() };
            if key == CHUNKED {
                return if (position, count) == (0, 3) {
                    self.chunked()
                } else {
                    Err(self.malformed())
                };
            }
            self.name.extend([&key, "."]);
            self.value(depth + 1)?;
            self.name.truncate(length);
        }
        if depth > 0 && self.contents.tensors.len() > before {
            self.allowance.spend(size_of::<String>() + length)?;
            self.contents.branches.push(self.name.clone());
        }
        Ok(())
    }

    fn array(&mut self, length: u64) -> Result<(StoredType, Extents, FileRange)> {
        let end = self.input.position + length;
        let (Head::List(3), Head::List(axes)) = (self.head()?, self.head()?) else {
            return Err(self.malformed());
        };
        let (shape, word) = (self.shape(axes, false)?, self.word()?);
        let known = TYPES.iter().find(|known| known.2 == word);
        let dtype = known.map_or(StoredType::Opaque(format!("{word:.32}")), |known| known.0.into());
        let Head::Bytes(length) = self.head()? else { return Err(self.malformed()) };
        let extent = FileRange { start: self.input.position, length, ..self.input.extent };
        self.input.pass(length)?;
        match self.input.position == end && fills(&dtype, &shape, length) {
            true => Ok((dtype, shape, extent)),
            false => Err(self.malformed()),
        }
    }

    /// A chunked array's shape and chunks are maps whose keys count from 0.
    fn expect_key(&mut self, key: &dyn ToString) -> Result<()> {
        if self.word()? == key.to_string() { Ok(()) } else { Err(self.malformed()) }
    }

    fn shape(&mut self, axes: u64, has_keys: bool) -> Result<Extents> {
        check_count(axes as usize, MOST_AXES, "axes in an array")?;
        let axis = |position: u64| {
            if has_keys {
                self.expect_key(&position)?;
            }
            match self.head()? {
                Head::Integer(length @ 0..) => Ok(length as usize),
                _ => Err(self.malformed()),
            }
        };
        (0..axes).map(axis).collect()
    }

    fn map_under(&mut self, key: &str) -> Result<u64> {
        self.expect_key(&key)?;
        if let Head::Map(count) = self.head()? { Ok(count) } else { Err(self.malformed()) }
    }

    fn chunked(&mut self) -> Result<()> {
        let Head::Other = self.head()? else { return Err(self.malformed()) };
        let axes = self.map_under("shape")?;
        let shape = self.shape(axes, true)?;
        let (mut slices, mut common, mut bytes) = (Vec::new(), None, 0);
        for position in 0..self.map_under("chunks")? {
            self.expect_key(&position)?;
            let Head::Extension { kind: 1, length } = self.head()? else {
                return Err(self.malformed());
            };
            let (dtype, _, extent) = self.array(length)?;
            if *common.get_or_insert_with(|| dtype.clone()) != dtype {
                return Err(self.malformed());
            }
            self.allowance.spend(size_of::<Slice>() + 2 * shape.len() * size_of::<usize>())?;
            // A chunk is one row, which runs on past the end of the last axis.
            let width = dtype.width().unwrap_or(1);
            let along_last = |others: usize, last: u64| {
                let others = std::iter::repeat_n(others, shape.len().saturating_sub(1));
                others.chain([last as usize / width]).collect()
            };
            slices.push(Slice {
                origin: along_last(0, bytes),
                shape: along_last(1, extent.length),
                extent,
            });
            bytes += extent.length;
        }
        let dtype = common.filter(|dtype| fills(dtype, &shape, bytes));
        let (dtype, first) = (dtype.ok_or_else(|| self.malformed())?, slices[0].extent);
        self.add(dtype, shape, Placement { slices: slices.into(), ..Placement::of(first) })
    }

    fn own_name(&self) -> &str {
        self.name.strip_suffix('.').unwrap_or_default()
    }

    fn add(&mut self, dtype: StoredType, shape: Extents, placement: Placement) -> Result<()> {
        let name = self.own_name().to_owned();
        check_count(self.contents.tensors.len() + 1, MOST_TENSORS, "tensors")?;
        self.allowance.spend_on_tensor(&name, shape.len())?;
        self.contents.tensors.push((StoredTensor::new(name, dtype, shape), placement));
        Ok(())
    }

    fn malformed(&self) -> Error {
        error!(Corrupt, "its MessagePack is malformed at `{:.200}`", self.own_name())
    }
}

/// Whether an array has this many bytes. One whose type is not read may have any number.
fn fills(dtype: &StoredType, shape: &[usize], bytes: u64) -> bool {
    dtype
        .width()
        .is_none_or(|width| Placement::default().span(shape, width) == Some(bytes as usize))
}
