//! Label files as people have them.

use super::common::assert_refused;
use super::*;
use steadygraph::ErrorKind;

const CLEAN: &str = "file,label\ncat/a.png,cat\ncat/b.png,cat\ndog/c.jpg,dog\ndog/d e.png,dog\n";

fn with_table(text: impl AsRef<[u8]>) -> tempfile::TempDir {
    let folder = pets();
    put(folder.path().join("labels.csv"), text);
    folder
}

#[test]
fn every_way_to_write_a_table_gives_what_the_folders_give() {
    let each_line = |change: &dyn Fn(&str) -> String| CLEAN.lines().map(change).collect::<String>();
    let numbered = CLEAN.replace(",cat", ",0").replace(",dog", ",1");
    let texts = [
        CLEAN.into(),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " , "),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n,\n  \n"),
        CLEAN.replace('/', "\\"),
        CLEAN.replace("\nc", "\n./c"),
        CLEAN.replace(".png", "").replace(".jpg", ""),
        CLEAN.replace("file,label\n", "\u{feff}"),
        CLEAN.replace("file,label", "Bild,Tier").replace("\ndog/c", "\nBild,Tier\ndog/c"),
        format!("\u{feff}sep=;\r\nPets, spring;;\r\n\r\n{}", CLEAN.replace(',', ";")),
        format!("Pets,2024\nas in a.png\n{CLEAN}\nExported on Monday\n"),
        each_line(&|line| format!("\"{}\"\n", line.replace(',', "\", \""))),
        each_line(&|line| {
            format!("{1},{0},\n", line.split(',').next().unwrap(), line.rsplit(',').next().unwrap())
        }),
        each_line(&|line| format!("7,{line},\"a note,\nin two lines\"\n")),
        CLEAN.lines().rev().take(4).collect::<Vec<_>>().join("\n"),
        numbered.replace(",1", ",1.0"),
        numbered.replace(",1", ",1.000e+00") + "Total,2\n",
        numbered,
    ];
    let utf16 = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let wanted = read(pets(), &small()).unwrap();
    for text in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        let folder = with_table(&text);
        let got = read(folder.path().join("labels.csv"), &small());
        assert!(got.as_ref().is_ok_and(|got| *got == wanted), "{}: {got:?}", text.escape_ascii());
    }
}

#[test]
fn pictures_are_found_beside_the_table_below_it_or_where_told() {
    let folder = with_table("name,kind\na.png,5\nb.png,3\n");
    let table = folder.path().join("labels.csv");
    assert_eq!(labels(&read(&table, &small()).unwrap()), [3, 5]);
    let source = data::open(&folder, &small()).unwrap();
    assert!(source.class_names().is_empty() && source.classes().unwrap() == 6);

    put(folder.path().join("dog/a.png"), form("rgb.png"));
    assert_refused(read(&table, &small()), ErrorKind::InvalidInput, &["could be in", "--labels"]);
    let told = small().labels(&table);
    assert_eq!(labels(&read(folder.path().join("cat"), &told).unwrap()), [3, 5]);
}

#[test]
fn bad_rows_are_named_and_counted() {
    let rows = "gone.png,0\ncat/a.png,0\ncat/b.png,n/a\ndog/c.jpg,\ndog/d e.png,2\ncat/a.png,-1\n";
    let folder = with_table(rows);
    let source = data::open(&folder, &small()).unwrap();
    let (samples, said) = read_skipping(source, Loading::batches_of(2).classes(2));
    assert_eq!((labels(&samples), said.len()), (vec![0], 5));
    let wanted = [
        ["c.jpg", "no label"],
        ["a.png", "label -1"],
        ["gone.png", "no such file"],
        ["d e.png", "label 2"],
        ["b.png", "`n/a`"],
    ];
    for (said, words) in said.iter().zip(wanted) {
        assert!(words.iter().chain(&["labels.csv"]).all(|word| said.contains(word)), "{said}");
    }
}

#[test]
fn what_could_be_misread_is_refused() {
    let two = "file,kind,age\ncat/a.png,cat,3\ndog/c.jpg,dog,1\n";
    let cases: [(&[u8], _); 6] = [
        (b"cat/a.png,cat\ncat/b.png,Cat\n", "`Cat` and `cat`"),
        (two.as_bytes(), "--label-column"),
        (b"cat/a.png,\"cat\ndog/c.jpg,dog\n", "not closed"),
        (b"cat/a.png,caf\xe9\n", "not UTF-8"),
        (b"file,label\nx.png,1\n", "name no picture"),
        (b"", "name no picture"),
    ];
    for (text, words) in cases {
        let outcome = read(with_table(text).path().join("labels.csv"), &small());
        assert_refused(outcome, ErrorKind::InvalidInput, &["labels.csv", words]);
    }
    assert_eq!(labels(&read(with_table(two), &small().label_column("Age")).unwrap()), [1, 3]);
}
