//! A CSV of pictures and their labels, as people and spreadsheets write it.
//!
//! Its first rows settle the delimiter, the header and the columns: the table starts at the first
//! row that names a picture, and its header is the row above.

use super::{Listing, folder, is_picture};
use crate::error::{Error, Result, ensure, error, quoted};
use csv::ByteRecord;
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

pub(in crate::data) const EXTENSIONS: [&str; 2] = ["csv", "tsv"];
const DELIMITERS: [u8; 5] = *b",;\t| ";
const HEAD_ROWS: usize = 64;
const HEAD_BYTES: u64 = 1 << 20;
/// The first that a header has is the label's.
const HEADINGS: [&str; 9] =
    ["label", "labels", "class", "classname", "category", "target", "y", "labelid", "classid"];

type Row = Vec<String>;

pub(in crate::data) struct Table {
    path: PathBuf,
    root: PathBuf,
    delimiter: u8,
    /// The rows above the first picture.
    above: Vec<Row>,
    /// The first rows from there on.
    head: Vec<Row>,
    file_column: usize,
}

fn rows(path: &Path, delimiter: u8, most_bytes: u64) -> Result<impl Iterator<Item = Result<Row>>> {
    let file = File::open(path).map_err(|cause| Error::io("open", path, &cause))?;
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    let mut format = csv::ReaderBuilder::new();
    let reader = format.delimiter(delimiter).has_headers(false).flexible(true);
    let cells = |record: ByteRecord| {
        // A quote after a space is not the parser's to remove.
        let cell = |text: Cow<'_, str>| {
            let unquoted = text.trim().strip_prefix('"').and_then(|text| text.strip_suffix('"'));
            unquoted.unwrap_or(&text).trim().to_owned()
        };
        record.iter().map(String::from_utf8_lossy).map(cell).collect()
    };
    let records = reader.from_reader(text.take(most_bytes)).into_byte_records();
    Ok(records.map(move |record| {
        record.map(cells).map_err(|cause| Error::io("read", path, &cause.into()))
    }))
}

fn cell(row: &Row, column: usize) -> &str {
    row.get(column).map_or("", String::as_str)
}

fn filled(row: &Row) -> usize {
    row.iter().filter(|cell| !cell.is_empty()).count()
}

/// The file under `root` that a cell names, perhaps with Windows' slashes or with no extension.
fn find(root: &Path, cell: &str) -> Option<PathBuf> {
    let name = relative(cell);
    let extensions = ["", ".jpg", ".png", ".jpeg", ".JPG", ".PNG", ".JPEG"];
    let tried = if is_picture(&name) { &extensions[..1] } else { &extensions[1..] };
    let mut names = tried.iter().map(|extension| PathBuf::from(format!("{name}{extension}")));
    names.find(|name| root.join(name).is_file())
}

fn relative(cell: &str) -> String {
    cell.replace('\\', "/").trim_start_matches("./").into()
}

impl Table {
    /// Gives `None` if its first rows name no picture in `folder`, nor in a subfolder of that.
    pub(in crate::data) fn open(path: &Path, folder: &Path) -> Result<Option<Self>> {
        let head = |&delimiter| rows(path, delimiter, HEAD_BYTES)?.take(HEAD_ROWS).collect();
        let heads: Vec<Vec<Row>> = DELIMITERS.iter().map(head).collect::<Result<_>>()?;
        if let Some(table) = Self::under(path, folder, &heads) {
            return Ok(Some(table));
        }
        let roots = folder::subfolders(folder)?;
        let mut tables =
            Vec::from_iter(roots.iter().filter_map(|root| Self::under(path, root, &heads)));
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

    /// With the delimiter and the column that name the most pictures.
    fn under(path: &Path, root: &Path, heads: &[Vec<Row>]) -> Option<Self> {
        let exists = |row: &Row, column| row.len() > 1 && find(root, cell(row, column)).is_some();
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

    fn header(&self) -> Option<&Row> {
        let is_rule = |row: &Row| !row.concat().contains(char::is_alphanumeric);
        self.above.iter().rfind(|row| filled(row) > 1 && !is_rule(row))
    }

    fn label_column(&self, heading: Option<&str>) -> Result<usize> {
        let (nothing, path) = (Row::new(), self.path.display());
        let header = self.header().unwrap_or(&nothing);
        let plain = |text: &str| text.to_lowercase().replace([' ', '_', '-'], "");
        let named = |heading: &str| {
            let is_it =
                |&at: &usize| at != self.file_column && plain(&header[at]) == plain(heading);
            (0..header.len()).find(is_it)
        };
        let headings = || quoted(header.iter().filter(|heading| !heading.is_empty()));
        if let Some(heading) = heading {
            return named(heading).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "{path} has no column `{heading}`; its headings are {}",
                    headings()
                )
            });
        }
        // One with no heading beside others that have one numbers the rows, as pandas writes it.
        let could_be = |&column: &usize| {
            column != self.file_column
                && (header.is_empty() || !cell(header, column).is_empty())
                && self.head.iter().any(|row| !cell(row, column).is_empty())
        };
        let others = Vec::from_iter((0..self.head[0].len().max(header.len())).filter(could_be));
        match (HEADINGS.into_iter().find_map(named), &others[..]) {
            (Some(column), _) | (None, &[column]) => Ok(column),
            (None, []) => Err(error!(InvalidInput, "{path} names pictures, and no labels")),
            (None, _) => Err(error!(
                InvalidInput,
                "several columns of {path} could be the label; head one `label`, or name it with `label_column` (--label-column): its headings are {}",
                headings()
            )),
        }
    }

    pub(in crate::data) fn list(&self, heading: Option<&str>) -> Result<Listing> {
        let (label_column, path) = (self.label_column(heading)?, self.path.display());
        let mut listing = Listing::new(&self.root, Some(&self.path));
        for row in rows(&self.path, self.delimiter, u64::MAX)?.skip(self.above.len()) {
            let row = row?;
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
                "the row of `{name}` and `{label}` in {path} is not UTF-8; save the file as that"
            );
            let file =
                if is_picture(name) { Some(relative(name).into()) } else { find(&self.root, name) };
            // Blank rows, notes, a total, and the header again where files were joined.
            let is_note = filled(&row) < 2 && !row.iter().any(|cell| self.is_row(cell));
            let is_total = name.trim_end_matches(':').eq_ignore_ascii_case("total");
            if file.is_some() || !(is_note || is_total || Some(&row) == self.header()) {
                listing.add(label, &file.unwrap_or_else(|| relative(name).into()))?;
            }
        }
        Ok(listing)
    }

    /// Text that was meant as a row, and must not get lost as part of a cell or as a note.
    fn is_row(&self, line: &str) -> bool {
        let is_file = |part: &str| find(&self.root, part.trim().trim_matches('"')).is_some();
        !line.starts_with('#') && line.split([',', ';', '\t', '|']).any(is_file)
    }
}
