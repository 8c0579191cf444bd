//! Instruction sets: which one a model uses, and the vector type that kernels are written over.

use super::vector::Vector;
use crate::error::{Error, Result, error};
use fearless_simd::{Level, Simd, SimdBase};
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

/// A family of CPU kernels. Results repeat bit for bit within one, and may differ between them in
/// the last bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// 512-bit vectors: Xeons since Skylake, and Zen 4 and later.
    Avx512,
    /// 256-bit vectors with fused multiply-add.
    Avx2,
    /// What every processor of the architecture has: SSE2 on x86-64, NEON on AArch64.
    Portable,
}

impl InstructionSet {
    const ALL: [Self; 3] = [Self::Avx512, Self::Avx2, Self::Portable];

    /// The instruction sets that this processor supports, fastest first.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|&set| AnyIsa::exactly(set).is_some()).collect()
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for InstructionSet {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|set| set.to_string().eq_ignore_ascii_case(name));
        found.ok_or_else(|| error!(InvalidArgument, "`{name}` is not avx512, avx2 or portable"))
    }
}

/// A token that proves an instruction set is present, with its vector of `f32`.
pub(super) trait Isa: Copy + Send + Sync + 'static {
    type Vector: Vector;

    const SET: InstructionSet;
    const LANES: usize = <Self::Vector as Vector>::LANES;
    /// Columns per panel of a packed matrix.
    const PANEL: usize = 2 * Self::LANES;
    /// The number of vector registers, 16 or 32. It sets the size of tiles, and changes no result.
    const REGISTERS: usize;

    /// Runs `work` with the target features enabled. Only code that is inlined into it benefits.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;

    /// Loads the first `LANES` of the values.
    fn load(self, values: &[f32]) -> Self::Vector;

    fn panel_width(self) -> usize {
        Self::PANEL
    }
}

#[cfg(target_arch = "x86_64")]
impl Isa for super::avx512::Avx512 {
    type Vector = super::avx512::Floats;

    const SET: InstructionSet = InstructionSet::Avx512;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        self.with_features(work)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        self.repeated(value)
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Vector {
        self.first_of(values)
    }
}

/// An instruction set of `fearless_simd`, with one of its vectors.
#[derive(Clone, Copy)]
pub(super) struct IsaToken<S, V, const REGISTERS: usize>(S, PhantomData<V>);

impl<S: Simd, V: Vector + SimdBase<S, Element = f32>, const REGISTERS: usize> Isa
    for IsaToken<S, V, REGISTERS>
{
    type Vector = V;

    const SET: InstructionSet = match <S::f32s as SimdBase<S>>::LEN {
        8 => InstructionSet::Avx2,
        _ => InstructionSet::Portable,
    };
    const REGISTERS: usize = REGISTERS;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.vectorize(work)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> V {
        V::splat(self.0, value)
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> V {
        V::from_slice(self.0, &values[..Self::LANES])
    }
}

type Native<S, const REGISTERS: usize> = IsaToken<S, <S as Simd>::f32s, REGISTERS>;

/// Unit tests give SSE2 the tiles of NEON, whose vectors are as long, so that every machine tests them.
const BASELINE_REGISTERS: usize = if cfg!(any(target_arch = "aarch64", test)) { 32 } else { 16 };

#[cfg(target_arch = "x86_64")]
type Baseline = fearless_simd::x86::Sse2;
#[cfg(target_arch = "aarch64")]
type Baseline = fearless_simd::aarch64::Neon;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Baseline = fearless_simd::Fallback;

fn baseline() -> Option<Baseline> {
    #[cfg(target_arch = "x86_64")]
    return Level::new().as_sse2();
    #[cfg(target_arch = "aarch64")]
    return Level::new().as_neon();
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    return Some(Baseline::new());
}

#[derive(Clone, Copy)]
pub(super) enum AnyIsa {
    #[cfg(target_arch = "x86_64")]
    Avx512(super::avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Native<fearless_simd::x86::Avx2, 16>),
    Portable(Native<Baseline, BASELINE_REGISTERS>),
    /// AVX-512's lanes, panels and tiles on baseline instructions, so that any x86-64 tests them.
    #[cfg(all(test, target_arch = "x86_64"))]
    SixteenLanes(IsaToken<Baseline, fearless_simd::f32x16<Baseline>, 32>),
}

/// Evaluates the body with `$isa` bound to the chosen [`Isa`].
macro_rules! with_isa {
    ($any_isa:expr, $isa:ident => $body:expr) => {
        match $any_isa {
            #[cfg(target_arch = "x86_64")]
            $crate::backend::cpu::isa::AnyIsa::Avx512($isa) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::backend::cpu::isa::AnyIsa::Avx2($isa) => $body,
            $crate::backend::cpu::isa::AnyIsa::Portable($isa) => $body,
            #[cfg(all(test, target_arch = "x86_64"))]
            $crate::backend::cpu::isa::AnyIsa::SixteenLanes($isa) => $body,
        }
    };
}

pub(super) use with_isa;

impl AnyIsa {
    pub(super) fn new(wanted: Option<InstructionSet>) -> Result<Self> {
        let set = wanted.or_else(|| InstructionSet::available().first().copied());
        let set = set.unwrap_or(InstructionSet::Portable);
        Self::exactly(set).ok_or_else(|| error!(Unsupported, "this processor lacks {set}"))
    }

    fn exactly(set: InstructionSet) -> Option<Self> {
        Some(match set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => Self::Avx512(super::avx512::Avx512::detect()?),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => Self::Avx2(IsaToken(Level::new().as_avx2()?, PhantomData)),
            InstructionSet::Portable => Self::Portable(IsaToken(baseline()?, PhantomData)),
            #[cfg(not(target_arch = "x86_64"))]
            _ => return None,
        })
    }

    pub(super) fn instruction_set(self) -> InstructionSet {
        fn of<I: Isa>(_: I) -> InstructionSet {
            I::SET
        }
        with_isa!(self, isa => of(isa))
    }

    /// Every variant that this processor supports, with its name.
    #[cfg(test)]
    pub(super) fn all() -> Vec<(String, Self)> {
        let all = InstructionSet::available().into_iter();
        let all = all.map(|set| (set.to_string(), Self::exactly(set).unwrap()));
        #[cfg(target_arch = "x86_64")]
        let all = {
            let wide = Self::SixteenLanes(IsaToken(baseline().unwrap(), PhantomData));
            all.chain([("sixteen lanes".to_string(), wide)])
        };
        all.collect()
    }
}
