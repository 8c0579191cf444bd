//! The kernels, embedded as PTX, which the driver compiles for its GPU and caches.
#![allow(unsafe_code)]

use super::context::Context;
use super::driver::{get, retry, sys};
use super::launch::TILES;
use super::library::Handle;
use super::params::{
    AttentionParams, CopyParams, GemmParams, GuardParams, IndexParams, InstallParams, MapParams,
    PackParams, PatchParams, PoolParams, ReduceParams, RowWiseParams, UnpoolParams,
};
use crate::error::{Result, error};
use crate::sync::lock;
use crate::tensor::DType;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, OnceLock};

/// A kernel that takes a `P`.
pub(super) struct Function<P> {
    pub(super) handle: Handle<sys::CUfunction>,
    params: PhantomData<fn(P)>,
}

/// The loaded PTX, which has to outlive its functions.
struct Modules {
    handles: Vec<Handle<sys::CUmodule>>,
    context: Arc<Context>,
}

impl Modules {
    fn new(context: &Arc<Context>) -> Self {
        Self { handles: Vec::new(), context: Arc::clone(context) }
    }

    /// `ptx` is NUL-terminated.
    fn load(&mut self, ptx: &str) -> Result<sys::CUmodule> {
        // SAFETY: the context is current.
        let module = unsafe { get!(cuModuleLoadData(ptx.as_ptr().cast())) }?;
        self.handles.push(Handle(module));
        Ok(module)
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        self.context.clean_up(|_| {
            for module in &self.handles {
                // SAFETY: every stream that could use it has gone.
                unsafe { retry!(cuModuleUnload(module.0)) }.ok();
            }
        });
    }
}

macro_rules! ptx {
    ($file:ident) => {
        concat!(include_str!(concat!("../../../kernels/ptx/", stringify!($file), ".ptx")), "\0")
    };
}

macro_rules! functions {
    ($($file:ident { $($name:ident: $params:ty),+ })+) => {
        pub(super) struct Functions {
            $($(pub(super) $name: Function<$params>,)+)+
            gemms: Gemms,
            /// For each of [`NARROW_GEMMS`], once a model has needed it.
            narrow_gemms: [OnceLock<(Gemms, Modules)>; 2],
            /// Its lock also keeps two threads from compiling the same module.
            modules: Mutex<Modules>,
        }

        /// Each file's PTX, and its kernels with the size of their argument. The products' tiles are
        /// left out.
        #[cfg(test)]
        pub(super) const CATALOGUE: &[(&str, &[(&str, usize)])] =
            &[$((ptx!($file), &[$((stringify!($name), size_of::<$params>())),+])),+];

        impl Functions {
            pub(super) fn load(context: &Arc<Context>) -> Result<Self> {
                let (_current, mut modules) = (context.enter()?, Modules::new(context));
                $(let $file = modules.load(ptx!($file))?;)+
                Ok(Self {
                    $($($name: function($file, stringify!($name))?,)+)+
                    gemms: gemms(functions!(@first $($file)+), "gemm")?,
                    narrow_gemms: Default::default(),
                    modules: Mutex::new(modules),
                })
            }
        }
    };
    (@first $first:ident $($rest:ident)*) => { $first };
}

// The first file also has the tiles for `f32`.
functions! {
    gemm { finish_gemm: GemmParams }
    attention { attend_one: AttentionParams, attend_64: AttentionParams, attend_128: AttentionParams, attend_256: AttentionParams }
    layout { pack: PackParams, copy_each: CopyParams }
    install { patch: PatchParams, install: InstallParams }
    rowwise { rowwise: RowWiseParams }
    map { map: MapParams, map_wide: MapParams, guard: GuardParams }
    gather { gather: IndexParams, scatter: IndexParams }
    pool { pool: PoolParams }
    reduce { reduce_floats: ReduceParams, reduce_ints: ReduceParams, arg_reduce: ReduceParams }
    unpool { unpool: UnpoolParams }
}

/// The type of B, the PTX, and the prefix of its kernels' names.
pub(super) const NARROW_GEMMS: [(DType, &str, &str); 2] =
    [(DType::BF16, ptx!(gemm_bf16), "gemm_bf16"), (DType::F16, ptx!(gemm_f16), "gemm_f16")];

/// The products' kernels for one type of B, in the order of [`TILES`].
type Gemms = Vec<Function<GemmParams>>;

impl Functions {
    /// The kernels for a narrow B are loaded at their first use, since compiling them takes long.
    pub(super) fn gemms(&self, b_dtype: DType) -> Result<&[Function<GemmParams>]> {
        if b_dtype == DType::F32 {
            return Ok(&self.gemms);
        }
        let mut all = NARROW_GEMMS.iter().zip(&self.narrow_gemms);
        let found = all.find(|((dtype, ..), _)| *dtype == b_dtype);
        let ((_, ptx, prefix), slot) =
            found.ok_or_else(|| error!(Unsupported, "a GPU cannot multiply by {b_dtype}"))?;
        if let Some((loaded, _)) = slot.get() {
            return Ok(loaded);
        }
        let context = &lock(&self.modules).context;
        if let Some((loaded, _)) = slot.get() {
            return Ok(loaded);
        }
        let (_current, mut own) = (context.enter()?, Modules::new(context));
        let loaded = gemms(own.load(ptx)?, prefix)?;
        Ok(&slot.get_or_init(|| (loaded, own)).0)
    }
}

fn gemms(module: sys::CUmodule, prefix: &str) -> Result<Gemms> {
    TILES.iter().map(|tile| function(module, &tile.kernel_name(prefix))).collect()
}

fn function<P>(module: sys::CUmodule, name: &str) -> Result<Function<P>> {
    let name = format!("{name}\0");
    // SAFETY: the module is loaded, and the name is NUL-terminated.
    let handle = unsafe { get!(cuModuleGetFunction(module, name.as_ptr().cast())) }?;
    Ok(Function { handle: Handle(handle), params: PhantomData })
}
