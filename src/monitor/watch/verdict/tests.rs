use super::*;
use fastrand::Rng;

const MIB: f64 = (1 << 20) as f64;
const SEEDS: u64 = 300;

/// Mebibytes above the start, by seconds.
type Curve = Box<dyn Fn(f64) -> f64>;

fn between(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low + (high - low) * rng.f64()
}

/// As a watcher sees a program: uneven intervals, noise, a start from nothing, and maybe a teardown.
fn observed(rng: &mut Rng, length: f64, shape: &Curve) -> Vec<Point> {
    let (base, interval) = (between(rng, 5.0, 500.0), (length / 1000.0).max(0.05));
    let (noise, has_teardown) = (between(rng, 0.0, 0.1), rng.bool());
    let (mut points, mut seconds) = (Vec::new(), 0.0);
    while seconds < length {
        let exiting = if has_teardown { ((length - seconds) / 0.15).min(1.0) } else { 1.0 };
        let level = (base + shape(seconds)) * (seconds / 0.3).min(1.0) * exiting;
        points.push(Point { seconds, bytes: (level + noise * rng.f64()) * MIB });
        seconds += interval * between(rng, 0.85, 1.15);
    }
    points
}

/// The verdicts on many runs of 5 to 10 seconds, and on some of up to an hour, with their seeds.
fn verdicts(shape: impl Fn(&mut Rng, f64) -> Curve) -> impl Iterator<Item = (u64, LeakVerdict)> {
    (0..SEEDS).map(move |seed| {
        let rng = &mut Rng::with_seed(seed);
        let length =
            if seed % 5 == 0 { between(rng, 10.0, 3600.0) } else { between(rng, 5.0, 10.0) };
        let shape = shape(rng, length);
        (seed, judge(&observed(rng, length, &shape)))
    })
}

#[track_caller]
fn assert_all(is_right: impl Fn(LeakVerdict) -> bool, shape: impl Fn(&mut Rng, f64) -> Curve) {
    let wrong: Vec<_> = verdicts(shape).filter(|&(_, verdict)| !is_right(verdict)).collect();
    let examples = &wrong[..wrong.len().min(3)];
    assert!(wrong.is_empty(), "{} are wrong, such as {examples:?}", wrong.len());
}

#[track_caller]
fn assert_no_leak(shape: impl Fn(&mut Rng, f64) -> Curve) {
    assert_all(|verdict| verdict == LeakVerdict::NoLeak, shape);
}

/// The rate is 1 MiB/s, give or take the error.
#[track_caller]
fn assert_leak(error: f64, shape: impl Fn(&mut Rng, f64) -> Curve) {
    let is_right = |trend: Trend| (trend.bytes_per_second() / MIB - 1.0).abs() <= error;
    assert_all(|verdict| verdict.leak().is_some_and(is_right), shape);
}

/// It climbs in this many steps, and falls at once.
fn teeth(rng: &mut Rng, height: f64, period: f64, steps: f64) -> Curve {
    let phase = rng.f64();
    Box::new(move |t| height * ((t / period + phase).fract() * steps).floor() / steps)
}

#[test]
fn a_plateau_is_no_leak_however_noisy() {
    assert_no_leak(|_, _| Box::new(|_| 0.0));
    assert_no_leak(|rng, _| {
        let height = between(rng, 0.1, 50.0);
        Box::new(move |t| height * Rng::with_seed(t.to_bits()).f64())
    });
}

#[test]
fn a_sawtooth_is_no_leak() {
    assert_no_leak(|rng, length| {
        let (height, period) = (between(rng, 2.0, 200.0), between(rng, 0.03, 0.6) * length);
        let steps = [2.0, 10.0, 1000.0][rng.usize(..3)];
        teeth(rng, height, period, steps)
    });
}

#[test]
fn nor_are_teeth_of_any_height_or_on_a_step() {
    assert_no_leak(|rng, length| {
        let (period, seed) = (between(rng, 0.05, 0.2) * length, rng.u64(..));
        let height =
            move |t: f64| between(&mut Rng::with_seed(seed ^ (t / period) as u64), 20.0, 50.0);
        Box::new(move |t| height(t) * ((t / period).fract() * 5.0).floor() / 5.0)
    });
    assert_no_leak(|rng, length| {
        let (step, when) = (between(rng, 40.0, 200.0), rng.f64() * length);
        let teeth = teeth(rng, 20.0, length / 12.0, 5.0);
        Box::new(move |t| teeth(t) + if t > when { step } else { 0.0 })
    });
}

#[test]
fn a_slow_warm_up_is_no_leak() {
    assert_no_leak(|rng, length| {
        let (height, end) = (between(rng, 2.0, 500.0), between(rng, 0.1, 0.8) * length);
        Box::new(move |t| height * (t / end).min(1.0))
    });
    assert_no_leak(|rng, length| {
        let (height, pace) = (between(rng, 10.0, 500.0), between(rng, 0.05, 0.6) * length);
        Box::new(move |t| height * (1.0 - (-t / pace).exp()))
    });
}

#[test]
fn a_step_is_no_leak_wherever_it_is() {
    assert_no_leak(|rng, length| {
        let (height, when) = (between(rng, 2.0, 500.0), rng.f64() * length);
        let duration = between(rng, 0.001, 0.5);
        Box::new(move |t| height * ((t - when) / duration).clamp(0.0, 1.0))
    });
}

#[test]
fn a_steady_leak_is_found_with_its_rate() {
    assert_leak(0.05, |_, _| Box::new(|t| t));
    assert_leak(0.25, |rng, _| {
        let chunk = between(rng, 0.1, 1.0);
        Box::new(move |t| (t / chunk).floor() * chunk)
    });
}

#[test]
fn so_is_one_under_a_sawtooth() {
    assert_leak(0.25, |rng, length| {
        let (height, period) = (between(rng, 5.0, 200.0), between(rng, 0.1, 0.25) * length);
        let teeth = teeth(rng, height, period, 4.0);
        Box::new(move |t| t + teeth(t))
    });
    // Samples miss the bottom of a sharp tooth, by much of what a short run leaks.
    let sharp = verdicts(|rng, length| {
        let (height, period) = (between(rng, 0.5, 3.0) * length, between(rng, 0.15, 0.25) * length);
        let teeth = teeth(rng, height, period, 1000.0);
        Box::new(move |t| t + teeth(t))
    });
    let rates = sharp.filter_map(|(_, verdict)| Some(verdict.leak()?.bytes_per_second() / MIB));
    assert!(rates.filter(|rate| (0.65..1.35).contains(rate)).count() as u64 >= SEEDS * 98 / 100);
}

#[test]
fn teeth_of_forty_times_a_seconds_leak_seldom_hide_it_for_ten_seconds() {
    let is_found = |&seed: &u64| {
        let rng = &mut Rng::with_seed(seed);
        let period = between(rng, 0.8, 2.0);
        let teeth = teeth(rng, 40.0, period, 1000.0);
        judge(&observed(rng, 10.0, &(Box::new(move |t| t + teeth(t)) as Curve))).leak().is_some()
    };
    let found = (0..SEEDS).filter(is_found).count() as u64;
    assert!(found >= SEEDS * 98 / 100, "{found}");
}

#[test]
fn so_is_one_that_is_uneven_or_follows_a_warm_up_or_begins_late() {
    assert_leak(0.25, |rng, length| {
        let pace = between(rng, 15.0, 40.0) / length;
        Box::new(move |t| t + 0.4 * (t * pace).sin() / pace)
    });
    assert_leak(0.25, |rng, length| {
        let end = if length > 7.0 { between(rng, 0.1, 0.45) } else { 0.15 } * length;
        Box::new(move |t| t + 300.0 * (t / end).min(1.0))
    });
    assert_leak(0.25, |rng, length| {
        let start = if length > 12.0 { between(rng, 0.3, 0.65) } else { 0.15 } * length;
        Box::new(move |t| (t - start).max(0.0))
    });
}

/// As when children are killed and replaced: at random moments, a sample lacks their memory.
fn dips(rng: &mut Rng, depth: f64) -> Curve {
    let chance = between(rng, 0.002, 0.1);
    Box::new(move |t| {
        let rng = &mut Rng::with_seed(t.to_bits());
        if rng.f64() < chance { depth * rng.f64() } else { depth }
    })
}

#[test]
fn brief_dips_hide_no_leak_and_make_none() {
    let leaks = verdicts(|rng, length| {
        let depth = between(rng, 0.05, 0.5) * length;
        let dips = dips(rng, depth);
        Box::new(move |t| t + dips(t))
    });
    let rates = Vec::from_iter(leaks.map(|(_, it)| it.leak().unwrap().bytes_per_second() / MIB));
    // Dips that happen to lie on a line pass for the floor, and give its rate.
    let close = rates.iter().filter(|&rate| (0.75..1.25).contains(rate)).count() as u64;
    assert!(close >= SEEDS * 98 / 100, "{close}");
    assert_no_leak(|rng, _| {
        let depth = between(rng, 1.0, 100.0);
        dips(rng, depth)
    });
}

#[test]
fn teeth_that_grow_over_a_level_floor_are_no_leak() {
    assert_no_leak(|rng, length| {
        let period = between(rng, 0.04, 0.1) * length;
        let teeth = teeth(rng, 10.0, period, 4.0);
        Box::new(move |t| t * teeth(t))
    });
}

#[test]
fn too_little_is_not_judged() {
    let rng = &mut Rng::with_seed(0);
    assert_eq!(
        judge(&observed(rng, 2.5, &(Box::new(|t| 100.0 * t) as Curve))),
        LeakVerdict::TooShort
    );
    assert_eq!(judge(&[]), LeakVerdict::TooShort);
    // As when the watcher was suspended.
    let mut points = vec![Point { seconds: 0.0, bytes: 0.0 }; 20];
    points.push(Point { seconds: 100.0, bytes: 1e9 });
    assert_eq!(judge(&points), LeakVerdict::NoLeak);
}

#[test]
fn so_is_one_in_stairs_after_teeth_that_the_allocator_has_stopped_giving_back() {
    assert_leak(0.35, |rng, length| {
        let (height, stair) = (between(rng, 2.0, 4.0) * length, between(rng, 0.15, 0.2) * length);
        let ramp = between(rng, 0.1, 0.25) * length;
        Box::new(move |t| height * (t / ramp).min(1.0) + (t / stair).floor() * stair)
    });
}
