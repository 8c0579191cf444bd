//! Picture files, labelled by their folders or by a table.

mod decode;
pub(super) mod folder;
mod list;
pub(super) mod table;

use super::Reading;
use super::framing::Framing;
use super::naming::{has_extension, number};
use super::source::{Samples, Source, digest, unknown_class};
use crate::error::{Result, ensure, error};
use crate::graph::mix;
use crate::tensor::DType;
use list::{List, Sorter};
use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Their names are kept in memory. So many come from a column that holds something else.
const MOST_CLASSES: usize = 1 << 18;

/// Some are formats that are not decoded. Those are named as bad, since passing over them would
/// lose data in silence.
fn is_picture(path: impl AsRef<Path>) -> bool {
    let refused = ["avif", "bmp", "gif", "heic", "pgm", "ppm", "tif", "tiff", "webp"];
    has_extension(&path, &["jpg", "jpeg", "jpe", "jfif", "png"]) || has_extension(&path, &refused)
}

/// The pictures that have been found so far. A record is a class, a zero byte and a path.
pub(super) struct Listing {
    root: PathBuf,
    table: Option<PathBuf>,
    records: Sorter,
    pub(super) length: u64,
    classes: BTreeSet<String>,
    /// How many more labels are numbers than are not.
    lead_of_numbers: i64,
}

impl Listing {
    fn new(root: &Path, table: Option<&Path>) -> Self {
        let (root, table) = (root.into(), table.map(Into::into));
        Self {
            root,
            table,
            records: Sorter::default(),
            length: 0,
            classes: BTreeSet::new(),
            lead_of_numbers: 0,
        }
    }

    fn add(&mut self, class: &str, path: &Path) -> Result<()> {
        if !class.is_empty() {
            self.lead_of_numbers += if number(class).is_some() { 1 } else { -1 };
            if !self.classes.contains(class) {
                self.classes.insert(class.into());
            }
        }
        let is_few = self.classes.len() <= MOST_CLASSES;
        ensure!(is_few, InvalidInput, "there are more than {MOST_CLASSES} different labels");
        self.length += 1;
        self.records.push([class.as_bytes(), path.as_os_str().as_bytes()].join(&0))
    }
}

/// Labels that are typed get spelled in several ways, which must not become several classes. A
/// single letter may well be a class in each case.
fn check_spelling(names: &[String], table: &Path) -> Result<()> {
    let mut spellings = HashMap::new();
    for name in names.iter().filter(|name| name.chars().count() > 1) {
        if let Some(other) = spellings.insert(name.trim_end_matches('.').to_lowercase(), name) {
            let table = table.display();
            return Err(error!(
                InvalidInput,
                "{table} has the labels `{other}` and `{name}`; spell them alike, or further apart"
            ));
        }
    }
    Ok(())
}

fn split(record: &[u8]) -> (&str, &Path) {
    let (class, path) = record.split_at(record.iter().position(|&byte| byte == 0).unwrap_or(0));
    (str::from_utf8(class).unwrap_or_default(), Path::new(OsStr::from_bytes(&path[1..])))
}

pub(super) struct Pictures {
    root: PathBuf,
    table: Option<PathBuf>,
    list: List,
    class_names: Vec<String>,
    /// By the text of a label. Those that stand for no class are left out.
    labels: HashMap<String, i64>,
    framing: Framing,
    max_pixels: u64,
    identity: u64,
}

impl Pictures {
    pub(super) fn new(listing: Listing, reading: &Reading) -> Result<Self> {
        let [height, width] = reading.size.unwrap_or(reading.default_size);
        let framing =
            Framing::new(reading, [if reading.grey { 1 } else { 3 }, height, width], false)?;
        let Listing { root, table, records, classes, lead_of_numbers, .. } = listing;
        // A few words among numbers are slips, which must not turn all labels into names.
        let are_numbers = (table.is_some() || reading.keeps_numbers) && lead_of_numbers > 0;
        let mut class_names = reading.class_names.clone();
        if class_names.is_empty() && !are_numbers {
            class_names.extend(classes.iter().cloned());
            table.iter().try_for_each(|table| check_spelling(&class_names, table))?;
            if class_names.iter().all(|name| number(name).is_some()) {
                class_names.sort_by_key(|name| number(name));
            }
        }
        let named: HashMap<&String, i64> = class_names.iter().zip(0..).collect();
        let are_indices = are_numbers && !classes.iter().any(|class| named.contains_key(class));
        let label = |class: String| {
            let label = if are_indices { number(&class) } else { named.get(&class).copied() };
            Some((class, label?))
        };
        let labels: HashMap<String, i64> = classes.into_iter().filter_map(label).collect();

        // Not the files' contents, so that a run can go on once a damaged one is replaced.
        let mut identity = framing.digest(0);
        let list = records.finish(|record| {
            let (class, path) = split(record);
            let label = labels.get(class).map_or(u64::MAX, |label| label.cast_unsigned());
            identity = digest(mix(identity, label), path.as_os_str().as_bytes());
        })?;
        let max_pixels = reading.max_pixels;
        Ok(Self { root, table, list, class_names, labels, framing, max_pixels, identity })
    }

    fn label(&self, class: &str) -> Result<i64> {
        self.labels.get(class).copied().ok_or_else(|| match class {
            "" => error!(InvalidInput, "it has no label"),
            _ if self.class_names.is_empty() => {
                error!(InvalidInput, "its label `{class}` is not a whole number, as the others are")
            }
            _ => unknown_class(class),
        })
    }

    fn path(&self, index: u64) -> Result<PathBuf> {
        Ok(self.root.join(split(&self.list.get(index)?).1))
    }
}

impl Source for Pictures {
    fn samples(&self) -> u64 {
        self.list.length
    }

    fn dtype(&self) -> DType {
        DType::U8
    }

    fn shape(&self) -> &[usize] {
        &self.framing.shape
    }

    fn classes(&self) -> Result<usize> {
        let highest = self.labels.values().copied().fold(-1, i64::max);
        Ok(if self.class_names.is_empty() {
            highest.saturating_add(1) as usize
        } else {
            self.class_names.len()
        })
    }

    fn read(&self, first: u64, to: &mut Samples<'_>) -> Result<()> {
        for (place, index) in (first..).take(to.labels.len()).enumerate() {
            let (record, one) = (self.list.get(index)?, &mut to.part(place, 1));
            let (class, path) = split(&record);
            one.labels[0] = self.label(class)?;
            let sides = decode::decode(&self.root.join(path), self.max_pixels, one.scratch)?;
            self.framing.frame(sides, index, one)?;
        }
        Ok(())
    }

    fn class_names(&self) -> &[String] {
        &self.class_names
    }

    fn name(&self, index: u64) -> String {
        match (self.path(index), &self.table) {
            (Ok(path), Some(table)) => format!("{}, listed in {}", path.display(), table.display()),
            (Ok(path), None) => path.display().to_string(),
            (Err(_), _) => format!("picture {index}"),
        }
    }

    fn identity(&self) -> u64 {
        self.identity
    }

    fn revision(&self, index: u64) -> u64 {
        let file = self.path(index).ok().and_then(|path| path.metadata().ok());
        file.map_or(0, |file| {
            [file.mtime(), file.mtime_nsec()]
                .map(i64::cast_unsigned)
                .into_iter()
                .fold(file.len(), mix)
        })
    }
}
