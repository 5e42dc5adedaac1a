//! Processes: who they are, and how they are chosen, started and traced.

mod cgroup;
pub mod launch;
pub mod restarts;
pub mod stops;
mod target;
pub mod ticker;
pub mod tracee;
mod user;

pub use cgroup::{Cgroups, container_of, is_within, unit_of};
pub use target::Target;
pub use user::{Users, find_user};

/// How many PID namespaces lie between the one that /proc shows and our own.
pub fn levels_below_proc() -> u64 {
    let status = procfs::process::Process::myself().and_then(|me| me.status());
    status.ok().and_then(|status| status.nspid).map_or(0, |pids| pids.len().saturating_sub(1) as u64)
}

pub fn in_root_pid_namespace() -> bool {
    use std::os::unix::fs::MetadataExt;
    /// The kernel gives the first PID namespace this fixed inode number.
    const ROOT_NAMESPACE: u64 = 0xefff_fffc;
    std::fs::metadata("/proc/self/ns/pid").map_or(true, |namespace| namespace.ino() == ROOT_NAMESPACE)
}
