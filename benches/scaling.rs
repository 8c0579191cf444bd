//! How costs grow with the graph, with the variables, and with the checkpoints in a followed folder.
//!
//! `cargo bench --bench scaling [-- WORD]` prints the rows whose names have the word. Times are the
//! processor's and the median of a few tries, so that a busy machine hardly changes them.
#![allow(missing_docs, unsafe_code)]

#[path = "../tests/common/large.rs"]
mod large;
#[path = "../tests/common/peak.rs"]
mod peak;

use std::collections::BTreeMap;
use std::fs;
use std::hint::black_box;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;
use steadygraph::{
    DType, FollowUpdate, GraphBuilder, Model, Options, Tensor, checkpoint, nn, shape,
};

const SIZES: [usize; 2] = [10_000, 100_000];
const OLD_CHECKPOINTS: usize = 10_000;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Of the whole process.
fn cpu_ms() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it only writes the time.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 * 1e3 + time.tv_nsec as f64 / 1e6
}

fn timed<T>(work: impl FnOnce() -> T) -> f64 {
    let start = cpu_ms();
    black_box(work());
    cpu_ms() - start
}

fn median(tries: impl Iterator<Item = f64>) -> f64 {
    let mut sorted = Vec::from_iter(tries);
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

/// `prepare` gives the work for a size.
fn print_growth<W: FnMut()>(name: &str, prepare: impl Fn(usize) -> W) {
    let [(ms, mib), (more_ms, more_mib)] = SIZES.map(|size| {
        let mut work = prepare(size);
        let (ms, bytes) = peak::measure(|| median((0..3).map(|_| timed(&mut work))));
        (ms, bytes as f64 / f64::from(1 << 20))
    });
    let (time, heap) = (more_ms / ms, more_mib / mib);
    println!("{name:22}{ms:9.1}{more_ms:9.1}{time:7.1}x{mib:9.1}{more_mib:9.1}{heap:7.1}x");
}

/// Its entry `act` needs half of the variables, and only training needs the others.
fn actor(variables: usize) -> (Model, BTreeMap<String, Tensor>) {
    let (mut g, mut weights) = (GraphBuilder::new(), BTreeMap::new());
    let x = g.input("x", DType::F32, shape![1]).unwrap();
    let [action, value] = ["actor", "critic"].map(|network| {
        (0..variables / 2).fold(x, |x, index| {
            let (name, one) = (format!("{network}.{index}.bias"), Tensor::new(&[1f32], &[1]));
            let bias = g.variable(&name, one.clone().unwrap()).unwrap();
            weights.insert(name, one.unwrap());
            g.add(x, bias).unwrap()
        })
    });
    g.entry("act", &[x], &[("action", action)]).unwrap();
    let step = nn::Optimizer::sgd().only("critic.0").minimize(&mut g, value, x).unwrap();
    g.training_entry("train", &[x], &[], step).unwrap();
    (Model::new(&g.seal().unwrap(), Options::default().threads(1)).unwrap(), weights)
}

/// The times that this process's threads have gone to sleep.
fn sleeps() -> i64 {
    // SAFETY: zeros are valid figures, and the call only writes them.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage.ru_nvcsw
    }
}

/// After a rest, as a poll is: the names alone, and with their sizes and times.
fn listings(folder: &Path) -> [f64; 2] {
    [false, true].map(|is_long| {
        let read = |entry: fs::DirEntry| (entry.file_name(), is_long.then(|| entry.metadata()));
        let list =
            || fs::read_dir(folder).unwrap().for_each(|entry| _ = black_box(read(entry.unwrap())));
        median((0..11).inspect(|_| sleep(POLL_INTERVAL)).map(|_| timed(list)))
    })
}

/// An idle poll, and one that restores a new checkpoint.
fn polls(folder: &Path, old: usize, name: fn(usize) -> String) -> [f64; 2] {
    let mut g = GraphBuilder::new();
    let weight = g.variable("weight", Tensor::new(&[1f32], &[1]).unwrap()).unwrap();
    g.entry("main", &[], &[("y", weight)]).unwrap();
    let options = Options::default().threads(1).poll_interval(POLL_INTERVAL);
    let (model, draft) = (Model::new(&g.seal().unwrap(), options).unwrap(), folder.join(".draft"));
    checkpoint::write(&draft, &model.weights().unwrap()).unwrap();
    let bytes = fs::read(&draft).unwrap();
    let put = |step: usize| {
        let path = folder.join(name(step));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, &bytes).and_then(|()| fs::rename(&draft, path)).unwrap();
    };
    (0..old).for_each(put);

    let follower = model.follow(folder).unwrap();
    // Each arrival comes just after a poll, so the next one is all that is timed.
    let arrivals = (old..old + 11).map(|step| {
        let version = model.version();
        put(step);
        timed(|| {
            assert!(matches!(follower.wait_newer(version, Duration::MAX), FollowUpdate::Newer(_)))
        })
    });
    let arrival = median(arrivals);
    let idle = (0..11).map(|_| {
        // The follower sleeps once after each poll, and this thread once in each turn.
        let (before, mut turns) = (sleeps(), 0);
        let ms = timed(|| {
            while sleeps() - before == turns {
                sleep(POLL_INTERVAL * 2);
                turns += 1;
            }
        });
        ms / (sleeps() - before - turns) as f64
    });
    [median(idle), arrival]
}

fn main() {
    let word = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    println!("From building to dropping, at {SIZES:?} nodes; and a restore of so many keys");
    println!("{:22}{:>9}{:>9}{:>8}{:>9}{:>9}{:>8}", "", "ms", "ms", "", "heap MiB", "MiB", "");
    for shape in large::SHAPES.into_iter().filter(|shape| shape.name.contains(&word)) {
        print_growth(shape.name, |nodes| {
            let repeats = shape.repeats_for(nodes);
            move || _ = shape.live_once(repeats).unwrap()
        });
    }
    if "restore".contains(&word) {
        print_growth("restore", |variables| {
            let ((model, weights), file) =
                (actor(variables), tempfile::NamedTempFile::new().unwrap());
            checkpoint::write(&file, &weights).unwrap();
            move || _ = model.restore(&file).unwrap()
        });
    }

    println!("\nFollowing a folder of {OLD_CHECKPOINTS} old checkpoints, in ms");
    let titles = ["ls", "ls -l", "idle", "arrival", "idle, 1", "arrival, 1"];
    println!("{:22}{}", "", titles.map(|title| format!("{title:>11}")).concat());
    let namings: [(_, fn(_) -> _); 3] = [
        ("follow published", |step| format!("gen1-step{step:09}.safetensors")),
        ("follow foreign", |step| format!("rl_model_{step}_steps.safetensors")),
        ("follow subfolders", |step| format!("checkpoint-{step}/model.safetensors")),
    ];
    for (title, name) in namings.into_iter().filter(|naming| naming.0.contains(&word)) {
        let [full, empty] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (many, one) = (polls(full.path(), OLD_CHECKPOINTS, name), polls(empty.path(), 1, name));
        let figures = [listings(full.path()), many, one].concat();
        println!("{title:22}{}", String::from_iter(figures.iter().map(|ms| format!("{ms:11.2}"))));
    }
}
