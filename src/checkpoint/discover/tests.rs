//! Tests that examining only a few of a large folder's entries changes no decision.

use super::name_table::NameTable;
use super::{Candidate, Location, Query};
use proptest::collection::vec;
use proptest::prelude::*;
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

/// The files of each step, in the order in which they are written, and a pattern that picks them.
const TRAINERS: [(&[&str], &str); 7] = [
    (&["gen1-step000000#.safetensors"], ""),
    (&["model_#_steps.zip", "model_#_steps.json"], ""),
    (&["epoch=#.ckpt", "last.ckpt"], ""),
    (&["checkpoint-#/model.safetensors"], ""),
    (&["q_#.pt", "target_#.pt"], "q_*.pt"),
    (&["model.ckpt-#.data-00000-of-00001", "model.ckpt-#.index", "checkpoint"], ""),
    (&["policy-#.pt"], ""),
];
const FIRST_STEP: usize = 100;

struct Folder<'a> {
    path: &'a Path,
    names: &'a [&'a str],
    clock: u64,
}

impl Folder<'_> {
    fn paths(&self, step: usize) -> Vec<PathBuf> {
        self.names.iter().map(|name| self.path.join(name.replace('#', &step.to_string()))).collect()
    }

    /// Writes a file in place, with a time well after that of the one before.
    fn write(&mut self, path: &Path, step: usize) {
        self.clock += 10;
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("model_checkpoint_path: \"model.ckpt-{step}\"")).unwrap();
        let file = File::options().write(true).open(path).unwrap();
        file.set_modified(UNIX_EPOCH + Duration::from_secs(self.clock)).unwrap();
    }

    fn save(&mut self, step: usize) {
        self.paths(step).iter().for_each(|path| self.write(path, step));
    }

    fn remove(&self, step: usize) {
        for name in self.names.iter().filter(|name| name.contains('#')) {
            let top =
                self.path.join(name.split('/').next().unwrap().replace('#', &step.to_string()));
            fs::remove_file(&top).or_else(|_| fs::remove_dir_all(&top)).ok();
        }
    }
}

struct Follower {
    location: Location,
    served: Option<Candidate>,
}

impl Follower {
    /// Polls once, and describes what is then served and what is reported.
    fn poll(&mut self) -> String {
        let query = Query { served: self.served.as_ref(), ..Query::default() };
        let verdict = self.location.list(&query).and_then(|listing| match listing.is_pending() {
            true => listing.wait_for_expiry().and_then(|()| self.location.list(&query)),
            false => Ok(listing),
        });
        let verdict = verdict.map(|listing| {
            self.served = listing.newer.first().or(self.served.as_ref()).cloned();
            (listing.is_finished, listing.problem().map(|problem| problem.kind()))
        });
        let served = self.served.as_ref().map(|served| (&served.path, served.state()));
        format!("{served:?}, {:?}", verdict.map_err(|cause| cause.kind()))
    }

    fn poll_everything(&mut self) -> String {
        self.location.levels[0].inventory.watched().for_each(|is_watched| *is_watched = true);
        self.poll()
    }
}

#[test]
fn a_follower_examines_few_old_entries_and_decides_as_if_it_examined_all() {
    for (names, pattern) in TRAINERS {
        // Enough for each old entry to have had its turn.
        let round = if names[0].contains('/') { 64 } else { 4 };
        let root = tempfile::tempdir().unwrap();
        let (mut folder, mut step) = (Folder { path: root.path(), names, clock: 0 }, 260);
        (FIRST_STEP..=step).for_each(|step| folder.save(step));
        let [mut quick, mut thorough] = [(); 2].map(|()| Follower {
            location: Location::new(&root.path().join(pattern)),
            served: None,
        });
        let mut compare = |event: &str, polls: usize| {
            let got = (0..polls).map(|_| quick.poll()).last().unwrap();
            let wanted = (0..polls.min(3)).map(|_| thorough.poll_everything()).last().unwrap();
            assert_eq!(got, wanted, "{names:?} after {event}");
            quick.location.levels[0].inventory.watched().filter(|is_watched| **is_watched).count()
        };
        assert!(compare("the start", 3) < 16, "{names:?}");
        for oldest in FIRST_STEP..FIRST_STEP + 12 {
            step += 1;
            folder.save(step);
            folder.remove(oldest);
            assert!(compare("an arrival", 1) < 16, "{names:?}");
        }
        fs::write(root.path().join(".finished"), "gen1-step000000200.safetensors").unwrap();
        compare("the end", 1);

        let rival = root.path().join("rival-150.pt");
        folder.write(&rival, 150);
        compare("a second network", 1);
        fs::remove_file(rival).unwrap();
        compare("its removal", round);
        folder.save(step + 1);
        compare("another arrival", round);

        folder.write(&folder.paths(140)[0], 140);
        compare("an old file written again", round);
        folder.save(step + 2);
        compare("another arrival", round);

        (step - 20..step + 3).for_each(|step| folder.remove(step));
        folder.save(FIRST_STEP);
        compare("a new start that left old files", 1);
        (FIRST_STEP + 1..step).for_each(|step| folder.remove(step));
        compare("their removal", 1);
        assert!(
            quick.location.levels[0].inventory.files(|_| true).count() <= names.len() + 1,
            "{names:?}"
        );
    }
}

proptest! {
    #![proptest_config(crate::tests::seeded(50))]

    /// A name comes or goes before each listing, and some listings are rotated or fail halfway.
    #[test]
    fn a_name_table_agrees_with_a_map_and_does_not_grow(changes in vec((0..60usize, 0..10u8), 1..80)) {
        let (mut table, mut map, mut is_there) = (NameTable::default(), HashMap::new(), [true; 60]);
        for (look, (changed, kind)) in changes.into_iter().enumerate() {
            is_there[changed] ^= true;
            let mut names = Vec::from_iter((0..60).filter(|&at| is_there[at]).map(|at| at.to_string()));
            let middle = names.len() / 2;
            names.rotate_left(if kind == 0 { middle } else { 0 });
            table.begin_listing();
            for name in &names[..if kind == 1 { middle } else { names.len() }] {
                assert_eq!(table.mark_listed(name).map(|found| &*found.1), map.get(name));
                map.entry(name.clone()).or_insert_with(|| (table.insert(name, look), look).1);
            }
            if kind != 1 {
                let before = map.len();
                map.retain(|name, _| names.contains(name));
                assert_eq!(table.end_listing(), map.len() < before);
                assert!(table.len() <= map.len() + map.len() / 8);
            }
        }
        assert_eq!(HashMap::from_iter(table.iter().map(|(name, look)| (name.into(), *look))), map);
    }
}
