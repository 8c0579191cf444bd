//! The kernels' PTX, which the driver compiles for its GPU and caches.
#![forbid(unsafe_code)]

use std::borrow::Cow;

/// The NUL-terminated PTX of a file of `kernels/`.
macro_rules! ptx {
    ($file:ident) => {
        concat!(include_str!(concat!("../../../kernels/ptx/", stringify!($file), ".ptx")), "\0")
    };
}

pub(super) use ptx;

/// The instructions for an early start need `sm_90`, so the PTX has them as comments, and one file
/// serves every GPU. `scripts/build-ptx --check` reads the changes from here, and assembles both
/// forms.
pub(super) fn for_gpu(ptx: &'static str, starts_early: bool) -> Cow<'static, str> {
    const CHANGES: [(&str, &str); 4] = [
        (".target sm_61\n", ".target sm_90\n"),
        (".target sm_80\n", ".target sm_90\n"),
        ("// early: ", ""),
        // Such a load takes its memory to be constant while the kernel lives, and may pass the wait.
        ("ld.global.nc", "ld.global"),
    ];
    let changes = CHANGES.iter().filter(|_| starts_early);
    changes.fold(ptx.into(), |text, (old, new)| text.replace(old, new).into())
}
