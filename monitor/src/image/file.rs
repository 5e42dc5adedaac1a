//! Opens files that a watched process names. We are root, and it may be hostile.

use anyhow::{Context, Result, ensure};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, fstat, open, openat2};
use std::{
    fs::File,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use super::mapping::{FileId, Mapping};

/// A handle that opens nothing: opening a FIFO blocks, and opening a device can act on it.
const LOOK_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// The very file that `mapping` maps, even if it has been deleted or replaced since.
pub fn open_mapped(pid: u32, mapping: &Mapping, file: &FileId) -> Result<File> {
    let (start, end) = (mapping.addresses.start, mapping.addresses.end);
    let candidates: [&dyn Fn() -> rustix::io::Result<OwnedFd>; 4] = [
        &|| open(format!("/proc/{pid}/map_files/{start:x}-{end:x}"), LOOK_ONLY, Mode::empty()),
        &|| look_within(&format!("/proc/{pid}/root"), &file.path),
        // The process has exited, or is in a chroot, where the kernel gives paths from our root.
        &|| look_within("/", &file.path),
        &|| open(format!("/proc/{pid}/exe"), LOOK_ONLY, Mode::empty()),
    ];
    // Overlay and btrfs mounts give other device numbers to stat than to maps, so only the inode is compared.
    let is_same = |handle: &OwnedFd| fstat(handle).is_ok_and(|stat| stat.st_ino == file.inode);
    let handle = candidates.iter().filter_map(|look| look().ok()).find(is_same);
    open_regular(&handle.context("the file is gone or out of reach")?)
}

/// Symbolic links and `..` cannot lead out of `root`.
fn look_within(root: &str, path: &Path) -> rustix::io::Result<OwnedFd> {
    let root = open(root, LOOK_ONLY | OFlags::DIRECTORY, Mode::empty())?;
    openat2(root, path, LOOK_ONLY, Mode::empty(), ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS)
}

fn open_regular(handle: &OwnedFd) -> Result<File> {
    ensure!(FileType::from_raw_mode(fstat(handle)?.st_mode) == FileType::RegularFile, "not a regular file");
    // Without O_NONBLOCK, a lease on the file would hold up the open.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    Ok(open(format!("/proc/self/fd/{}", handle.as_raw_fd()), flags, Mode::empty())
        .context("cannot open the file")?
        .into())
}
