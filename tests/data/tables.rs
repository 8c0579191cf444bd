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
        numbered.replace('\n', ",\n").replace("file,label,", "file,label,size") + ",,Total\n",
        each_line(&|line| format!("7,{line}\n")) + "Total,,2\n",
        CLEAN.replacen(",cat", ",\u{feff}cat\u{a0}", 1).replacen(",dog", ",do\u{200b}g", 1),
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
        ["c.jpg, listed on line 4", "no label"],
        ["a.png, listed on line 6", "label -1"],
        ["gone.png, listed on line 1", "no such file"],
        ["d e.png, listed on line 5", "label 2"],
        ["b.png, listed on line 3", "`n/a`"],
    ];
    for (said, words) in said.iter().zip(wanted) {
        assert!(words.iter().chain(&["labels.csv"]).all(|word| said.contains(word)), "{said}");
    }
}

#[test]
fn a_row_without_a_picture_is_named_by_its_line_and_makes_no_class() {
    let rows = "Pets\n\nid,file,label\n\"1\n\",cat/a.png,cat\n\n\n2,,eel\n3,dog/c.jpg,dog\n4,,eel";
    for ending in ["\n", "\r\n", "\r"] {
        let folder = with_table(rows.replace('\n', ending));
        let source = data::open(folder.path().join("labels.csv"), &small()).unwrap();
        assert_eq!(source.class_names(), ["cat", "dog"]);
        let said = read_skipping(source, Loading::batches_of(2)).1;
        assert!(said.len() == 2 && said.iter().all(|said| said.contains("names no picture")));
        for line in ["line 8 of", "line 10 of"] {
            assert!(said.iter().any(|said| said.starts_with(line)), "{said:?}");
        }
    }
}

#[test]
fn spellings_that_look_alike_are_one_class_in_tables_folders_and_packs() {
    let name = "caf\u{e9} noir";
    let others = [
        "cafe\u{301} noir",
        "caf\u{e9}\u{a0}noir",
        "caf\u{e9}  noir ",
        "\u{feff}caf\u{e9} noir\u{200e}",
    ];
    for other in others {
        let (folder, packed) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        for class in [name, other, "tea"] {
            put(folder.path().join(class).join("a.png"), form("rgb.png"));
        }
        // The table spells a file's name in its own way.
        let table =
            with_table(format!("cat/a.png,{name}\ncat/b.png,{other}\ndog/the\u{301}.png,tea\n"));
        put(table.path().join("dog/th\u{e9}.png"), form("rgb.png"));
        for path in [folder.path(), &table.path().join("labels.csv")] {
            let source = data::open(path, &small()).unwrap();
            assert_eq!(source.class_names(), [name, "tea"]);
            assert_eq!(labels(&pass(source).unwrap()), [0, 0, 1]);
        }
        let source = data::open(&folder, &small()).unwrap();
        data::pack(source, &packed, Loading::batches_of(2), |_| ()).unwrap();
        let trained = small().class_names(&["tea".into(), other.into()]);
        for path in [&folder, &packed] {
            assert_eq!(labels(&read(path, &trained).unwrap()).iter().sum::<i64>(), 2);
        }
    }
}

#[test]
fn a_word_for_a_missing_value_is_no_class_unless_it_was_trained_on() {
    for word in ["NA", "#N/A", "nan", "NULL"] {
        let folder = with_table(CLEAN.replacen(",dog", &format!(",{word}"), 1));
        assert_eq!(data::open(&folder, &small()).unwrap().class_names(), ["cat", "dog"]);
        assert_refused(
            read(&folder, &small()),
            ErrorKind::InvalidInput,
            &["line 4", "missing", "--keep-label"],
        );
        let trained = small().class_names(&["cat", "dog", word].map(String::from));
        assert!(labels(&read(&folder, &trained).unwrap()).contains(&2));
        assert_eq!(data::open(&folder, &small().keep_label(word)).unwrap().class_names().len(), 3);

        // With one class left, skipping would be no cure.
        let folder = with_table(CLEAN.replace(",dog", &format!(",{word}")));
        let words = [&format!("`{word}` of 2 row(s)")[..], "--keep-label"];
        assert_refused(data::open(&folder, &small()), ErrorKind::InvalidInput, &words);
        assert_eq!(read(&folder, &small().keep_label(word)).unwrap().len(), 4);
    }
}

#[test]
fn a_number_is_the_class_that_has_it_as_its_name() {
    let folder = with_table("cat/a.png,1.0\ncat/b.png,2.0\n");
    let trained = small().class_names(&["01", "02", "10"].map(String::from));
    assert_eq!(labels(&read(folder.path().join("labels.csv"), &trained).unwrap()), [0, 1]);
}

#[test]
fn what_could_be_misread_is_refused() {
    let two = "file,kind,age\ncat/a.png,cat,3\ndog/c.jpg,dog,1\n";
    let cases: [(&[u8], _); 8] = [
        (b"cat/a.png,cat\ncat/b.png,Cat\n", "`Cat` and `cat`"),
        ("cat/a.png,fish\ncat/b.png,\u{fb01}sh\n".as_bytes(), "spell them alike"),
        ("cat/a.png,it's\ncat/b.png,it\u{2019}s\n".as_bytes(), "spell them alike"),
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
