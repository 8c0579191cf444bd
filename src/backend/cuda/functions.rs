//! The kernels, embedded as PTX, which the driver compiles for its GPU and caches.
#![allow(unsafe_code)]

use super::context::Context;
use super::driver::{get, retry, sys};
use super::library::Handle;
use super::params::{
    AttentionParams, CheckParams, CopyParams, GemmParams, GuardParams, IndexParams, MapParams,
    PackParams, PoolParams, ReduceParams, RowWiseParams, UnpoolParams,
};
use crate::error::Result;
use std::marker::PhantomData;
use std::sync::Arc;

/// A kernel that takes a `P`.
pub(super) struct Function<P> {
    pub(super) handle: Handle<sys::CUfunction>,
    params: PhantomData<fn(P)>,
}

/// The loaded PTX, which has to outlive its functions.
pub(super) struct Modules {
    handles: Vec<Handle<sys::CUmodule>>,
    context: Arc<Context>,
}

impl Modules {
    pub(super) fn new(context: &Arc<Context>) -> Self {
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

macro_rules! functions {
    ($($file:ident { $($name:ident: $params:ty),+ })+) => {
        pub(super) struct Functions {
            $($(pub(super) $name: Function<$params>,)+)+
        }

        /// Each file's PTX, and its kernels with the size of their argument.
        #[cfg(test)]
        pub(super) const CATALOGUE: &[(&str, &[(&str, usize)])] =
            &[$((functions!(@ptx $file), &[$((stringify!($name), size_of::<$params>())),+])),+];

        impl Functions {
            pub(super) fn load(modules: &mut Modules) -> Result<Self> {
                let _current = modules.context.enter()?;
                $(let $file = modules.load(functions!(@ptx $file))?;)+
                Ok(Self { $($($name: function($file, concat!(stringify!($name), "\0"))?,)+)+ })
            }
        }
    };
    (@ptx $file:ident) => {
        concat!(include_str!(concat!("../../../kernels/ptx/", stringify!($file), ".ptx")), "\0")
    };
}

functions! {
    attention { attend_one: AttentionParams, attend_64: AttentionParams, attend_128: AttentionParams, attend_256: AttentionParams }
    layout { pack: PackParams, copy_each: CopyParams }
    rowwise { rowwise: RowWiseParams }
    map { map: MapParams, map_wide: MapParams, guard: GuardParams, check: CheckParams }
    gather { gather: IndexParams, scatter: IndexParams }
    pool { pool: PoolParams }
    gemm {
        gemm_1x32: GemmParams, gemm_4x32: GemmParams, gemm_32x32: GemmParams, gemm_128x32: GemmParams,
        gemm_64x64: GemmParams, gemm_128x64: GemmParams, gemm_128x128: GemmParams, finish_gemm: GemmParams
    }
    reduce { reduce_floats: ReduceParams, reduce_ints: ReduceParams, arg_reduce: ReduceParams }
    unpool { unpool: UnpoolParams }
}

/// `name` is NUL-terminated.
fn function<P>(module: sys::CUmodule, name: &str) -> Result<Function<P>> {
    // SAFETY: the module is loaded.
    let handle = unsafe { get!(cuModuleGetFunction(module, name.as_ptr().cast())) }?;
    Ok(Function { handle: Handle(handle), params: PhantomData })
}
