//! The kernels, embedded as PTX, which the driver compiles for its GPU and caches.
#![allow(unsafe_code)]

use super::context::{Context, Handle};
use super::driver::{get, insist, sys};
use super::params::{
    Attention, Check, Copies, Guards, Lines, Map, Pack, Picks, Pool, Product, Reduce, Unpool,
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

    /// `ptx` ends in a zero.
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
                unsafe { insist!(cuModuleUnload(module.0)) }.ok();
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
    attention { attend_one: Attention, attend_64: Attention, attend_128: Attention, attend_256: Attention }
    layout { pack: Pack, copy_each: Copies }
    lines { lines: Lines }
    map { map: Map, map_wide: Map, guard: Guards, check: Check }
    pick { gather: Picks, scatter: Picks }
    pool { pool: Pool }
    product {
        product_1x32: Product, product_4x32: Product, product_32x32: Product, product_128x32: Product,
        product_64x64: Product, product_128x64: Product, product_128x128: Product, finish_product: Product
    }
    reduce { reduce_floats: Reduce, reduce_ints: Reduce, find_position: Reduce }
    unpool { unpool: Unpool }
}

/// `name` ends in a zero.
fn function<P>(module: sys::CUmodule, name: &str) -> Result<Function<P>> {
    // SAFETY: the module is loaded.
    let handle = unsafe { get!(cuModuleGetFunction(module, name.as_ptr().cast())) }?;
    Ok(Function { handle: Handle(handle), params: PhantomData })
}
