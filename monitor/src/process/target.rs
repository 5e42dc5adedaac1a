//! A process that the user named by its PID.

use anyhow::{Context, Result};
use procfs::process::Process;

/// Holds the process's /proc folder open, so a later process with the same PID is never taken for it.
pub struct Target {
    pub pid: u32,
    folder: Process,
}

impl Target {
    /// A thread's ID names its process, because top and htop show those too.
    pub fn find(id: u32) -> Result<Self> {
        let open = || {
            let pid =
                i32::try_from(id).ok().and_then(|id| status_field(&Process::new(id).ok()?, "Tgid:", 0))?;
            Some(Self { pid, folder: Process::new(pid as i32).ok()? })
        };
        open().with_context(|| format!("no process has PID {id}: `ps -e` lists those that simdtop can see"))
    }

    pub fn is_running(&self) -> bool {
        // A process whose first thread has ended looks like a zombie while the others run.
        self.folder.stat().is_ok_and(|stat| !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1)
    }

    pub fn name(&self) -> Option<String> {
        self.folder.stat().ok().map(|stat| stat.comm)
    }

    pub(super) fn cgroups(&self) -> Option<procfs::ProcessCGroups> {
        self.folder.cgroups().ok()
    }

    pub fn pid_in_own_namespace(&self) -> Option<u32> {
        (0..).map_while(|level| status_field(&self.folder, "NSpid:", level)).last()
    }

    pub fn started_unix(&self) -> Option<i64> {
        Some(
            (procfs::boot_time_secs().ok()? + self.folder.stat().ok()?.starttime / procfs::ticks_per_second())
                as i64,
        )
    }

    pub fn threads(&self) -> Vec<u32> {
        self.folder.tasks().into_iter().flatten().flatten().map(|task| task.tid as u32).collect()
    }

    pub fn children(&self) -> Vec<u32> {
        self.folder
            .tasks()
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|task| task.children().unwrap_or_default())
            .collect()
    }

    pub fn has_handler(&self, signal: i32) -> Option<bool> {
        Some(
            u64::from_str_radix(&status_word(&self.folder, "SigCgt:", 0)?, 16).ok()? >> (signal - 1) & 1 == 1,
        )
    }

    pub fn uid(&self) -> Option<u32> {
        status_field(&self.folder, "Uid:", 1)
    }
}

/// procfs refuses a whole status file whose process name is not UTF-8.
fn status_word(process: &Process, key: &str, index: usize) -> Option<String> {
    let mut bytes = Vec::new();
    std::io::Read::read_to_end(&mut process.open_relative("status").ok()?, &mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().nth(index).map(Into::into)
}

fn status_field(process: &Process, key: &str, index: usize) -> Option<u32> {
    status_word(process, key, index)?.parse().ok()
}
