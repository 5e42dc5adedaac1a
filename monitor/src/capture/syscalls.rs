//! The `bpf` commands that aya does not wrap.

use bytemuck::Pod;
use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

const LOOKUP_AND_DELETE_BATCH: libc::c_long = 25;

#[repr(C)]
#[derive(Default)]
struct BatchArguments {
    resume_from: u64,
    resume_at: u64,
    keys: u64,
    values: u64,
    count: u32,
    map: u32,
    element_flags: u64,
    flags: u64,
}

/// Empties a hash map of `u64` keys, a few hundred entries to a system call.
///
/// # Safety
/// The map's keys are 8 bytes and its values are the size of `V`.
pub unsafe fn take_all<V: Pod>(map: BorrowedFd, mut each: impl FnMut(&V)) -> io::Result<()> {
    const BATCH: usize = 256;
    let (mut keys, mut values) = ([0_u64; BATCH], vec![V::zeroed(); BATCH]);
    let mut position = 0_u64;
    let mut arguments = BatchArguments { map: map.as_raw_fd() as u32, ..BatchArguments::default() };
    loop {
        arguments.resume_at = &raw mut position as u64;
        arguments.keys = keys.as_mut_ptr() as u64;
        arguments.values = values.as_mut_ptr() as u64;
        arguments.count = BATCH as u32;
        // SAFETY: the kernel writes at most `count` keys and values, whose sizes the caller vouches for.
        let result = unsafe {
            libc::syscall(
                libc::SYS_bpf,
                LOOKUP_AND_DELETE_BATCH,
                &raw mut arguments,
                size_of::<BatchArguments>(),
            )
        };
        let error = (result < 0).then(io::Error::last_os_error);
        // "Not found" marks the last batch, which may still hold entries.
        let is_last = match error {
            Some(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            error => error.is_some(),
        };
        values.iter().take(arguments.count as usize).for_each(&mut each);
        if is_last {
            return Ok(());
        }
        arguments.resume_from = arguments.resume_at;
    }
}
