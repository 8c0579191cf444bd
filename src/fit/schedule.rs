//! The learning rate at each step. It never depends on where a run stops.

use std::f64::consts::PI;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    pub(crate) peak: f64,
    /// The steps over which the rate rises linearly to its peak.
    pub(crate) warmup: u64,
    /// The kind of decay, with the step at which it ends or, for `Step`, its period.
    pub(crate) decay: Option<(Decay, u64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Decay {
    /// Along half a cosine, to 0 after --decay-steps
    Cosine,
    /// In a line, to 0 after --decay-steps
    Linear,
    /// To a tenth after every --decay-steps
    Step,
}

impl Schedule {
    /// The learning rate after `done` steps.
    pub(super) fn rate(&self, done: u64) -> f64 {
        let decayed = |end: u64| {
            let length = end.saturating_sub(self.warmup).max(1);
            ((done - self.warmup) as f64 / length as f64).min(1.0)
        };
        // With `libm`, a run that resumes on another system takes the same rates.
        let factor = match self.decay {
            _ if done < self.warmup => (done + 1) as f64 / self.warmup as f64,
            None => 1.0,
            Some((Decay::Cosine, end)) => (1.0 + libm::cos(PI * decayed(end))) / 2.0,
            Some((Decay::Linear, end)) => 1.0 - decayed(end),
            Some((Decay::Step, every)) => libm::pow(0.1, (done / every.max(1)) as f64),
        };
        self.peak * factor
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_rises_and_then_decays() {
        let cases = [
            (None, [0.5, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]),
            (Some((Decay::Cosine, 5)), [0.5, 1.0, 1.0, 0.75, 0.25, 0.0, 0.0]),
            (Some((Decay::Linear, 6)), [0.5, 1.0, 1.0, 0.75, 0.5, 0.25, 0.0]),
            (Some((Decay::Step, 3)), [0.5, 1.0, 1.0, 0.1, 0.1, 0.1, 0.01]),
        ];
        for (decay, rates) in cases {
            let schedule = Schedule { peak: 1.0, warmup: 2, decay };
            assert_eq!(
                [0, 1, 2, 3, 4, 5, 6].map(|done| schedule.rate(done) as f32),
                rates,
                "{decay:?}"
            );
        }
    }
}
