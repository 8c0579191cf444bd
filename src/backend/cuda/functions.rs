//! The kernels on a GPU. Compiling a file's PTX takes long, so it is loaded only when it is needed.
#![allow(unsafe_code)]

use super::context::Context;
use super::driver::{call, get, retry, sys};
use super::library::Handle;
use super::params::{
    AttentionParams, CopyParams, GemmParams, GuardParams, IndexParams, InstallParams, MapParams,
    PackParams, PagedAttentionParams, PatchParams, PoolParams, ReduceParams, RowWiseParams,
    SampleParams, UnpoolParams,
};
use super::products::FAMILIES;
use super::ptx::{self, ptx};
use crate::error::Result;
use crate::sync::lock;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, OnceLock};
use sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;

/// A kernel that takes a `P`.
pub(super) struct Function<P> {
    pub(super) handle: Handle<sys::CUfunction>,
    params: PhantomData<fn(P)>,
}

/// A file's loaded PTX, which has to outlive its functions.
struct Module {
    handle: Handle<sys::CUmodule>,
    context: Arc<Context>,
}

impl Module {
    fn function<P>(&self, name: &str) -> Result<Function<P>> {
        let name = format!("{name}\0");
        // SAFETY: the module is loaded, and the name is NUL-terminated.
        let handle = unsafe { get!(cuModuleGetFunction(self.handle.0, name.as_ptr().cast())) }?;
        Ok(Function { handle: Handle(handle), params: PhantomData })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: every stream that could use it has gone.
        self.context.clean_up(|_| _ = unsafe { retry!(cuModuleUnload(self.handle.0)) });
    }
}

macro_rules! functions {
    ($($file:ident: $group:ident { $($name:ident: $params:ty),+ })+) => {
        $(pub(super) struct $group {
            $(pub(super) $name: Function<$params>,)+
        })+

        pub(super) struct Functions {
            $($file: OnceLock<($group, Module)>,)+
            /// For each of [`FAMILIES`].
            products: [OnceLock<(Vec<Function<GemmParams>>, Module)>; FAMILIES.len()],
            /// Whether a kernel may start while the one before it ends.
            pub(super) starts_early: bool,
            /// Its lock keeps two threads from compiling the same file.
            context: Mutex<Arc<Context>>,
        }

        /// Each file's PTX, and its kernels with the size of their argument. The products are left out.
        #[cfg(test)]
        pub(super) const CATALOGUE: &[(&str, &[(&str, usize)])] =
            &[$((ptx!($file), &[$((stringify!($name), size_of::<$params>())),+])),+];

        impl Functions {
            pub(super) fn new(context: &Arc<Context>, starts_early: bool) -> Self {
                Self {
                    $($file: OnceLock::new(),)+
                    products: Default::default(),
                    starts_early,
                    context: Mutex::new(Arc::clone(context)),
                }
            }

            $(pub(super) fn $file(&self) -> Result<&$group> {
                self.load_once(&self.$file, ptx!($file), |module| {
                    Ok($group { $($name: module.function(stringify!($name))?,)+ })
                })
            })+
        }
    };
}

functions! {
    attention: AttentionKernels {
        attend_one: AttentionParams,
        attend_64: AttentionParams,
        attend_128: AttentionParams,
        attend_256: AttentionParams
    }
    finish_gemm: FinishGemmKernels { finish_gemm: GemmParams }
    gather: GatherKernels { gather: IndexParams, scatter: IndexParams }
    install: InstallKernels { patch: PatchParams, install: InstallParams }
    layout: LayoutKernels { pack: PackParams, copy_each: CopyParams }
    map: MapKernels { map: MapParams, map_wide: MapParams, guard: GuardParams }
    paged_attention: PagedAttentionKernels {
        store_f32: PagedAttentionParams,
        attend_f32: PagedAttentionParams
    }
    paged_attention_bf16: Bf16PagedAttentionKernels {
        store_bf16: PagedAttentionParams,
        attend_bf16_64: PagedAttentionParams,
        attend_bf16_128: PagedAttentionParams
    }
    pool: PoolKernels { pool: PoolParams }
    reduce: ReduceKernels {
        reduce_floats: ReduceParams,
        reduce_ints: ReduceParams,
        arg_reduce: ReduceParams
    }
    rowwise: RowWiseKernels { rowwise: RowWiseParams }
    sample: SampleKernels { sample: SampleParams }
    unpool: UnpoolKernels { unpool: UnpoolParams }
}

impl Functions {
    /// The kernels of one of [`FAMILIES`], in the order of its tiles.
    pub(super) fn products(&self, index: usize) -> Result<&[Function<GemmParams>]> {
        let family = &FAMILIES[index];
        let function = |module: &Module, name: String| {
            let function = module.function(&name)?;
            if family.shared_bytes > 0 {
                let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                let bytes = family.shared_bytes as i32;
                // SAFETY: the function's module is loaded.
                unsafe { call!(cuFuncSetAttribute(function.handle.0, attribute, bytes)) }?;
            }
            Ok(function)
        };
        let all = |module: &Module| family.kernel_names().map(|it| function(module, it)).collect();
        self.load_once(&self.products[index], family.ptx, all).map(Vec::as_slice)
    }

    fn load_once<'a, T>(
        &self,
        slot: &'a OnceLock<(T, Module)>,
        ptx: &'static str,
        functions: impl FnOnce(&Module) -> Result<T>,
    ) -> Result<&'a T> {
        if let Some((loaded, _)) = slot.get() {
            return Ok(loaded);
        }
        let context = lock(&self.context);
        if let Some((loaded, _)) = slot.get() {
            return Ok(loaded);
        }
        let (_current, ptx) = (context.enter()?, ptx::for_gpu(ptx, self.starts_early));
        // SAFETY: the context is current, and the PTX is NUL-terminated.
        let handle = unsafe { get!(cuModuleLoadData(ptx.as_ptr().cast())) }?;
        let module = Module { handle: Handle(handle), context: Arc::clone(&context) };
        let loaded = functions(&module)?;
        Ok(&slot.get_or_init(|| (loaded, module)).0)
    }
}
