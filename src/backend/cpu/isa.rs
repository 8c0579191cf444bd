//! Instruction sets: which one a model uses, and the vector type that kernels are written over.

use crate::error::{Error, Result, error};
use fearless_simd::{Level, Simd, SimdBase, SimdFloat};
use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

/// A family of CPU kernels. Results repeat bit for bit within one, and may differ between them in
/// the last bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// 512-bit vectors: Ice Lake, Zen 4 and later.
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
    type Token: Simd;
    type Vector: SimdFloat<Self::Token, Element = f32>;

    const LANES: usize = <Self::Vector as SimdBase<Self::Token>>::LEN;
    /// Columns per panel of a packed matrix.
    const PANEL: usize = 2 * Self::LANES;

    fn token(self) -> Self::Token;

    fn panel_width(self) -> usize {
        Self::PANEL
    }

    /// Runs `work` with the target features enabled. Only code that is inlined into it benefits.
    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        self.token().vectorize(work)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        Self::Vector::splat(self.token(), value)
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::Vector {
        Self::Vector::from_slice(self.token(), &values[..Self::LANES])
    }
}

/// The integers with a vector's bits. `bitcast` converts, and unlike `to_bits` is always inlined.
pub(super) type Bits<I> = <<I as Isa>::Vector as SimdFloat<<I as Isa>::Token>>::Bits;

#[derive(Clone, Copy)]
pub(super) struct IsaToken<S, V>(S, PhantomData<V>);

impl<S: Simd, V: SimdFloat<S, Element = f32>> Isa for IsaToken<S, V> {
    type Token = S;
    type Vector = V;

    #[inline(always)]
    fn token(self) -> S {
        self.0
    }
}

type Native<S> = IsaToken<S, <S as Simd>::f32s>;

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
    Avx512(Native<fearless_simd::x86::Avx512>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Native<fearless_simd::x86::Avx2>),
    Portable(Native<Baseline>),
    /// AVX-512's lanes, panels and tiles on baseline instructions, so that every machine tests them.
    #[cfg(test)]
    SixteenLanes(IsaToken<Baseline, fearless_simd::f32x16<Baseline>>),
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
            #[cfg(test)]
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
            InstructionSet::Avx512 => {
                Self::Avx512(IsaToken(Level::new().as_avx512()?, PhantomData))
            }
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => Self::Avx2(IsaToken(Level::new().as_avx2()?, PhantomData)),
            InstructionSet::Portable => Self::Portable(IsaToken(baseline()?, PhantomData)),
            #[cfg(not(target_arch = "x86_64"))]
            _ => return None,
        })
    }

    pub(super) fn instruction_set(self) -> InstructionSet {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => InstructionSet::Avx512,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => InstructionSet::Avx2,
            Self::Portable(_) => InstructionSet::Portable,
            #[cfg(test)]
            Self::SixteenLanes(_) => InstructionSet::Portable,
        }
    }

    /// Every variant that this processor supports, with its name.
    #[cfg(test)]
    pub(super) fn all() -> Vec<(String, Self)> {
        let real = InstructionSet::available().into_iter();
        let real = real.map(|set| (set.to_string(), Self::exactly(set).unwrap()));
        let wide = Self::SixteenLanes(IsaToken(baseline().unwrap(), PhantomData));
        real.chain([("sixteen lanes".to_string(), wide)]).collect()
    }
}
