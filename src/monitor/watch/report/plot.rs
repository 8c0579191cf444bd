//! One quantity over time as SVG, stacked by process.

use super::escape;
use crate::memory::human_bytes;
use crate::monitor::watch::findings::{duration, rate};
use crate::monitor::watch::history::{Column, Footprint, HistoryRow, MAX_NAMED, MemoryHistory};
use crate::monitor::watch::verdict::Trend;

const COLORS: [&str; MAX_NAMED + 1] = [
    "#a3abb5", "#4c86c6", "#f0a04b", "#55ab8a", "#a981cf", "#e3788f", "#62bfd6", "#c2b64f",
    "#b08463", "#7480e0",
];
const WIDTH: f64 = 960.0;
const LEFT: f64 = 70.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 12.0;
const MAX_TOOLTIPS: usize = 120;

#[derive(Clone, Copy)]
pub(super) enum AxisUnit {
    Bytes,
    Count,
}

impl AxisUnit {
    fn show(self, value: usize) -> String {
        match self {
            Self::Bytes => human_bytes(value),
            Self::Count => value.to_string(),
        }
    }

    /// A round distance between grid lines.
    fn step(self, highest: f64) -> f64 {
        match self {
            Self::Bytes => (highest / 5.0).max(1.0).log2().ceil().exp2(),
            Self::Count => round_step((highest / 4.0).max(1.0)),
        }
    }
}

pub(super) struct Plot<'a> {
    pub(super) history: &'a MemoryHistory,
    pub(super) pick: fn(&Footprint) -> usize,
    pub(super) unit: AxisUnit,
    pub(super) height: f64,
    pub(super) trend: Option<Trend>,
    /// Named lines, drawn if they are near enough not to flatten the rest.
    pub(super) levels: Vec<(&'static str, usize)>,
}

struct Scale {
    seconds: f64,
    highest: f64,
    bottom: f64,
}

impl Scale {
    fn x(&self, seconds: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * seconds / self.seconds
    }

    fn y(&self, value: f64) -> f64 {
        self.bottom - (self.bottom - TOP) * value / self.highest
    }
}

impl Plot<'_> {
    /// Returns `None` for a quantity that was always zero.
    pub(super) fn svg(&self, title: &str) -> Option<String> {
        let rows = &self.history.rows;
        let peak = rows.iter().map(|row| (self.pick)(&row.total())).max().filter(|&it| it > 0)?;
        let levels = || self.levels.iter().filter(|&&(_, level)| level / 3 <= peak);
        let scale = Scale {
            seconds: rows.last()?.seconds.max(0.001),
            highest: levels().map(|level| level.1).fold(peak, usize::max) as f64 * 1.08,
            bottom: self.height - 26.0,
        };
        let mut parts = self.axes(&scale) + &self.areas(&scale);
        for &(name, level) in levels() {
            let (y, text) = (scale.y(level as f64), self.unit.show(level));
            parts += &format!(
                r#"<path class="level" d="M{LEFT} {y:.1}H{RIGHT}"/><text class="label" x="{}" y="{:.1}">{name} {text}</text>"#,
                LEFT + 6.0,
                y - 5.0
            );
        }
        if let Some(trend) = self.trend {
            let [(x1, y1), (x2, y2)] =
                [trend.from, trend.to].map(|it| (scale.x(it.seconds), scale.y(it.bytes)));
            parts += &format!(
                r#"<path class="trend" d="M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}"/><text class="label" text-anchor="end" x="{:.1}" y="{:.1}">the floor rises by {}</text>"#,
                x2 - 8.0,
                (y2 + (y1 - y2) / 4.0 + 18.0).min(scale.bottom - 6.0),
                rate(trend)
            );
        }
        let (tooltips, height) = (self.tooltips(&scale), self.height);
        Some(format!(
            r#"<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{title}">{parts}{tooltips}</svg>"#
        ))
    }

    pub(super) fn legend(&self) -> String {
        self.used_columns().map(|index| key(index, &self.history.columns[index])).collect()
    }

    fn used_columns(&self) -> impl Iterator<Item = usize> {
        let is_used = |&column: &usize| {
            self.history.rows.iter().any(|row| (self.pick)(&row.by_column[column]) > 0)
        };
        (0..self.history.columns.len()).filter(is_used)
    }

    fn axes(&self, scale: &Scale) -> String {
        let ticks =
            |step: f64, end: f64| (0..=(end / step) as usize).map(move |at| at as f64 * step);
        let sizes = ticks(self.unit.step(scale.highest), scale.highest).map(|value| {
            let (y, text) = (scale.y(value), self.unit.show(value as usize).replace(".0", ""));
            format!(
                r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/><text text-anchor="end" x="{}" y="{:.1}">{text}</text>"#,
                LEFT - 8.0,
                y + 4.0
            )
        });
        let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "min"), (1.0, "s")];
        let (size, unit) =
            units.into_iter().find(|it| scale.seconds >= 5.0 * it.0).unwrap_or(units[3]);
        let times = ticks(round_step(scale.seconds / size / 10.0), scale.seconds / size).map(|time| {
            let (x, bottom) = (scale.x(time * size), scale.bottom);
            format!(
                r#"<path class="grid" d="M{x:.1} {bottom}v5"/><text text-anchor="middle" x="{x:.1}" y="{}">{} {unit}</text>"#,
                bottom + 19.0,
                (time * 1e4).round() / 1e4
            )
        });
        sizes.chain(times).collect()
    }

    fn areas(&self, scale: &Scale) -> String {
        let rows = &self.history.rows;
        let corner = |row: &HistoryRow, columns: usize| {
            let stacked: usize = row.by_column[..columns].iter().map(self.pick).sum();
            format!("{:.1},{:.1} ", scale.x(row.seconds), scale.y(stacked as f64))
        };
        let area = |column: usize| {
            let upper = rows.iter().map(|row| corner(row, column + 1));
            let points: String =
                upper.chain(rows.iter().rev().map(|row| corner(row, column))).collect();
            format!(r#"<polygon fill="{}" points="{points}"/>"#, COLORS[column])
        };
        self.used_columns().map(area).collect()
    }

    fn tooltips(&self, scale: &Scale) -> String {
        let (rows, mut left) = (&self.history.rows, LEFT);
        let tooltip = |row: &HistoryRow| {
            let mut text = format!(
                "{} at {}",
                self.unit.show((self.pick)(&row.total())),
                duration(row.seconds)
            );
            let values = self.history.columns.iter().zip(row.by_column.iter().map(self.pick));
            for (column, value) in values.filter(|&(_, value)| value > 0) {
                text += &format!("\n{}: {}", column.label(), self.unit.show(value));
            }
            let x = std::mem::replace(&mut left, scale.x(row.seconds));
            let (width, height, text) = (left - x, scale.bottom - TOP, escape(&text));
            format!(
                r#"<rect x="{x:.1}" y="{TOP}" width="{width:.1}" height="{height}"><title>{text}</title></rect>"#
            )
        };
        rows.chunks(rows.len().div_ceil(MAX_TOOLTIPS))
            .filter_map(<[HistoryRow]>::last)
            .map(tooltip)
            .collect()
    }
}

/// A process's colour and name.
pub(super) fn key(index: usize, column: &Column) -> String {
    format!(
        r#"<span><i style="background:{}"></i>{}</span>"#,
        COLORS[index],
        escape(&column.label())
    )
}

/// The next of 1, 2 and 5 times a power of ten.
fn round_step(least: f64) -> f64 {
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|it| it * power)
        .find(|&step| step >= least)
        .unwrap_or(10.0 * power)
}
