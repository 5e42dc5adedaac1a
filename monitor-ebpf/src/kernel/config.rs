//! Settings that the loader patches into the object.

use simdtop_ebpf::Config;

#[unsafe(no_mangle)]
// SAFETY: `Config` is `Pod`, so all zeros is a value.
pub static CONFIG: Config = unsafe { core::mem::zeroed() };

/// Reads one setting. The verifier sees a constant; the compiler must not.
macro_rules! config {
    ($($field:ident).+) => {
        $crate::config::setting(&$crate::config::CONFIG.$($field).+)
    };
}

#[inline(always)]
pub fn setting<T: Copy>(field: &'static T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(field) }
}
