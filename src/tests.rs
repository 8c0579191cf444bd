//! What the property tests share.

use proptest::test_runner::{Config, RngSeed};

/// The same cases in each run, and no file written. `PROPTEST_CASES` asks for another number of
/// them, and `PROPTEST_RNG_SEED` for others.
pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
