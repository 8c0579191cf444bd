//! Picture list, labelled by their folders or by a table.

mod decode;
mod external_sort;
pub(super) mod folder;
pub(super) mod table;

use super::naming::{ClassIndex, canonical, has_extension, number};
use super::open_options::{Reading, SplitChoice};
use super::source::{PixelBuffers, Samples, Source, digest, is_bad_sample, unknown_class};
use super::splits::{NO_SPLITS, has_train_and_eval, is_split};
use super::transform::Transform;
use crate::error::{Result, ensure, error, quoted};
use crate::graph::mix;
use crate::memory::Owner;
use crate::tensor::DType;
use external_sort::{ExternalSorter, SortedFile};
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::panic::Location;
use std::path::{Path, PathBuf};
use unicode_normalization::UnicodeNormalization;

const DEFAULT_SIZE: [usize; 2] = [224, 224];
const DEFAULT_MAX_PIXELS: u64 = 64_000_000;
/// Class names are kept in memory. A column with more labels than this holds something else.
const MAX_CLASSES: usize = 1 << 18;
/// What R, pandas, databases and spreadsheets write for a value that is missing.
const MISSING: [&str; 10] =
    ["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "#REF!"];
/// The most pictures, and about the most bytes of their list, that a resume compares.
const MAX_COMPARED: u64 = 1024;
const MAX_COMPARED_BYTES: u64 = 16 << 20;

/// This includes formats that cannot be decoded. Those become bad samples, since ignoring them
/// would lose data in silence.
fn is_picture(path: impl AsRef<Path>) -> bool {
    let refused = ["avif", "bmp", "gif", "heic", "pgm", "ppm", "tif", "tiff", "webp"];
    has_extension(&path, &["jpg", "jpeg", "jpe", "jfif", "png"]) || has_extension(&path, &refused)
}

/// The pictures that have been found so far. A record is a label as it was spelt, a path and, for a
/// table, the number of a line, with a zero byte between each and the next.
#[derive(Default)]
pub(super) struct PictureListing {
    root: PathBuf,
    table: Option<PathBuf>,
    records: ExternalSorter,
    pub(super) length: u64,
    /// The number of the table's rows that belong to other splits.
    pub(super) in_other_splits: u64,
    /// Each spelling of a label, with its [`canonical`] one.
    classes: BTreeMap<String, String>,
    /// How many rows have each of the [`MISSING`] words as their label.
    missing: BTreeMap<String, u64>,
    /// How many more labels are numbers than are not.
    numeric_margin: i64,
}

impl PictureListing {
    fn new(root: &Path, table: Option<&Path>) -> Self {
        Self { root: root.into(), table: table.map(Into::into), ..Self::default() }
    }

    fn add(&mut self, class: &str, path: &Path, line: Option<u64>) -> Result<()> {
        if !class.is_empty() {
            if !self.classes.contains_key(class) {
                // A folder of characters may have one for the space.
                let plain = Some(canonical(class)).filter(|plain| !plain.is_empty());
                self.classes.insert(class.into(), plain.unwrap_or_else(|| class.into()));
            }
            let name = &self.classes[class];
            self.numeric_margin += if number(name).is_some() { 1 } else { -1 };
            if self.table.is_some() && MISSING.contains(&&name[..]) {
                *self.missing.entry(name.clone()).or_default() += 1;
            }
        }
        let is_few = self.classes.len() <= MAX_CLASSES;
        ensure!(is_few, InvalidInput, "there are more than {MAX_CLASSES} different labels");
        self.length += 1;
        let mut record = [class.as_bytes(), path.as_os_str().as_bytes()].join(&0);
        record.extend(line.iter().flat_map(|line| format!("\0{line}").into_bytes()));
        self.records.push(record)
    }
}

/// The spelling by which each class is sorted. One that has a single spelling keeps the place that
/// torchvision gives it.
fn sort_keys_of(classes: &BTreeMap<String, String>) -> HashMap<&String, &String> {
    let mut sort_keys = HashMap::new();
    for (spelling, name) in classes {
        sort_keys.entry(name).or_insert(if classes.contains_key(name) { name } else { spelling });
    }
    sort_keys
}

fn missing_label_message(word: &str, rows: u64) -> String {
    format!(
        "the label `{word}` of {rows} row(s) is taken for a missing one; if it is a class, give \
         `keep_label` (--keep-label '{word}')"
    )
}

fn names_in_order(
    sort_keys: &HashMap<&String, &String>,
    missing: &BTreeMap<String, u64>,
) -> Vec<String> {
    let mut names = Vec::from_iter(sort_keys.keys().map(|&name| name.clone()));
    names.retain(|name| !missing.contains_key(name));
    names.sort_by_key(|name| sort_keys[name]);
    if names.iter().all(|name| number(name).is_some()) {
        names.sort_by_key(|name| number(name));
    }
    names
}

/// Labels that are typed get spelled in several ways, which must not become several classes. A
/// single letter may well be a class in each case.
fn check_labels(names: &[String], table: &Path, reading: &Reading) -> Result<()> {
    let (mut spellings, table) = (HashMap::new(), table.display());
    let plain = |c: char| match c {
        '\u{2018}' | '\u{2019}' => '\'',
        '\u{201c}' | '\u{201d}' => '"',
        '\u{2010}'..='\u{2014}' | '\u{2212}' => '-',
        _ => c,
    };
    for name in names.iter().filter(|name| name.chars().count() > 1) {
        let normalized: String = name.trim_end_matches('.').nfkc().map(plain).collect();
        if let Some(other) = spellings.insert(normalized.to_lowercase(), name) {
            return Err(error!(
                InvalidInput,
                "{table} has the labels `{other}` and `{name}`; spell them alike, or further apart"
            ));
        }
    }
    ensure!(
        reading.splits == SplitChoice::Everything
            || !names.iter().all(|name| is_split(name))
            || !has_train_and_eval(names.iter().map(String::as_str)),
        InvalidInput,
        "the labels of {table} would be {}, which name splits; name the column of the \
         classes (--label-column), or give {NO_SPLITS} if they are classes",
        quoted(names)
    );
    Ok(())
}

/// Sorts the records again with the usual spelling of each label, so that the order of a class's
/// pictures does not depend on who typed which.
fn respell(records: ExternalSorter, usual: &HashMap<&str, &str>) -> Result<ExternalSorter> {
    if usual.is_empty() {
        return Ok(records);
    }
    let (list, mut records) = (records.finish(|_| ())?, ExternalSorter::default());
    for index in 0..list.length {
        let record = list.get(index)?;
        let own = parse_record(&record).0;
        records.push([usual.get(own).unwrap_or(&own).as_bytes(), &record[own.len()..]].concat())?;
    }
    Ok(records)
}

/// Returns the label, the path and the line.
fn parse_record(record: &[u8]) -> (&str, &Path, &str) {
    let mut fields = record.split(|&byte| byte == 0);
    let [class, path, line] = [(); 3].map(|()| fields.next().unwrap_or_default());
    let text = |bytes| str::from_utf8(bytes).unwrap_or_default();
    (text(class), Path::new(OsStr::from_bytes(path)), text(line))
}

pub(super) struct Pictures {
    root: PathBuf,
    table: Option<PathBuf>,
    list: SortedFile,
    class_names: Vec<String>,
    /// The label for each spelling. Spellings that stand for no class are left out.
    labels: HashMap<String, i64>,
    /// The words that would have been classes if they did not stand for a missing label.
    missing: BTreeMap<String, u64>,
    transform: Transform,
    max_pixels: u64,
    identity: u64,
}

impl Pictures {
    pub(super) fn new(listing: PictureListing, reading: &Reading) -> Result<Self> {
        let [height, width] = reading.size.or(reading.input_size).unwrap_or(DEFAULT_SIZE);
        let transform =
            Transform::new(reading, [if reading.grey { 1 } else { 3 }, height, width], false)?;
        let PictureListing { root, table, records, classes, mut missing, numeric_margin, .. } =
            listing;
        // A few words among numbers are typos, which must not turn all labels into names.
        let are_numbers = (table.is_some() || reading.keeps_numbers) && numeric_margin > 0;
        let (mut class_names, sort_keys) = (reading.class_names.clone(), sort_keys_of(&classes));
        if class_names.is_empty() && !are_numbers {
            missing.retain(|word, _| !reading.kept_labels.contains(word));
            class_names = names_in_order(&sort_keys, &missing);
            table.iter().try_for_each(|table| check_labels(&class_names, table, reading))?;
            if let (Some(table), Some((word, &rows)), 0 | 1) =
                (&table, missing.first_key_value(), class_names.len())
            {
                let (table, cause) = (table.display(), missing_label_message(word, rows));
                return Err(error!(
                    InvalidInput,
                    "{table} has fewer than two classes, since {cause}"
                ));
            }
        } else {
            missing.clear();
        }
        let named = ClassIndex::new(&class_names);
        let are_indices = are_numbers
            && !named.has_only_numbers()
            && classes.keys().all(|class| named.find(class).is_none());
        let label = |(class, name): (&String, &String)| {
            let label = if are_indices { number(name)? } else { named.find(class)? as i64 };
            Some((class.clone(), label))
        };
        let labels: HashMap<String, i64> = classes.iter().filter_map(label).collect();
        let variants = classes.iter().map(|(spelling, name)| (&spelling[..], &sort_keys[name][..]));
        let variants =
            variants.filter(|&(own, usual)| own != usual && labels.get(own) == labels.get(usual));
        let records = respell(records, &variants.collect())?;

        // The files' contents are left to `checksums`, since a damaged file may be replaced.
        let mut identity = transform.digest(0);
        let list = records.finish(|record| {
            let (class, path, _) = parse_record(record);
            let label = labels.get(class).map_or(u64::MAX, |label| label.cast_unsigned());
            identity = digest(mix(identity, label), path.as_os_str().as_bytes());
        })?;
        let max_pixels = reading.max_pixels.unwrap_or(DEFAULT_MAX_PIXELS);
        Ok(Self {
            root,
            table,
            list,
            class_names,
            labels,
            missing,
            transform,
            max_pixels,
            identity,
        })
    }

    fn label(&self, class: &str) -> Result<i64> {
        self.labels.get(class).copied().ok_or_else(|| match class {
            "" => error!(InvalidInput, "it has no label"),
            _ if self.missing.contains_key(class) => {
                error!(InvalidInput, "{}", missing_label_message(class, self.missing[class]))
            }
            _ if self.class_names.is_empty() => {
                error!(InvalidInput, "its label `{class}` is not a whole number, as the others are")
            }
            _ => unknown_class(class),
        })
    }

    fn path(&self, index: u64) -> Result<PathBuf> {
        Ok(self.root.join(parse_record(&self.list.get(index)?).1))
    }

    /// The checksum and the length of a picture's file. A bad picture has no checksum.
    fn checksum(&self, path: &Path, scratch: &mut PixelBuffers) -> Result<(Option<u32>, u64)> {
        let file = decode::read(path, self.max_pixels, &mut scratch.spare);
        let found = file.map(|file| (Some(crc32fast::hash(file)), file.len() as u64));
        match decode::decode(path, self.max_pixels, scratch) {
            Ok(_) => found,
            Err(cause) if is_bad_sample(&cause) => Ok((None, found.map_or(0, |found| found.1))),
            Err(cause) => Err(cause),
        }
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
        &self.transform.shape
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
            let (record, one) = (self.list.get(index)?, &mut to.slice(place, 1));
            let (class, path, _) = parse_record(&record);
            ensure!(path != Path::new(""), InvalidInput, "its row names no picture");
            one.labels[0] = self.label(class)?;
            let sides = decode::decode(&self.root.join(path), self.max_pixels, one.scratch)?;
            self.transform.apply(sides, index, one)?;
        }
        Ok(())
    }

    fn class_names(&self) -> &[String] {
        &self.class_names
    }

    fn name(&self, index: u64) -> String {
        let Ok(record) = self.list.get(index) else { return format!("picture {index}") };
        let (_, name, line) = parse_record(&record);
        let path = self.root.join(name);
        match self.table.as_deref().map(Path::display) {
            Some(table) if name == Path::new("") => format!("line {line} of {table}"),
            Some(table) => format!("{}, listed on line {line} of {table}", path.display()),
            None => path.display().to_string(),
        }
    }

    fn checksums(&self) -> Result<Vec<(String, Option<u32>)>> {
        let mut scratch = PixelBuffers::new(&Owner::new("loader", Location::caller()));
        let (count, mut sums, mut bytes) = (self.samples().min(MAX_COMPARED), Vec::new(), 0);
        // A bit-reversed count is spread over the whole list, wherever the loop stops.
        let turns =
            (0..MAX_COMPARED).map(|turn| turn.reverse_bits() >> (64 - MAX_COMPARED.ilog2()));
        for turn in turns.filter(|&turn| turn < count) {
            let path = self.path(turn * self.samples() / count)?;
            let (sum, length) = self
                .checksum(&path, &mut scratch)
                .map_err(|cause| cause.context(path.display()))?;
            sums.push((path.display().to_string(), sum));
            bytes += length;
            if bytes >= MAX_COMPARED_BYTES {
                break;
            }
        }
        Ok(sums)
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
