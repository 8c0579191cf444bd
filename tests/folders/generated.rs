//! Generated trainers, with their names, orders, clocks, kills and copies. A follower must serve
//! the newest whole save or state a reason, and may state one only where the folder gives cause.

use super::*;
use fastrand::Rng;
use std::path::PathBuf;
use std::thread::sleep;
use steadygraph::Model;

/// `STEADYGRAPH_TEST_WRITERS` asks for more.
const WRITERS: u64 = 96;
const AT_ONCE: u64 = 32;
const EVENTS: usize = 7;

#[derive(Clone, Copy, PartialEq)]
enum Order {
    ByNames,
    ByTimes,
    /// Each save overwrites an earlier one.
    Ring,
}

/// Gives a save's path from its step and its number. One that ends in `/` is a folder.
type Naming = fn(u64, u64) -> String;

const NAMINGS: [(Order, Naming); 13] = [
    (Order::ByNames, |step, _| format!("rl_model_{step}_steps.safetensors")),
    (Order::ByNames, |step, _| format!("step_{}M.pt", step as f64 / 1e6)),
    (Order::ByNames, |step, _| format!("step_{}_000.pt", step / 1000)),
    (Order::ByNames, |step, k| format!("reward_{}_{step}.pt", k * 37 % 101)),
    (Order::ByNames, |step, k| format!("epoch={}-loss=0.{}.ckpt", step / 1000, k * 37 % 101)),
    (Order::ByNames, |_, k| format!("checkpoint_2027-01-02_10-{k:02}-00.{:06}/", k * 7919 % 1000)),
    (Order::ByNames, |step, _| format!("checkpoint-{step}/")),
    (Order::ByNames, |step, _| format!("{step:07}/pretrained_model/")),
    (Order::ByNames, |step, _| format!("global_step_{step}/actor/huggingface/")),
    (Order::ByTimes, |_, k| format!("loss_0.{}.pt", k * 37 % 101)),
    (Order::Ring, |_, k| format!("ckpt_{}.pt", (k - 1) % 3)),
    (Order::Ring, |_, _| "latest.pt".into()),
    (Order::Ring, |_, _| "./".into()),
];

struct Trainer {
    random: Rng,
    folder: PathBuf,
    order: Order,
    naming: Naming,
    is_sharded: bool,
    step: u64,
    /// The number of the last save, which is also the value of its weights.
    saves: u64,
    /// That of the last whole one.
    whole: u64,
    /// It has moved to a machine whose clock is hours behind.
    is_behind: bool,
    /// Names and times both rise with each save that is there.
    is_orderly: bool,
    /// The files of the saves that are there, the oldest first.
    files: Vec<Vec<PathBuf>>,
    story: Vec<String>,
}

impl Trainer {
    fn new(seed: u64, folder: &Path) -> Self {
        let mut random = Rng::with_seed(seed);
        let (order, naming) = NAMINGS[seed as usize % NAMINGS.len()];
        let (is_sharded, step) = (random.bool(), random.u64(1..10) * 10_000);
        let (files, story) = (Vec::new(), vec![format!("seed {seed}")]);
        Self {
            random,
            folder: folder.into(),
            order,
            naming,
            is_sharded,
            step,
            saves: 0,
            whole: 0,
            is_behind: false,
            is_orderly: true,
            files,
            story,
        }
    }

    /// Says whether the save is whole.
    fn act(&mut self) -> bool {
        let event = if self.saves == 0 { 9 } else { self.random.u8(..10) };
        let was_whole = self.whole == self.saves;
        self.step += 7000;
        match event {
            // With a clock that is behind, a lower step cannot be told from an old file.
            0 | 1 if !self.is_behind && self.step > 20_000 => {
                self.step -= self.random.u64(8..20) * 1000;
                self.is_orderly = false;
            }
            2 if self.order == Order::ByNames && self.is_orderly && !self.is_behind => {
                self.is_behind = true;
                sleep(Duration::from_millis(400));
            }
            3 if self.order != Order::Ring && self.files.len() > 1 && was_whole => {
                let oldest = self.files.remove(0);
                let is_in_use =
                    |path: &&PathBuf| self.files.iter().flatten().any(|other| other == *path);
                oldest
                    .iter()
                    .filter(|path| !is_in_use(path))
                    .for_each(|path| fs::remove_file(path).unwrap());
            }
            _ => {}
        }
        let is_killed = event == 4 || event == 5;
        self.save(is_killed);
        !is_killed
    }

    fn save(&mut self, is_killed: bool) {
        self.saves += 1;
        let (name, k) = ((self.naming)(self.step, self.saves), self.saves as f32);
        let mut files = match name.ends_with('/') {
            true if self.is_sharded => sharded(k),
            true => vec![("model.safetensors".into(), foreign(k))],
            false => vec![(String::new(), foreign(k))],
        };
        let start =
            MINUTE * (600 + 10 * self.saves as u32) - MINUTE * 500 * u32::from(self.is_behind);
        let mut timed =
            Vec::from_iter((0..).zip(files.drain(..)).map(|(position, (file, bytes))| {
                (
                    self.folder.join(format!("{name}{file}")),
                    bytes,
                    at(start + Duration::from_millis(position)),
                )
            }));
        // A mirror brings the files in an order of its own.
        if self.random.bool() {
            self.random.shuffle(&mut timed);
        }
        if is_killed {
            match timed.iter().rposition(|file| !file.0.ends_with(INDEX)) {
                Some(0) if timed.len() == 1 => timed[0].1.truncate(self.random.usize(..900)),
                last_shard => timed.truncate(self.random.usize(1..=last_shard.unwrap())),
            }
        } else {
            self.whole = self.saves;
        }
        self.story.push(format!(
            "save {k}: {name}, {} files, killed: {is_killed}, behind: {}",
            timed.len(),
            self.is_behind
        ));
        timed.iter().for_each(|(path, bytes, time)| put(path, bytes, Some(*time)));
        self.files.push(timed.into_iter().map(|file| file.0).collect());
    }

    /// Copies the folder in any order, with its times or with new ones.
    fn copy_to(&mut self, other: &Path, keeps_times: bool) {
        let mut paths = self.files.concat();
        self.random.shuffle(&mut paths);
        for (position, path) in (0..).zip(paths) {
            let own = fs::metadata(&path).unwrap().modified().unwrap();
            let time = if keeps_times { own } else { at(Duration::from_micros(100 * position)) };
            put(
                &other.join(path.strip_prefix(&self.folder).unwrap()),
                &fs::read(&path).unwrap(),
                Some(time),
            );
        }
    }
}

/// Watches the model until it serves the newest whole save or, if that may be, states a reason.
fn assert_reaches(model: &Model, follower: &Follower, trainer: &Trainer, last: &mut f32) {
    let (mut session, started) = (model.session().unwrap(), std::time::Instant::now());
    loop {
        let (k, status) = (served_by(&mut session).0, follower.status());
        assert!(
            (*last..=trainer.whole as f32).contains(&k),
            "{k} after {last}: {:#?}",
            trainer.story
        );
        *last = k;
        if k == trainer.whole as f32
            && (status.last_error.is_none() || trainer.whole < trainer.saves)
        {
            return;
        }
        assert!(started.elapsed() < PATIENCE, "{status:?}: {:#?}", trainer.story);
        sleep(Duration::from_millis(5));
    }
}

fn check(seed: u64) {
    let folder = tempfile::tempdir().unwrap();
    let model = Model::new(&graph(), steadygraph::Options::default().threads(1)).unwrap();
    let (mut trainer, follower) =
        (Trainer::new(seed, folder.path()), model.follow(&folder).unwrap());
    let (mut last, mut was_ever_killed) = (0.0, false);
    for _ in 0..EVENTS {
        let is_whole = trainer.act();
        was_ever_killed |= !is_whole;
        match restored(folder.path()) {
            Ok(k) => assert_eq!(k, trainer.whole as f32, "{:#?}", trainer.story),
            Err(cause) => assert!(!is_whole, "{cause}: {:#?}", trainer.story),
        }
        assert_reaches(&model, &follower, &trainer, &mut last);
    }
    // A copy loses the evidence of when files came, and one that resets times all but the names.
    let is_told_by_names = trainer.order == Order::ByNames && trainer.is_orderly;
    for (keeps_times, can_be_told) in [(true, !trainer.is_behind), (false, is_told_by_names)] {
        if can_be_told && !was_ever_killed {
            let copy = tempfile::tempdir().unwrap();
            trainer.copy_to(copy.path(), keeps_times);
            let outcome = restored(copy.path()).map_err(|cause| cause.to_string());
            assert_eq!(
                outcome,
                Ok(trainer.whole as f32),
                "keeps times: {keeps_times}, {:#?}",
                trainer.story
            );
        }
    }
}

#[test]
fn a_follower_serves_the_newest_whole_save_or_states_a_reason() {
    let writers =
        std::env::var("STEADYGRAPH_TEST_WRITERS").map_or(WRITERS, |count| count.parse().unwrap());
    for_each_at_once(0..AT_ONCE, |first| {
        (first..writers).step_by(AT_ONCE as usize).for_each(check)
    });
}
