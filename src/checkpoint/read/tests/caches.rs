//! Whatever was restored before, a checkpoint is read and bound as if it were the first.

use crate::checkpoint::discover::{self, Query};
use crate::checkpoint::read::formats;
use crate::checkpoint::read::window::{Files, READ_AHEAD};
use crate::checkpoint::{
    self, Binding, ReadBuffers, Reader, Stamp, Variable, Variables, WeightSource,
};
use crate::error::Result;
use crate::graph::Naming;
use crate::tensor::{DType, Tensor};
use std::fs;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

#[derive(Clone, Copy)]
struct Restore<'a>(&'a Path, &'a Variables, &'a Binding);

impl Restore<'_> {
    /// All that a restore would go by, or its refusal.
    fn outcome(self, buffers: &mut ReadBuffers) -> String {
        let mut describe = || -> Result<String> {
            let file = Reader::open(discover::find(self.0, &Query::default())?, buffers)?;
            let format = file.0.format;
            let WeightSource { bound, mut data, stamp, .. } =
                WeightSource::file(file, self.1, self.2)?;
            let mut feeds = Vec::new();
            for feed in &bound.feeds {
                let values = bound.tensors[feed.tensor].crc32(feed.tensor, &mut *data)?;
                feeds.push((feed.variable, feed.tensor, &feed.tied, feed.allow_infinite, values));
            }
            let (tensors, transposed) = (&bound.tensors, &bound.transposed);
            Ok(format!("{:?}", (format, stamp, tensors, feeds, transposed, &bound.branch)))
        };
        describe().unwrap_or_else(|cause| format!("refused: {:?} {cause}", cause.kind()))
    }

    /// Whether the header, and whether the binding, would come from the caches.
    fn hits(self, buffers: &mut ReadBuffers) -> [bool; 2] {
        let found = discover::find(self.0, &Query::default()).unwrap();
        let mut window = vec![0; READ_AHEAD];
        let files = &mut Files::new(found.path, found.blob, &mut window);
        let mut contents = formats::parse(files, &mut buffers.caches.header).unwrap();
        let (is_recalled, (catalog, _)) = (contents.has_distinct_names, contents.finish().unwrap());
        [is_recalled, buffers.caches.binding.recall(self.2, self.1, &catalog).is_some()]
    }

    /// Buffers that have this restore in both caches.
    fn cached(self) -> ReadBuffers {
        let mut buffers = ReadBuffers::unowned().unwrap();
        assert_eq!(self.outcome(&mut buffers), self.outcome(&mut buffers));
        assert_eq!(self.hits(&mut buffers), [true; 2], "{}", self.outcome(&mut buffers));
        buffers
    }

    /// Checks that the next restore goes as it does with empty caches, and so does this one after
    /// it. Says whether the two differ.
    fn then(self, next: Self) -> bool {
        let fresh = |restore: Self| restore.outcome(&mut ReadBuffers::unowned().unwrap());
        let (mut buffers, own, other) = (self.cached(), fresh(self), fresh(next));
        for (restore, wanted) in [(next, &other), (next, &other), (self, &own)] {
            assert_eq!(restore.outcome(&mut buffers), *wanted);
        }
        own != other
    }
}

fn variables(list: &[(&str, &[usize])]) -> Variables {
    let variable = |&(name, shape): &(&str, &[usize])| Variable {
        name: name.into(),
        dtype: DType::F32,
        shape: shape.into(),
    };
    Variables::new(list.iter().map(variable).collect(), Naming::default())
}

fn two_matrices() -> Variables {
    variables(&[("a", &[2, 2]), ("b", &[2, 2])])
}

/// Writes every file before any is read, since a new one is waited for.
fn write_all(files: impl IntoIterator<Item = Vec<u8>>) -> (TempDir, Vec<PathBuf>) {
    let folder = tempfile::tempdir().unwrap();
    let write = |(index, bytes)| {
        let path = folder.path().join(format!("{index}.bin"));
        fs::write(&path, bytes).map(|()| path).unwrap()
    };
    let paths = files.into_iter().enumerate().map(write).collect();
    (folder, paths)
}

/// Restores each file after the first one, and says which of them went otherwise than that.
fn differences(paths: &[PathBuf], variables: &Variables) -> Vec<bool> {
    let binding = &Binding::new();
    let first = Restore(&paths[0], variables, binding);
    paths[1..].iter().map(|path| first.then(Restore(path, variables, binding))).collect()
}

fn safetensors(header: &str, data_length: u8) -> Vec<u8> {
    let length = (header.len() as u64).to_le_bytes();
    length.into_iter().chain(header.bytes()).chain(0..data_length).collect()
}

const A: &str = r#""a":{"dtype":"F32","shape":[2,2],"data_offsets":[0,16]}"#;
const B: &str = r#""b":{"dtype":"F32","shape":[2,2],"data_offsets":[16,32]}"#;

#[test]
fn any_change_to_a_safetensors_header_is_seen() {
    let note = r#""__metadata__":{"c":"a"}"#;
    for header in [[A, B].join(","), [note, A, B].join(","), [A, note, B].join(",")] {
        let header = format!("{{{header}}}");
        let changed = [
            header.replacen("[2,2]", "[4,1]", 1),
            header.replacen("F32", "I32", 1),
            header.replace("[0,16]", "_").replace("[16,32]", "[0,16]").replace(":_", ":[16,32]"),
            header.replace("\"b\"", "\"d\""),
            header.replace("\"b\"", "\"a\""),
            header.replace("]}}", r#"]},"__metadata__":{"c":"b"}}"#),
            header.clone() + "}",
        ];
        let files = [&header].into_iter().chain(&changed).map(|header| safetensors(header, 32));
        let cut_or_longer = [31, 33].map(|length| safetensors(&header, length));
        let (_folder, paths) = write_all(files.chain(cut_or_longer));
        assert_eq!(differences(&paths, &two_matrices()), [true; 9], "{header}");
    }
}

#[test]
fn metadata_and_padding_may_change_under_a_cached_header() {
    let with = |note: &str| format!("{{{A},\"__metadata__\":{note},{B}}}");
    let notes = [r#"{"c":"a"}"#, r#"{"c":"b"}"#, r#"{"longer":"a"}"#, "null", r#"{"\u0063":"a"}"#];
    let headers = notes.map(with).into_iter().chain([with(notes[0]) + "     "]);
    let malformed = [r#"{"c":1}"#, r#"{"c":"a"},"#, r#"{"steadygraph.step":"1"}"#, ""].map(with);
    let (_folder, paths) = write_all(headers.chain(malformed).map(|text| safetensors(&text, 32)));
    let (variables, binding) = (&two_matrices(), &Binding::new());
    let wanted = [true, true, true, false, false, true, true, true, true];
    assert_eq!(differences(&paths, variables), wanted);
    for (path, is_bound_alike) in paths[1..].iter().zip([false, false, false, true, true]) {
        let mut buffers = Restore(&paths[0], variables, binding).cached();
        assert_eq!(Restore(path, variables, binding).hits(&mut buffers), [true, is_bound_alike]);
    }
}

fn published(step: u64, value: f32) -> Vec<u8> {
    let (folder, tensor) =
        (tempfile::tempdir().unwrap(), Tensor::new(&[value; 4], &[2, 2]).unwrap());
    let (path, stamp) = (folder.path().join("a"), Stamp { generation: Some(1), step: Some(step) });
    checkpoint::write_stamped(&path, [("a", &tensor), ("b", &tensor)], stamp).unwrap();
    fs::read(path).unwrap()
}

/// The file, and then a copy for each of these positions with one bit flipped there.
fn flipped(file: &[u8], positions: impl Iterator<Item = usize>) -> Vec<Vec<u8>> {
    let flip = |at: usize| [&file[..at], &[file[at] ^ 1], &file[at + 1..]].concat();
    [file.to_vec()].into_iter().chain(positions.map(flip)).collect()
}

#[test]
fn our_own_files_share_a_header_whatever_their_steps_and_checksums() {
    let (_folder, paths) = write_all([published(9, 1.0), published(123_456_789_012, 2.0)]);
    let (variables, binding) = (&two_matrices(), &Binding::new());
    let [first, second] = [0, 1].map(|index| Restore(&paths[index], variables, binding));
    assert!(first.then(second));
    assert_eq!(second.hits(&mut first.cached()), [true; 2]);

    let file = published(9, 1.0);
    let (_folder, paths) = write_all(flipped(&file, 0..file.len()));
    assert!(differences(&paths, variables).into_iter().all(|differs| differs));
}

#[test]
fn any_change_to_the_rules_or_the_variables_is_seen() {
    let (_folder, paths) = write_all([published(1, 1.0)]);
    let (model, strict) = (&two_matrices(), Binding::new);
    let bindings = [
        strict(),
        strict().rename("a", "b").rename("b", "a"),
        strict().tie("b", "a").keep("b"),
        strict().ignore("a").keep("a"),
        strict().transpose("a"),
        strict().transpose("b"),
        strict().only("a"),
        strict().allow_infinite("a"),
    ];
    let refused = [strict().select("a"), strict().ignore("a"), strict().rename("a", "c")];
    for (index, first) in bindings.iter().enumerate() {
        let others = bindings[index + 1..].iter().chain(&refused);
        let restore = |binding| Restore(&paths[0], model, binding);
        others.for_each(|next| assert!(restore(first).then(restore(next)), "{first:?} {next:?}"));
    }
    let (swapped, strict) = (variables(&[("b", &[2, 2]), ("a", &[2, 2])]), &bindings[0]);
    assert!(Restore(&paths[0], model, strict).then(Restore(&paths[0], &swapped, strict)));
}

#[test]
fn trimming_empties_the_caches() {
    let (_folder, paths) = write_all([published(1, 1.0)]);
    let restore = Restore(&paths[0], &two_matrices(), &Binding::new());
    let mut buffers = restore.cached();
    buffers.trim();
    assert_eq!((restore.hits(&mut buffers), buffers.caches.header.most_bytes()), ([false; 2], 0));
}

#[cfg(feature = "formats")]
mod pytorch {
    use super::*;
    use std::io::{Cursor, Read, Write};

    type Members = Vec<(String, Vec<u8>)>;

    fn fixture(name: &str) -> PathBuf {
        Path::new("tests/fixtures/formats").join(name)
    }

    /// The variables that the file feeds, through this branch.
    fn variables_of(name: &str, binding: &Binding) -> Variables {
        let tensors = checkpoint::read_with(fixture(name), binding).unwrap();
        let variable = |(name, tensor): (String, Tensor)| Variable {
            name,
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
        };
        Variables::new(tensors.into_iter().map(variable).collect(), Naming::default())
    }

    /// `plain.pt` as another archive, after a change to its members.
    fn changed(change: impl FnOnce(&mut Members)) -> Vec<u8> {
        let mut archive =
            zip::ZipArchive::new(fs::File::open(fixture("plain.pt")).unwrap()).unwrap();
        let mut members = Vec::from_iter((0..archive.len()).map(|index| {
            let (mut member, mut bytes) = (archive.by_index(index).unwrap(), Vec::new());
            member.read_to_end(&mut bytes).unwrap();
            (String::from_utf8(member.name_raw().into()).unwrap(), bytes)
        }));
        change(&mut members);
        let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
        let options = zip::write::SimpleFileOptions::default();
        for (name, bytes) in members {
            writer
                .start_file(name, options.compression_method(zip::CompressionMethod::Stored))
                .unwrap();
            writer.write_all(&bytes).unwrap();
        }
        writer.finish().unwrap().into_inner()
    }

    fn member<'a>(members: &'a mut Members, end: &str) -> &'a mut Vec<u8> {
        &mut members.iter_mut().find(|member| member.0.ends_with(end)).unwrap().1
    }

    #[test]
    fn a_cached_pickle_takes_its_storages_from_the_file_at_hand() {
        let (_folder, paths) = write_all([
            changed(|_| {}),
            changed(|members| {
                members.iter_mut().for_each(|member| member.0.insert_str(0, "step_2_"))
            }),
            changed(|members| member(members, "data/0")[0] ^= 1),
            changed(|members| members.reverse()),
            changed(|members| member(members, "data/0").push(0)),
            changed(|members| member(members, "data/0").truncate(1)),
            changed(|members| members.retain(|member| !member.0.ends_with("data/0"))),
            changed(|members| *member(members, "byteorder") = "big".into()),
        ]);
        let binding = &Binding::new();
        let variables = &variables_of("plain.pt", binding);
        assert_eq!(differences(&paths, variables), [false, true, true, true, true, true, true]);
        for path in &paths[1..3] {
            let mut buffers = Restore(&paths[0], variables, binding).cached();
            assert_eq!(Restore(path, variables, binding).hits(&mut buffers), [true; 2]);
        }
    }

    #[test]
    fn any_change_to_a_pickle_is_seen() {
        let mut pickle = Vec::new();
        changed(|members| pickle.clone_from(member(members, "data.pkl")));
        let pickles = flipped(&pickle, (0..pickle.len()).step_by(5)).into_iter();
        let files = pickles.map(|pickle| changed(|members| *member(members, "data.pkl") = pickle));
        let (_folder, paths) = write_all(files);
        let found = differences(&paths, &variables_of("plain.pt", &Binding::new()));
        assert!(found.iter().filter(|&&differs| differs).count() > found.len() / 2);
    }

    #[test]
    fn branches_ties_and_views_come_back_from_the_caches() {
        let names = ["lightning.ckpt", "sb3.zip", "tied.pt", "layouts.pth", "tied.safetensors"];
        let binding = &Binding::new();
        for (name, other) in names.iter().zip(names.iter().cycle().skip(1)) {
            let variables = &variables_of(name, binding);
            let paths = [name, other].map(|name| fixture(name));
            assert!(
                Restore(&paths[0], variables, binding).then(Restore(&paths[1], variables, binding))
            );
        }
    }
}
