//! When to start a job again, and when to give up on it.

use std::time::Duration;

/// A job that ran this long before it crashed is not in a crash loop.
const HEALTHY_UPTIME: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A job that soon fills its memory may never get past starting up. Nothing outside it can tell that
/// from a fast leak, so it gets many tries, and far more if it exits as one that has saved does.
const MAX_UNCLEAN_SHORT_ATTEMPTS: u32 = 30;
const MAX_SHORT_ATTEMPTS: u32 = 1000;

pub(super) struct RestartPolicy {
    max_crashes: u32,
    crashes: u32,
    short_attempts: u32,
    unclean_exits: u32,
}

impl RestartPolicy {
    pub(super) fn new(max_crashes: u32) -> Self {
        Self { max_crashes, crashes: 0, short_attempts: 0, unclean_exits: 0 }
    }

    /// Returns the backoff before the next start, or the reason to give up.
    pub(super) fn after_crash(&mut self, uptime: Duration) -> Result<Duration, String> {
        self.crashes = if uptime < HEALTHY_UPTIME { self.crashes + 1 } else { 1 };
        match self.crashes {
            crashes if crashes < self.max_crashes => {
                Ok(FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(crashes - 1)).min(MAX_BACKOFF))
            }
            1 => Err("it crashed".into()),
            crashes => Err(format!("it is in a crash loop, with {crashes} failures in a row")),
        }
    }

    pub(super) fn after_memory_stop(
        &mut self,
        uptime: Duration,
        exited_cleanly: bool,
    ) -> Result<Duration, String> {
        (self.crashes, self.short_attempts) =
            (0, if uptime < HEALTHY_UPTIME { self.short_attempts.saturating_add(1) } else { 0 });
        self.unclean_exits = if self.short_attempts == 0 || exited_cleanly {
            0
        } else {
            self.unclean_exits.saturating_add(1)
        };
        if self.unclean_exits >= MAX_UNCLEAN_SHORT_ATTEMPTS
            || self.short_attempts >= MAX_SHORT_ATTEMPTS
        {
            return Err(format!(
                "{} times in a row it filled its memory within {HEALTHY_UPTIME:?} of starting, so it needs a higher \
                 --memory-limit; if it does get on, set --max-restarts",
                self.short_attempts
            ));
        }
        Ok(Duration::ZERO)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOMENT: Duration = Duration::from_secs(1);

    #[test]
    fn pauses_double_up_to_a_bound_and_a_long_run_forgives() {
        let mut policy = RestartPolicy::new(100);
        let pauses: Vec<_> = (0..99).map(|_| policy.after_crash(MOMENT).unwrap()).collect();
        assert_eq!(pauses[..3], [1, 2, 4].map(|times| FIRST_BACKOFF * times));
        assert_eq!(pauses[98], MAX_BACKOFF);
        assert_eq!(policy.after_crash(HEALTHY_UPTIME), Ok(FIRST_BACKOFF));
    }

    #[test]
    fn only_an_unbroken_run_of_short_attempts_ends_it() {
        let mut policy = RestartPolicy::new(5);
        for uptime in [MOMENT, HEALTHY_UPTIME, 20 * MOMENT] {
            (1..MAX_UNCLEAN_SHORT_ATTEMPTS)
                .for_each(|_| assert!(policy.after_memory_stop(uptime, false).is_ok()));
        }
        assert!(policy.after_memory_stop(MOMENT, false).unwrap_err().contains("--memory-limit"));
        let mut policy = RestartPolicy::new(5);
        let tries = (1..).find(|_| policy.after_memory_stop(MOMENT, true).is_err());
        assert_eq!(tries, Some(MAX_SHORT_ATTEMPTS));
    }
}
