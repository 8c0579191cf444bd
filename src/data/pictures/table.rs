//! A CSV of pictures and their labels, as people and spreadsheets write it.
//!
//! Its first rows settle the delimiter, the header and the columns: the table starts at the first
//! row that names a picture, and its header is the row above.

use super::{PictureListing, folder, is_picture};
use crate::data::Reading;
use crate::data::naming::canonical;
use crate::data::splits::{
    NO_SPLITS, SplitRole, Splits, has_role, has_train_and_eval, is_split, role,
};
use crate::error::{Error, Result, ensure, error, quoted};
use csv::ByteRecord;
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use unicode_normalization::UnicodeNormalization;

pub(in crate::data) const EXTENSIONS: [&str; 2] = ["csv", "tsv"];
const DELIMITERS: [u8; 5] = *b",;\t| ";
const HEAD_ROWS: usize = 64;
const HEAD_BYTES: u64 = 1 << 20;
/// The label's column is the one with the first of these headings that the header has.
const HEADINGS: [&str; 9] =
    ["label", "labels", "class", "classname", "category", "target", "y", "labelid", "classid"];
/// The headings of a column that says which split a row is in.
const SPLIT_HEADINGS: [&str; 4] = ["split", "datasplit", "subset", "partition"];
/// These may head such a column, or one of something else, such as `dev` and `prod`.
const VAGUE_HEADINGS: [&str; 6] = ["set", "usage", "dataset", "phase", "stage", "fold"];
/// A column with more distinct values than this does not name splits.
const MAX_SPLITS: usize = 4096;
const TOTALS: [&str; 5] = ["total", "totals", "grandtotal", "subtotal", "sum"];

type CsvRow = Vec<String>;
/// The values of a column, each with the first line that has it.
type FirstLines = BTreeMap<String, u64>;

pub(in crate::data) struct LabelTable {
    path: PathBuf,
    root: PathBuf,
    delimiter: u8,
    /// The rows above the first picture.
    above: Vec<CsvRow>,
    /// The first rows from there on.
    head: Vec<CsvRow>,
    file_column: usize,
}

/// Text whose lines all end in `\n`, since those are what the parser counts.
struct UnixLines<R> {
    text: R,
    is_after_return: bool,
}

impl<R: Read> Read for UnixLines<R> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, mut kept) = (self.text.read(to)?, 0);
            for at in 0..count {
                let byte = to[at];
                to[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += usize::from(!(self.is_after_return && byte == b'\n'));
                self.is_after_return = byte == b'\r';
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}

/// The rows of a file, each with the number of the line that it starts on.
fn rows(
    path: &Path,
    delimiter: u8,
    max_bytes: u64,
) -> Result<impl Iterator<Item = Result<(u64, CsvRow)>>> {
    let file = File::open(path).map_err(|cause| Error::io("open", path, &cause))?;
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    let text = UnixLines { text: text.take(max_bytes).chain(&b"\n"[..]), is_after_return: false };
    let mut format = csv::ReaderBuilder::new();
    let mut reader =
        format.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text);
    let cells = |record: &ByteRecord| {
        // A quote after a space is not the parser's to remove.
        let cell = |text: Cow<'_, str>| {
            let unquoted = text.trim().strip_prefix('"').and_then(|text| text.strip_suffix('"'));
            unquoted.unwrap_or(&text).trim().to_owned()
        };
        record.iter().map(String::from_utf8_lossy).map(cell).collect()
    };
    let mut record = ByteRecord::new();
    Ok(std::iter::from_fn(move || {
        let read = reader.read_byte_record(&mut record);
        // The record's own position lies before the blank lines above it.
        let breaks = record.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        let line = reader.position().line().saturating_sub(1 + breaks);
        let row = read.map(|has_row| has_row.then(|| (line, cells(&record))));
        row.map_err(|cause| Error::io("read", path, &cause.into())).transpose()
    }))
}

fn cell(row: &CsvRow, column: usize) -> &str {
    row.get(column).map_or("", String::as_str)
}

fn filled(row: &CsvRow) -> usize {
    row.iter().filter(|cell| !cell.is_empty()).count()
}

/// A heading or a word without its case and punctuation.
fn simplify(text: &str) -> String {
    canonical(text).to_lowercase().replace([' ', '_', '-', ':'], "")
}

/// The file under `root` that a cell names, perhaps with Windows' slashes, with no extension, or
/// with its accents stored in the other way.
fn find(root: &Path, cell: &str) -> Option<PathBuf> {
    let name = relative(cell);
    let extensions = ["", ".jpg", ".png", ".jpeg", ".JPG", ".PNG", ".JPEG"];
    let tried = if is_picture(&name) { &extensions[..1] } else { &extensions[1..] };
    let others =
        (!name.is_ascii()).then(|| [name.nfc().collect(), name.nfd().collect(), canonical(&name)]);
    let with_extensions =
        |name: String| tried.iter().map(move |end| PathBuf::from(format!("{name}{end}")));
    let mut names =
        [name].into_iter().chain(others.into_iter().flatten()).flat_map(with_extensions);
    names.find(|name| root.join(name).is_file())
}

fn relative(cell: &str) -> String {
    cell.replace('\\', "/").trim_start_matches("./").into()
}

impl LabelTable {
    /// Returns `None` if the first rows name no picture in `folder`, nor in a subfolder of that.
    pub(in crate::data) fn open(path: &Path, folder: &Path) -> Result<Option<Self>> {
        let head = |&delimiter| {
            rows(path, delimiter, HEAD_BYTES)?.take(HEAD_ROWS).map(|row| Ok(row?.1)).collect()
        };
        let heads: Vec<Vec<CsvRow>> = DELIMITERS.iter().map(head).collect::<Result<_>>()?;
        if let Some(table) = Self::detect(path, folder, &heads) {
            return Ok(Some(table));
        }
        let roots = folder::subfolders(folder)?;
        let mut tables =
            Vec::from_iter(roots.iter().filter_map(|root| Self::detect(path, root, &heads)));
        let is_namesake = |table: &Self| table.root.file_name() == path.file_stem();
        if tables.iter().any(is_namesake) {
            tables.retain(is_namesake);
        }
        ensure!(
            tables.len() < 2,
            InvalidInput,
            "the pictures of {} could be in {}; give the folder (--data) and the labels (--labels) apart",
            path.display(),
            quoted(tables.iter().map(|table| table.root.to_string_lossy()))
        );
        Ok(tables.pop())
    }

    /// Picks the delimiter and the column that name the most pictures under `root`.
    fn detect(path: &Path, root: &Path, heads: &[Vec<CsvRow>]) -> Option<Self> {
        let exists =
            |row: &CsvRow, column| row.len() > 1 && find(root, cell(row, column)).is_some();
        let choices = heads.iter().zip(DELIMITERS).flat_map(|(head, delimiter)| {
            let columns = head.iter().map(Vec::len).max().unwrap_or(0).min(32);
            (0..columns).map(move |column| (head, delimiter, column))
        });
        let scored = choices.map(|choice @ (head, _, column)| {
            // Labels or row numbers may happen to be the names of pictures too.
            let found = head.iter().filter(|row| exists(row, column)).map(|row| cell(row, column));
            let mut found: Vec<&str> = found.collect();
            found.sort_unstable();
            found.dedup();
            ((found.first().map(is_picture), found.len()), choice)
        });
        let (_, (head, delimiter, column)) =
            scored.rev().max_by_key(|scored| scored.0).filter(|best| best.0.1 > 0)?;
        let is_data = |row| exists(row, column) || filled(row) > 1 && is_picture(cell(row, column));
        let (above, head) = head.split_at(head.iter().position(is_data)?);
        let (path, root) = (path.into(), root.into());
        Some(Self {
            path,
            root,
            delimiter,
            above: above.into(),
            head: head.into(),
            file_column: column,
        })
    }

    fn header(&self) -> Option<&CsvRow> {
        let is_rule = |row: &CsvRow| !row.concat().contains(char::is_alphanumeric);
        self.above.iter().rfind(|row| filled(row) > 1 && !is_rule(row))
    }

    /// Finds the column that says which rows are for training, as `split` with `train` and `test`
    /// does. All rows are read, since a table may be sorted by that column.
    fn split_column(
        &self,
        label: Option<usize>,
        splits: &Splits,
    ) -> Result<Option<(usize, FirstLines)>> {
        let is_headed = |column: usize, known: &[&str]| {
            self.header().is_some_and(|header| known.contains(&&simplify(cell(header, column))[..]))
        };
        let is_vague = |column| is_headed(column, &VAGUE_HEADINGS);
        let could_be = |&column: &usize| {
            column != self.file_column
                && Some(column) != label
                && (is_headed(column, &SPLIT_HEADINGS)
                    || is_vague(column)
                    || self.head.iter().all(|row| filled(row) < 2 || is_split(cell(row, column))))
        };
        let width = self.head[0].len().max(self.header().map_or(0, Vec::len));
        let columns = (0..width).filter(could_be).map(|column| (column, FirstLines::new()));
        let mut columns = Vec::from_iter(columns);
        for row in self.body()? {
            if columns.is_empty() {
                break;
            }
            let (line, row) = row?;
            // The header may come again, and a note has nothing there.
            if filled(&row) > 1 && Some(&row) != self.header() && !self.is_total(&row) {
                for (column, values) in &mut columns {
                    values.entry(cell(&row, *column).into()).or_insert(line);
                }
                columns.retain(|(_, values)| values.len() <= MAX_SPLITS);
            }
        }
        let is_it = |(column, values): &(usize, FirstLines)| {
            let names = || values.keys().map(String::as_str);
            let is_training = |name| is_split(name) && role(name) == Some(SplitRole::Training);
            if splits.are_requested_among(names()) {
                true
            } else if is_headed(*column, &SPLIT_HEADINGS) {
                names().any(is_split)
            } else if is_vague(*column) {
                let are_all = names().all(|name| name.is_empty() || has_role(name));
                names().any(is_training) || (are_all && names().any(is_split))
            } else {
                has_train_and_eval(names())
            }
        };
        columns.sort_by_key(|(column, _)| !is_headed(*column, &SPLIT_HEADINGS));
        Ok(columns.into_iter().find(is_it))
    }

    /// Returns the values of the split column whose rows are left out.
    fn other_splits(&self, mut values: FirstLines, splits: &mut Splits) -> Result<FirstLines> {
        let (names, path) = (|| values.keys().map(String::as_str), self.path.display());
        // Rows for training may be left blank, where none says that it is.
        let has_training = names().any(|name| role(name) == Some(SplitRole::Training));
        let is_unclear = |name: &str| !has_role(name) && (has_training || !name.is_empty());
        let unclear =
            values.iter().filter(|(name, _)| is_unclear(name)).min_by_key(|value| value.1);
        if let Some((name, line)) = unclear.filter(|_| !splits.are_requested_among(names())) {
            return Err(error!(
                InvalidInput,
                "line {line} of {path} has `{name}` where other rows say which split they are in; \
                 write `train`, `val` or `test` there, name the splits to take (--splits NAME,NAME), \
                 or give {NO_SPLITS} to take all rows"
            ));
        }
        let mut kept = Vec::from_iter(values.keys().cloned());
        splits.keep(&mut kept, |name| name).map_err(|cause| cause.context(path))?;
        values.retain(|name, _| !kept.contains(name));
        Ok(values)
    }

    fn body(&self) -> Result<impl Iterator<Item = Result<(u64, CsvRow)>>> {
        Ok(rows(&self.path, self.delimiter, u64::MAX)?.skip(self.above.len()))
    }

    /// Whether the row's first word says that it is a total. Such a row may count the pictures in
    /// their column, and that count names no picture even if there is a `4.png`.
    fn is_total(&self, row: &CsvRow) -> bool {
        let first = row.iter().find(|cell| !cell.is_empty());
        !is_picture(cell(row, self.file_column))
            && first.is_some_and(|first| TOTALS.contains(&&simplify(first)[..]))
    }

    fn headings(&self) -> String {
        quoted(self.header().into_iter().flatten().filter(|heading| !heading.is_empty()))
    }

    /// The column that the user, or its own heading, says is the label's.
    fn headed_label_column(&self, heading: Option<&str>) -> Result<Option<usize>> {
        let named = |heading: &str| {
            let header = self.header()?;
            (0..header.len())
                .find(|&at| at != self.file_column && simplify(&header[at]) == simplify(heading))
        };
        let Some(heading) = heading else { return Ok(HEADINGS.into_iter().find_map(named)) };
        named(heading).map(Some).ok_or_else(|| {
            let (path, headings) = (self.path.display(), self.headings());
            error!(InvalidArgument, "{path} has no column `{heading}`; its headings are {headings}")
        })
    }

    /// The only column that is left for the label.
    fn other_column(&self, split_column: Option<usize>) -> Result<usize> {
        let (nothing, path) = (CsvRow::new(), self.path.display());
        let header = self.header().unwrap_or(&nothing);
        // A column with no heading, beside others that have one, is the index that pandas writes.
        let could_be = |&column: &usize| {
            column != self.file_column
                && Some(column) != split_column
                && (header.is_empty() || !cell(header, column).is_empty())
                && self.head.iter().any(|row| !cell(row, column).is_empty())
        };
        let others = Vec::from_iter((0..self.head[0].len().max(header.len())).filter(could_be));
        match (split_column, &others[..]) {
            (_, &[column]) | (Some(column), []) => Ok(column),
            (None, []) => Err(error!(InvalidInput, "{path} names pictures, and no labels")),
            _ => Err(error!(
                InvalidInput,
                "several columns of {path} could be the label; head one `label`, or name it with `label_column` (--label-column): its headings are {}",
                self.headings()
            )),
        }
    }

    pub(in crate::data) fn list(
        &self,
        reading: &Reading,
        splits: &mut Splits,
    ) -> Result<PictureListing> {
        let headed = self.headed_label_column(reading.label_column.as_deref())?;
        let found = self.split_column(headed, splits)?;
        let label_column =
            headed.map_or_else(|| self.other_column(found.as_ref().map(|found| found.0)), Ok)?;
        let found = found.filter(|found| found.0 != label_column && !splits.are_ignored());
        let (split_column, values) = found.unwrap_or_default();
        let (others, path) = (self.other_splits(values, splits)?, self.path.display());
        let mut listing = PictureListing::new(&self.root, Some(&self.path));
        for row in self.body()? {
            let (line, row) = row?;
            let (name, label) = (cell(&row, self.file_column), cell(&row, label_column));
            ensure!(
                row.iter().all(|cell| !cell.lines().skip(1).any(|line| self.is_row(line))),
                InvalidInput,
                "a quote in {path} is not closed, in the row of `{}`",
                name.lines().next().unwrap_or_default()
            );
            ensure!(
                ![name, label].concat().contains([char::REPLACEMENT_CHARACTER, '\0']),
                InvalidInput,
                "the row of `{name}` and `{label}` on line {line} of {path} is not UTF-8; save the \
                 file as that"
            );
            // A plain name is not looked up before it is read.
            let file =
                (!name.is_ascii() || !is_picture(name)).then(|| find(&self.root, name)).flatten();
            let is_sample = is_picture(name) || file.is_some();
            // A class or a picture may be called `total`.
            let is_total = self.is_total(&row)
                && !(is_sample
                    && [name, label].iter().any(|own| TOTALS.contains(&&simplify(own)[..])));
            // Skip totals, blank rows, notes, and the header where it repeats in joined files.
            let is_note = || filled(&row) < 2 && !row.iter().any(|cell| self.is_row(cell));
            if is_total || (!is_sample && (is_note() || Some(&row) == self.header())) {
                continue;
            }
            if others.contains_key(cell(&row, split_column)) {
                listing.in_other_splits += 1;
                continue;
            }
            // A label without a picture, or of only invisible characters, must not become a class.
            let is_blank = !label.is_ascii() && canonical(label).is_empty();
            let label = if name.is_empty() || is_blank { "" } else { label };
            listing.add(label, &file.unwrap_or_else(|| relative(name).into()), Some(line))?;
        }
        Ok(listing)
    }

    /// Whether the text was meant as a row, and so must not be lost in a cell or as a note.
    fn is_row(&self, line: &str) -> bool {
        let is_file = |part: &str| find(&self.root, part.trim().trim_matches('"')).is_some();
        !line.starts_with('#') && line.split([',', ';', '\t', '|']).any(is_file)
    }
}
