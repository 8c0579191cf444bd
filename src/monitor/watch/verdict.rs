//! Whether a series of sizes is a leak.
//!
//! Memory that comes back is no leak, so only the *floor* of the series counts. It leaks if the
//! floor rises all through the later part of the run and does not slow down. A plateau and a
//! sawtooth have a level floor, a warm-up has one that bends, and a step rises only once.

#[cfg(test)]
mod tests;

pub(crate) const MIN_SECONDS: f64 = 3.0;
const MIN_POINTS: usize = 12;
/// Allocators and stacks settle by less than this.
const MIN_GROWTH: f64 = (1 << 20) as f64;
/// The part of the run that is left to starting up.
const WARM_UP_FRACTION: f64 = 0.2;
/// Where a leak that began late is looked for, if that leaves `MIN_SECONDS`.
const LATE_STARTS: [f64; 3] = [0.35, 0.5, 0.7];
/// A run is cut into this many parts, to see whether each is above the one before.
const PARTS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Point {
    pub(crate) seconds: f64,
    pub(crate) bytes: f64,
}

/// The line that the floor follows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Trend {
    pub(crate) from: Point,
    pub(crate) to: Point,
}

impl Trend {
    pub(crate) fn bytes_per_second(self) -> f64 {
        self.growth() / (self.to.seconds - self.from.seconds)
    }

    fn growth(self) -> f64 {
        self.to.bytes - self.from.bytes
    }

    fn at(self, seconds: f64) -> Point {
        let bytes = self.from.bytes + self.bytes_per_second() * (seconds - self.from.seconds);
        Point { seconds, bytes }
    }

    fn across(self, points: &[Point]) -> Self {
        Self { from: self.at(points[0].seconds), to: self.at(points[points.len() - 1].seconds) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum LeakVerdict {
    #[default]
    TooShort,
    NoLeak,
    Leak(Trend),
}

impl LeakVerdict {
    pub(crate) fn leak(self) -> Option<Trend> {
        if let Self::Leak(trend) = self { Some(trend) } else { None }
    }
}

/// The points are in order of time.
pub(crate) fn judge(points: &[Point]) -> LeakVerdict {
    if points.len() < MIN_POINTS || span(points) < MIN_SECONDS {
        return LeakVerdict::TooShort;
    }
    let points = without_teardown(points);
    let settled = after(points, WARM_UP_FRACTION);
    let late = |&start: &f64| {
        let window = Some(after(points, start)).filter(|it| span(it) >= MIN_SECONDS)?;
        let earlier = &settled[..settled.len() - window.len()];
        straight_floor(window)
            .filter(|&trend| exceeds_earlier_peaks(trend, earlier) && !stays_level(window, trend))
    };
    let trend = straight_floor(settled)
        .or_else(|| floor_over_dips(settled))
        .or_else(|| uneven_floor(settled))
        .or_else(|| floor_under_sharp_teeth(settled))
        .filter(|&trend| !stays_level(settled, trend));
    trend
        .or_else(|| LATE_STARTS.iter().find_map(late))
        .map_or(LeakVerdict::NoLeak, LeakVerdict::Leak)
}

/// One long tooth of a sawtooth also rises steadily, but only to where it has been before.
fn exceeds_earlier_peaks(trend: Trend, earlier: &[Point]) -> bool {
    earlier.iter().all(|point| trend.to.bytes - point.bytes > trend.growth() / 2.0)
}

/// Dips under a plateau can lie on a rising line by chance.
fn stays_level(points: &[Point], trend: Trend) -> bool {
    let is_near = |a: &Point, b: &Point| (a.bytes - b.bytes).abs() < trend.growth() / 8.0;
    quantile_by_part(points, 0.5)
        .is_some_and(|medians| medians.iter().all(|it| is_near(it, &medians[0])))
}

fn span(points: &[Point]) -> f64 {
    points.first().zip(points.last()).map_or(0.0, |(first, last)| last.seconds - first.seconds)
}

fn after(points: &[Point], fraction: f64) -> &[Point] {
    let start = points[0].seconds + span(points) * fraction;
    &points[points.partition_point(|point| point.seconds < start).min(points.len() - 1)..]
}

/// A program that frees everything as it exits has leaked all the same.
fn without_teardown(points: &[Point]) -> &[Point] {
    let end = after(points, 0.9);
    let highest = end.iter().map(|point| point.bytes).fold(0.0, f64::max);
    let fallen = end.iter().rev().take_while(|point| point.bytes < highest - MIN_GROWTH / 8.0);
    &points[..points.len() - fallen.count()]
}

fn is_notable(trend: Trend, noise: f64) -> bool {
    trend.growth() > MIN_GROWTH.max(2.0 * noise)
}

/// How far a sample may have missed the floor by: the usual distance to its nearer neighbour.
fn noise(points: &[Point], counts: impl Fn(&Point) -> bool) -> f64 {
    let nearer = |three: &[Point]| {
        (three[1].bytes - three[0].bytes).abs().min((three[2].bytes - three[1].bytes).abs())
    };
    let mut distances: Vec<f64> =
        points.windows(3).filter(|three| counts(&three[1])).map(nearer).collect();
    let middle = distances.len() / 2;
    if distances.len() < MIN_POINTS / 2 {
        return f64::INFINITY;
    }
    *distances.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// The line under the points, if they keep coming back to it.
fn straight_floor(points: &[Point]) -> Option<Trend> {
    /// A point is on the line within this fraction of the growth.
    const TOLERANCE: f64 = 0.04;
    /// The part of the window that may be off the line. After a single step, half or more is.
    const LONGEST_ABSENCE: f64 = 0.4;
    let trend = line_under(points)?;
    let height = |point: &Point| point.bytes - trend.at(point.seconds).bytes;
    let is_on_line = |point: &Point| height(point) <= TOLERANCE * trend.growth();
    // A program that rests on its floor shows it exactly, however wild it is in between.
    let noise = noise(points, |_| true).min(noise(points, is_on_line));
    // The rise of the line itself is no noise.
    let reach =
        TOLERANCE * trend.growth() + (noise - trend.growth() / points.len() as f64).max(0.0);
    let touches: Vec<Point> = points.iter().filter(|it| height(it) <= reach).copied().collect();
    let visits = [&[trend.from], &touches[..], &[trend.to]].concat();
    let longest = LONGEST_ABSENCE * span(points);
    // Any two points are on a line, so the touches must reach further than one absence.
    let keeps_touching =
        visits.windows(2).all(|pair| span(pair) <= longest) && span(&touches) > 1.25 * longest;

    let (before, since) = points.split_at(points.iter().position(|it| height(it) <= reach)?);
    let tallest = |points: &[Point]| points.iter().map(height).fold(0.0, f64::max);
    let is_one_tooth =
        tallest(before) > 2.0 * tallest(since) && !exceeds_earlier_peaks(trend, before);
    (is_notable(trend, noise)
        && keeps_touching
        && !is_one_tooth
        && !is_one_step(points, trend.across(&touches)))
    .then_some(trend)
}

/// Whether much of the growth came in one jump that no fall makes up for, and that is not repeated.
fn is_one_step(points: &[Point], trend: Trend) -> bool {
    let changes = || points.windows(2).map(|pair| (pair[1].bytes - pair[0].bytes, pair[0].seconds));
    let Some((jump, when)) = changes().max_by(|a, b| a.0.total_cmp(&b.0)) else { return false };
    let fall = changes().map(|change| change.0).fold(0.0, f64::min);
    let is_like = |&(other, seconds): &(f64, f64)| {
        other + fall > jump / 2.0 && (seconds - when).abs() > span(points) / 5.0
    };
    jump + fall > 0.45 * trend.growth() && !changes().any(|change| is_like(&change))
}

/// The line under all the points that is highest in the middle.
fn line_under(points: &[Point]) -> Option<Trend> {
    let (hull, middle) = (lower_hull(points), points[0].seconds + span(points) / 2.0);
    let edge = hull.windows(2).find(|edge| edge[1].seconds > middle)?;
    Some(Trend { from: edge[0], to: edge[1] }.across(points))
}

fn lower_hull(points: &[Point]) -> Vec<Point> {
    let mut hull: Vec<Point> = Vec::new();
    for &point in points {
        while let [.., from, middle] = hull[..]
            && middle.bytes >= (Trend { from, to: point }).at(middle.seconds).bytes
        {
            hull.pop();
        }
        hull.push(point);
    }
    hull
}

/// Real leaks come faster and slower with the work.
fn uneven_floor(points: &[Point]) -> Option<Trend> {
    steady_rise(points, quantile_by_part(points, 0.0)?)
}

/// A child that is replaced leaves a dip far under the floor. The medians pass over such dips, and
/// count if not even a dip comes back to where they began.
fn floor_over_dips(points: &[Point]) -> Option<Trend> {
    let (lowest, medians) = (quantile_by_part(points, 0.0)?, quantile_by_part(points, 0.5)?);
    steady_rise(points, medians).filter(|_| lowest[PARTS - 1].bytes > medians[0].bytes)
}

/// For each part of the time, the point at this quantile of the part's sizes.
fn quantile_by_part(points: &[Point], quantile: f64) -> Option<[Point; PARTS]> {
    let part_of = |point: &Point| {
        (((point.seconds - points[0].seconds) / span(points) * PARTS as f64) as usize)
            .min(PARTS - 1)
    };
    let level = |part: &[Point]| {
        let mut sorted = part.to_vec();
        sorted.sort_by(|a, b| a.bytes.total_cmp(&b.bytes));
        sorted[(quantile * part.len() as f64) as usize]
    };
    Vec::from_iter(points.chunk_by(|a, b| part_of(a) == part_of(b)).map(level)).try_into().ok()
}

/// Each part's floor must be clearly above the one before, and the end must be about as steep as
/// the beginning.
fn steady_rise(points: &[Point], floors: [Point; PARTS]) -> Option<Trend> {
    let between = |from: usize, to: usize| Trend { from: floors[from], to: floors[to] };
    let whole = between(0, PARTS - 1);
    let least_rise = whole.growth() / (5 * PARTS) as f64;
    let keeps_rising = (1..PARTS).all(|part| between(part - 1, part).growth() > least_rise);
    let keeps_pace = between(PARTS - 4, PARTS - 1).growth() >= 0.75 * between(0, 3).growth();
    (is_notable(whole, noise(points, |_| true)) && keeps_rising && keeps_pace)
        .then(|| whole.across(points))
}

/// Samples miss the bottom of a sharp tooth by as much as a short run leaks. A mean over several
/// teeth is surer, and counts if the floor bears it out.
fn floor_under_sharp_teeth(points: &[Point]) -> Option<Trend> {
    const MIN_TEETH: usize = 4;
    let floor = line_under(points)?;
    let height = |point: &Point| point.bytes - floor.at(point.seconds).bytes;
    let tallest = points.iter().map(height).fold(0.0, f64::max);
    let is_fall = |pair: &&[Point]| pair[0].bytes - pair[1].bytes > tallest / 2.0;
    if points.windows(2).filter(is_fall).count() < MIN_TEETH {
        return None;
    }
    let at = |fraction: f64| points[0].seconds + span(points) * fraction;
    let [first, middle, last] =
        [0.25, 0.5, 0.75].map(|it| mean_around(points, at(it), span(points) / 4.0));
    let growth = Trend { from: first, to: last }.across(points).growth();
    let is_even =
        (0.3..0.65).contains(&((middle.bytes - first.bytes) / (last.bytes - first.bytes)));
    let is_notable = growth > MIN_GROWTH.max(tallest / 12.0).max(1.2 * noise(points, |_| true));
    let level = floor.at(middle.seconds).bytes;
    let from = Point { bytes: level - growth / 2.0, ..floor.from };
    let to = Point { bytes: level + growth / 2.0, ..floor.to };
    (is_even && is_notable && floor.growth() > growth / 2.0).then_some(Trend { from, to })
}

/// A mean under a Hann window, so that a tooth that is partly within reach hardly counts.
fn mean_around(points: &[Point], seconds: f64, reach: f64) -> Point {
    let (mut sum, mut weights) = (0.0, 0.0);
    for pair in points.windows(2) {
        let distance =
            ((pair[0].seconds.midpoint(pair[1].seconds) - seconds) / reach).clamp(-1.0, 1.0);
        let weight = span(pair) * (1.0 + (distance * std::f64::consts::PI).cos());
        sum += weight * pair[0].bytes.midpoint(pair[1].bytes);
        weights += weight;
    }
    Point { seconds, bytes: sum / weights }
}
