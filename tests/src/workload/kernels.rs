//! The assembly loops, and the places that they can be run from.

use anyhow::{Context, Result, ensure};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use std::{ffi::CString, path::Path};

std::arch::global_asm!(include_str!("../../programs/kernels.s"));

pub type Loop = unsafe extern "C" fn(rounds: u64, table: *mut u32);

const PAGE: usize = 4096;

macro_rules! kernels {
    ($($name:ident $end:ident),* $(,)?) => {
        unsafe extern "C" {
            $(fn $name(rounds: u64, table: *mut u32); fn $end();)*
        }

        /// A kernel, and its bytes.
        pub fn find(name: &str) -> Result<(Loop, &'static [u8])> {
            let all = [$((stringify!($name), $name as Loop, $end as *const () as usize)),*];
            let (_, start, end) = all.into_iter().find(|(known, ..)| *known == name).context("no such kernel")?;
            // SAFETY: both labels are in one function of this program's text.
            Ok((start, unsafe { std::slice::from_raw_parts(start as *const u8, end - start as usize) }))
        }
    };
}

kernels! {
    scalar_multiply scalar_multiply_end,
    scalar_float scalar_float_end,
    scalar_long_after_v256 scalar_long_after_v256_end,
    scalar_with_stray_v256 scalar_with_stray_v256_end,
    v128_multiply v128_multiply_end,
    v256_multiply v256_multiply_end,
    v256_divide v256_divide_end,
    v256_after_div v256_after_div_end,
    v256_cache_miss v256_cache_miss_end,
    v512_sqrt v512_sqrt_end,
    v512_search v512_search_end,
    v512_multiply v512_multiply_end,
    v128_legacy_add v128_legacy_add_end,
    v256_without_vzeroupper v256_without_vzeroupper_end,
    v512_without_vzeroupper v512_without_vzeroupper_end,
}

/// A kernel that needs no table.
pub fn plain(name: &str) -> Result<impl Fn(u64)> {
    let (kernel, _) = find(name).ok().filter(|_| !name.ends_with("cache_miss")).context("no such kernel")?;
    // SAFETY: the others touch only registers.
    Ok(move |rounds| unsafe { kernel(rounds, std::ptr::null_mut()) })
}

/// One executable page between two that cannot be read.
#[derive(Clone, Copy)]
pub struct Page(usize);

impl Page {
    pub fn new() -> Result<Self> {
        // SAFETY: a new mapping, and a page within it.
        unsafe {
            let page = mmap_anonymous(std::ptr::null_mut(), 3 * PAGE, ProtFlags::empty(), MapFlags::PRIVATE)?
                .add(PAGE);
            mprotect(page, PAGE, MprotectFlags::READ | MprotectFlags::WRITE | MprotectFlags::EXEC)?;
            Ok(Self(page as usize))
        }
    }

    /// `position` is 0 for the page's very start and 1 for its very end.
    pub fn write(self, code: &[u8], position: f64) -> Loop {
        let start = self.0 + ((PAGE - code.len()) as f64 * position) as usize;
        // SAFETY: the page is ours, and the kernels run at any address.
        unsafe {
            std::ptr::copy_nonoverlapping(code.as_ptr(), start as *mut u8, code.len());
            std::mem::transmute::<usize, Loop>(start)
        }
    }
}

pub fn from_library(library: &Path, name: &str) -> Result<Loop> {
    let (library, name) = (CString::new(library.as_os_str().as_encoded_bytes())?, CString::new(name)?);
    // SAFETY: the library is built from the same assembly, so the symbol is a `Loop`.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
        ensure!(!handle.is_null(), "cannot load {library:?}");
        let symbol = libc::dlsym(handle, name.as_ptr());
        ensure!(!symbol.is_null(), "no symbol {name:?}");
        Ok(std::mem::transmute::<*mut libc::c_void, Loop>(symbol))
    }
}

/// One random cycle through 128 MB of cache lines, for `v256_cache_miss`.
pub fn chase_table() -> Vec<u32> {
    const LINES: u32 = 1 << 21;
    let mut order: Vec<u32> = (1..LINES).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    let mut table = vec![0; LINES as usize * 16];
    order.into_iter().fold(0, |line, next| {
        table[line as usize * 16] = next * 64;
        next
    });
    table
}
