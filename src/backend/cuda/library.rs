//! NVIDIA's libraries, loaded at run time. `cudarc` gives the types of their functions.
//!
//! Its loader is not used, since it prefers a name without a version. That finds the toolkit's
//! stub, which then also stands in for the real library in PyTorch and all else in the process.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};

/// One of the driver's objects.
#[derive(Clone, Copy)]
pub(super) struct Handle<T>(pub(super) T);

// SAFETY: any thread may use the driver's handles, once it has made their context current.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

/// A library is never unloaded.
pub(super) struct Library(Handle<*mut c_void>);

pub(super) type FunctionAddress = Handle<*mut c_void>;

impl Library {
    /// The error is the loader's own.
    ///
    /// # Safety
    /// The library's initialisers are sound.
    pub(super) unsafe fn open(name: &CStr) -> Result<Self, String> {
        // SAFETY: the caller vouches for the library, and a failure leaves this thread a message.
        unsafe {
            match libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL) {
                handle if handle.is_null() => {
                    Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into())
                }
                handle => Ok(Self(Handle(handle))),
            }
        }
    }

    pub(super) fn find(&self, function: &CStr) -> Option<FunctionAddress> {
        // SAFETY: the library is loaded.
        let address = unsafe { libc::dlsym(self.0.0, function.as_ptr()) };
        (!address.is_null()).then_some(Handle(address))
    }

    /// The first of the space-separated functions that the library lacks.
    pub(super) fn first_missing<'a>(&self, functions: &'a str) -> Option<&'a str> {
        functions
            .split(' ')
            .find(|&name| CString::new(name).is_ok_and(|it| self.find(&it).is_none()))
    }
}

/// The type of one of `cudarc`'s functions, which tells that of the library's function.
pub(super) trait Declaration {
    type Foreign;

    /// # Safety
    /// The address is that of the declared function.
    unsafe fn at(self, address: FunctionAddress) -> Self::Foreign;
}

macro_rules! declarations {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<Status, $first, $($rest),*> Declaration for unsafe fn($first, $($rest),*) -> Status {
            type Foreign = unsafe extern "C" fn($first, $($rest),*) -> Status;

            unsafe fn at(self, address: FunctionAddress) -> Self::Foreign {
                // SAFETY: passed on from the caller.
                unsafe { std::mem::transmute::<*mut c_void, Self::Foreign>(address.0) }
            }
        }
        declarations!($($rest)*);
    };
}

declarations!(A B C D E F G H I J K L M N O P Q R);

/// Calls the library's function that the module `sys` declares, which must be known to exist.
macro_rules! invoke {
    (@inferred $argument:expr) => { _ };
    ($library:expr, $($sys:ident)::+, $function:ident($($argument:expr),* $(,)?)) => {{
        use $crate::backend::cuda::library::{FunctionAddress, Declaration, invoke};
        const NAME: &std::ffi::CStr =
            match std::ffi::CStr::from_bytes_with_nul(concat!(stringify!($function), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            };
        static ADDRESS: std::sync::OnceLock<FunctionAddress> = std::sync::OnceLock::new();
        let address = *ADDRESS.get_or_init(|| $library.and_then(|it| it.find(NAME)).expect("it was looked for"));
        let declared: unsafe fn($(invoke!(@inferred $argument)),*) -> _ = $($sys)::+::$function;
        declared.at(address)($($argument),*)
    }};
}

pub(super) use invoke;
