//! The ptrace calls.

use std::{ffi::OsString, io, io::Read, io::Write, os::unix::process::CommandExt};

use anyhow::{Result, bail};

use super::launch::{self, CannotStart};

pub type Regs = libc::user_regs_struct;

/// An ignored signal ends some waits with EINTR, only because we trace the thread.
#[derive(Default)]
pub struct Restarts {
    /// The place of the wait that was last restarted, and when that first happened.
    first: Option<((u64, u64), std::time::Instant)>,
}

impl Restarts {
    /// Has the kernel restart the call, unless a handler runs. Its timeout then starts over, so once that
    /// has passed, or a second where we do not know it, the interruption stands. Gives whether `regs` has changed.
    pub fn hide(&mut self, regs: &mut Regs) -> bool {
        const ERESTARTNOHAND: i64 = 514;
        if (regs.orig_rax as i64) < 0 || regs.rax as i64 != -i64::from(libc::EINTR) {
            return false;
        }
        let is_epoll = matches!(regs.orig_rax as i64, libc::SYS_epoll_wait | libc::SYS_epoll_pwait);
        let (place, timeout_ms) = ((regs.rip, regs.rsp), if is_epoll { regs.r10 as u32 } else { 1000 });
        let first =
            self.first.filter(|(known, _)| *known == place).unwrap_or((place, std::time::Instant::now()));
        let restarts = first.1.elapsed().as_millis() <= timeout_ms.into();
        (self.first, regs.rax) =
            if restarts { (Some(first), -ERESTARTNOHAND as u64) } else { (None, regs.rax) };
        restarts
    }
}

/// By the number that instructions encode.
pub fn register(regs: &mut Regs, number: usize) -> &mut u64 {
    match number {
        0 => &mut regs.rax,
        1 => &mut regs.rcx,
        2 => &mut regs.rdx,
        3 => &mut regs.rbx,
        6 => &mut regs.rsi,
        7 => &mut regs.rdi,
        _ => &mut regs.r11,
    }
}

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

/// What a call gives for a thread that was killed meanwhile. Its end is still to be waited for.
pub fn gone() -> io::Error {
    io::Error::from_raw_os_error(libc::ESRCH)
}

pub fn is_gone(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.raw_os_error() == Some(libc::ESRCH))
}

fn check(result: i64) -> io::Result<i64> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// What `PTRACE_GETSIGINFO` gives.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct SignalInfo {
    pub number: i32,
    error: i32,
    pub code: i32,
    /// Of a fault.
    pub address: u64,
    rest: [u64; 13],
}

pub struct Start {
    program: String,
    failure: io::PipeReader,
}

impl Start {
    /// Only once the command has called exec or has ended.
    pub fn check(&mut self) -> Result<(), CannotStart> {
        let mut error = [0; 4];
        match self.failure.read_exact(&mut error) {
            Ok(()) => Err(CannotStart(
                self.program.clone(),
                io::Error::from_raw_os_error(i32::from_ne_bytes(error)),
            )),
            Err(_) => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tracee(pub i32);

impl Tracee {
    /// Starts a command, which stops at its exec. Its threads and children are traced too.
    pub fn launch(words: &[OsString], dies_with_us: bool) -> Result<(Self, Start)> {
        let mut command = launch::command(words);
        let ((mut go, mut may_go), (failure, mut failed)) = (io::pipe()?, io::pipe()?);
        // SAFETY: callers have no other thread that could hold a lock, so the child may do anything.
        let child = Self(check(unsafe { libc::fork() }.into())? as i32);
        if child.0 == 0 {
            drop(may_go);
            if go.read_exact(&mut [0]).is_ok() {
                let _ =
                    failed.write_all(&command.exec().raw_os_error().unwrap_or(libc::ENOEXEC).to_ne_bytes());
            }
            // SAFETY: it ends the child without running the parent's destructors.
            unsafe { libc::_exit(127) };
        }
        use libc::{
            PTRACE_O_EXITKILL, PTRACE_O_TRACECLONE, PTRACE_O_TRACEEXEC, PTRACE_O_TRACEEXIT,
            PTRACE_O_TRACEFORK, PTRACE_O_TRACESYSGOOD, PTRACE_O_TRACEVFORK,
        };
        let options = if dies_with_us { PTRACE_O_EXITKILL } else { 0 }
            | PTRACE_O_TRACECLONE
            | PTRACE_O_TRACEFORK
            | PTRACE_O_TRACEVFORK
            | PTRACE_O_TRACEEXEC
            | PTRACE_O_TRACEEXIT
            | PTRACE_O_TRACESYSGOOD;
        if let Err(error) = child.ask(libc::PTRACE_SEIZE, options) {
            let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
            match scope.trim() {
                scope @ ("2" | "3") => bail!(
                    "cannot trace the command: kernel.yama.ptrace_scope is {scope}, and must be 0 or 1 (or 2, for root)"
                ),
                _ => bail!(
                    "cannot trace the command ({error}): a seccomp profile forbids ptrace (Docker: --cap-add SYS_PTRACE), or another tracer has it"
                ),
            }
        }
        may_go.write_all(&[0])?;
        Ok((child, Start { program: command.get_program().to_string_lossy().into_owned(), failure }))
    }

    fn ask(self, request: u32, value: i32) -> io::Result<()> {
        // SAFETY: these requests take a number, and touch none of our memory.
        check(unsafe { libc::ptrace(request as _, self.0, 0_usize, value as usize) }).map(drop)
    }

    fn exchange<T>(self, request: u32, mut value: T) -> io::Result<T> {
        // SAFETY: each caller gives the plain type that its request reads or fills. The signal mask's requests want its size.
        check(unsafe { libc::ptrace(request as _, self.0, size_of::<T>(), &raw mut value) }).map(|_| value)
    }

    pub fn regs(self) -> io::Result<Regs> {
        // SAFETY: it holds only integers.
        self.exchange(libc::PTRACE_GETREGS, unsafe { std::mem::zeroed() })
    }

    pub fn set_regs(self, regs: &Regs) -> io::Result<()> {
        self.exchange(libc::PTRACE_SETREGS, *regs).map(drop)
    }

    pub fn signal_info(self) -> io::Result<SignalInfo> {
        self.exchange(libc::PTRACE_GETSIGINFO, SignalInfo::default())
    }

    pub fn set_signal_info(self, info: SignalInfo) -> io::Result<()> {
        self.exchange(libc::PTRACE_SETSIGINFO, info).map(drop)
    }

    /// Gives the old mask.
    pub fn swap_signal_mask(self, mask: u64) -> io::Result<u64> {
        let old = self.exchange(libc::PTRACE_GETSIGMASK, 0_u64)?;
        self.exchange(libc::PTRACE_SETSIGMASK, mask).map(|_| old)
    }

    /// The new thread, or the one that called exec.
    pub fn other_thread(self) -> io::Result<Self> {
        self.exchange(libc::PTRACE_GETEVENTMSG, 0_u64).map(|tid| Self(tid as i32))
    }

    /// Another thread's exit can move it on from the stop that we were told of.
    pub fn is_exiting(self) -> bool {
        self.signal_info().map_or(true, |info| info.code == libc::SIGTRAP | libc::PTRACE_EVENT_EXIT << 8)
    }

    pub fn resume(self, signal: i32) -> io::Result<()> {
        self.ask(libc::PTRACE_CONT, signal)
    }

    pub fn resume_to_syscall(self, signal: i32) -> io::Result<()> {
        self.ask(libc::PTRACE_SYSCALL, signal)
    }

    pub fn step(self) -> io::Result<()> {
        self.ask(libc::PTRACE_SINGLESTEP, 0)
    }

    pub fn stay_suspended(self) -> io::Result<()> {
        self.ask(libc::PTRACE_LISTEN, 0)
    }

    /// It pauses before it runs another instruction.
    pub fn interrupt(self) -> io::Result<()> {
        self.ask(libc::PTRACE_INTERRUPT, 0)
    }

    pub fn detach(self, signal: i32) -> io::Result<()> {
        self.ask(libc::PTRACE_DETACH, signal)
    }

    /// To this very thread.
    pub fn signal(self, signal: i32) {
        // SAFETY: it takes two numbers.
        unsafe { libc::syscall(libc::SYS_tkill, self.0, signal) };
    }

    /// Runs to the next entry or exit of a system call. Signals must be blocked.
    fn next_syscall_stop(self) -> io::Result<()> {
        let mut was_stopped = false;
        loop {
            if self.is_exiting() {
                return Err(gone());
            }
            self.resume_to_syscall(0)?;
            match std::iter::repeat_with(|| wait(self.0))
                .find(|result| !matches!(result, Err(error) if error.kind() == io::ErrorKind::Interrupted))
            {
                Some(Ok((_, Stop::Syscall))) => break,
                Some(Ok((_, Stop::Signal(libc::SIGSTOP)))) => was_stopped = true,
                Some(Ok((_, Stop::Paused | Stop::Suspended))) => {}
                Some(Ok((_, Stop::Signal(_)))) => {
                    return Err(io::Error::other("its sandbox forbids a system call that simdtop needs"));
                }
                _ => {
                    let _ = self.resume(0);
                    return Err(gone());
                }
            }
        }
        if was_stopped {
            // SAFETY: it takes two numbers.
            unsafe { libc::kill(self.0, libc::SIGSTOP) };
        }
        Ok(())
    }

    /// From the stop inside `execve` to the new program's first instruction.
    pub fn finish_exec(self) -> io::Result<()> {
        self.next_syscall_stop()
    }

    /// Makes it run a system call, with the `syscall` instruction at `at`. The caller sets its registers afterwards.
    pub fn call(self, at: u64, number: i64, arguments: &[u64]) -> io::Result<u64> {
        let [rdi, rsi, rdx, r10, r8, r9] =
            std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
        self.set_regs(&Regs {
            rip: at,
            rax: number as u64,
            orig_rax: u64::MAX,
            rdi,
            rsi,
            rdx,
            r10,
            r8,
            r9,
            ..self.regs()?
        })?;
        let mask = self.swap_signal_mask(u64::MAX)?;
        let ran = self.next_syscall_stop().and_then(|()| self.next_syscall_stop());
        self.swap_signal_mask(mask)?;
        match ran.and_then(|()| self.regs())?.rax as i64 {
            error @ -4095..0 => Err(io::Error::other(io::Error::from_raw_os_error(-error as i32))),
            result => Ok(result as u64),
        }
    }
}
