//! Waits for traced threads to stop.

use std::io;

use super::{
    launch,
    tracee::{Tracee, check},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// With its status, as shells have it.
    Gone(u8),
    Signal(i32),
    Syscall,
    /// It has made a thread or a process.
    Cloned,
    Exec,
    Exiting,
    /// It is new, or was interrupted.
    Paused,
    /// By job control.
    Suspended,
}

/// The next stop of a thread, or with -1 of any.
pub fn wait(tid: i32) -> io::Result<(Tracee, Stop)> {
    wait_with(tid, 0)
}

/// The kernel looks through every thread for a wait on any, which is slow among thousands.
/// Those that stopped last are the likeliest to stop next, so they are asked first.
#[derive(Default)]
pub struct Waiter {
    recent: [i32; 4],
    turns: usize,
}

impl Waiter {
    pub fn expect(&mut self, Tracee(tid): Tracee) {
        let at = self.recent.iter().position(|&known| known == tid).unwrap_or(self.recent.len() - 1);
        self.recent[..=at].rotate_right(1);
        self.recent[0] = tid;
    }

    pub fn next(&mut self, threads: usize) -> io::Result<(Tracee, Stop)> {
        const FEW: usize = 500;
        /// So that the others are not kept waiting.
        const FULL_WAIT_EVERY: usize = 64;
        self.turns += 1;
        let (start, patience) =
            (std::time::Instant::now(), std::time::Duration::from_nanos(threads as u64 * 40));
        let polls = self.recent.iter().cycle().take_while(|_| {
            threads > FEW && !self.turns.is_multiple_of(FULL_WAIT_EVERY) && start.elapsed() < patience
        });
        let mut stopped = polls
            .filter(|&&tid| tid > 0)
            .filter_map(|&tid| wait_with(tid, libc::WNOHANG).ok())
            .filter(|(tracee, _)| tracee.0 != 0);
        stopped.next().map_or_else(|| wait(-1), Ok).inspect(|(tracee, _)| self.expect(*tracee))
    }
}

fn wait_with(tid: i32, flags: i32) -> io::Result<(Tracee, Stop)> {
    let mut status = 0;
    // SAFETY: it fills the integer that it is given.
    let tid = check(unsafe { libc::waitpid(tid, &mut status, libc::__WALL | flags) }.into())? as i32;
    let stop = match (libc::WSTOPSIG(status), status >> 16) {
        _ if !libc::WIFSTOPPED(status) => {
            Stop::Gone(launch::exit_code(std::os::unix::process::ExitStatusExt::from_raw(status)))
        }
        (_, libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE) => Stop::Cloned,
        (_, libc::PTRACE_EVENT_EXEC) => Stop::Exec,
        (_, libc::PTRACE_EVENT_EXIT) => Stop::Exiting,
        (libc::SIGTRAP, libc::PTRACE_EVENT_STOP) => Stop::Paused,
        (_, libc::PTRACE_EVENT_STOP) => Stop::Suspended,
        (signal, _) if signal == libc::SIGTRAP | 0x80 => Stop::Syscall,
        (signal, _) => Stop::Signal(signal),
    };
    Ok((Tracee(tid), stop))
}
