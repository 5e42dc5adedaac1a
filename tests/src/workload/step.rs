//! Counts a command's instructions the slow, sure way.

use anyhow::Result;
use std::os::unix::process::CommandExt;

/// A `rep` instruction stops at its own address until it is done, and counts once.
pub fn count(words: &[String]) -> Result<u64> {
    let mut command = std::process::Command::new(&words[0]);
    // SAFETY: one system call runs between the fork and the exec.
    unsafe { command.args(&words[1..]).pre_exec(|| Ok(_ = libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0))) };
    let (pid, mut status, mut steps, mut last) = (command.spawn()?.id() as i32, 0, 0, 0);
    // SAFETY: the calls fill only `status`, and act on our own child.
    unsafe {
        while libc::waitpid(pid, &mut status, 0) == pid && libc::WIFSTOPPED(status) {
            let ip = libc::ptrace(libc::PTRACE_PEEKUSER, pid, libc::RIP as usize * 8, 0);
            steps += u64::from(std::mem::replace(&mut last, ip) != ip);
            libc::ptrace(libc::PTRACE_SINGLESTEP, pid, 0, 0);
        }
    }
    Ok(steps)
}
