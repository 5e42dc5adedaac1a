//! Signals. The kernel builds the handler's frame from the program's own state, so handlers,
//! unwinders and core files see its own addresses.

use anyhow::Result;
use std::{
    io,
    time::{Duration, Instant},
};

use super::{
    Observer,
    space::{Position, Space},
    syscalls::Call,
    tracer::Tracer,
};
use crate::process::{
    restarts::Restarts,
    tracee::{Regs, SignalInfo, Tracee},
};

const TRAP_TRACE: i32 = 2;
const MAX_NESTING: usize = 64;
/// A timer that fires this often in a row, each time before a handler's return has led anywhere, leaves the program no time to run.
const FLOOD: u32 = 4;
const SOON: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Signals {
    /// Until the next stop shows whether a handler took it: the registers in the copy, and the program's own.
    delivering: Option<(Regs, Position)>,
    saved_mask: Option<u64>,
    /// The dirty state of the code that each running handler interrupted. A handler starts clean.
    pub interrupted: Vec<u32>,
    /// Where in the copy the last handler returned to, and when.
    pub returned: Option<(u64, Instant)>,
    /// The last tick's signal and timer.
    timer: (i32, u32),
    flooding: u32,
    pub restarts: Restarts,
    /// A timer's signal that waits for the next one to merge with, or else is sent again.
    held: Option<SignalInfo>,
    resent: Option<SignalInfo>,
}

impl Signals {
    pub fn new() -> Self {
        Self { restarts: Restarts::with_transfers(), ..Self::default() }
    }

    pub fn block(&mut self, tracee: Tracee) -> io::Result<()> {
        let mask = tracee.swap_signal_mask(u64::MAX)?;
        self.saved_mask.get_or_insert(mask);
        Ok(())
    }

    pub fn unblock(&mut self, tracee: Tracee) -> io::Result<()> {
        self.saved_mask.take().map_or(Ok(()), |mask| tracee.swap_signal_mask(mask).map(drop))
    }

    pub fn send_held(&mut self, tracee: Tracee) {
        if let Some(info) = self.held.take() {
            (self.resent, self.flooding) = (Some(info), 0);
            tracee.signal(info.number);
        }
    }

    /// Whether to keep a signal back. Ticks that come faster than they are handled merge anyway.
    fn holds_back(&mut self, tracee: Tracee, info: SignalInfo, regs: &Regs) -> io::Result<bool> {
        if let Some(own) = self.resent.take_if(|own| own.number == info.number && info.code == libc::SI_TKILL)
        {
            return tracee.set_signal_info(own).map(|()| false);
        }
        let is_tick = info.code == libc::SI_TIMER
            || info.code == libc::SI_KERNEL
                && matches!(info.number, libc::SIGALRM | libc::SIGPROF | libc::SIGVTALRM);
        let timer_of = |info: &SignalInfo| (info.number, info.address as u32);
        let is_same = std::mem::replace(&mut self.timer, timer_of(&info)) == timer_of(&info);
        let is_stuck =
            self.returned.is_some_and(|(address, time)| address == regs.rip && time.elapsed() < SOON);
        self.flooding = if is_tick && is_same && is_stuck { self.flooding + 1 } else { 0 };
        self.held.take_if(|held| is_tick && timer_of(held) == timer_of(&info));
        let holds = self.flooding > FLOOD && self.held.is_none();
        self.held = self.held.or(holds.then_some(info));
        Ok(holds)
    }

    pub fn finish_delivery(
        &mut self,
        tracee: Tracee,
        regs: &mut Regs,
        may_restart: bool,
        space: &mut Space,
        area: usize,
        call: &mut Option<Call>,
    ) -> io::Result<()> {
        let Some((raw, position)) = self.delivering.take() else { return Ok(()) };
        if (regs.rip, regs.rsp) == (position.regs.rip, position.regs.rsp) {
            *regs = raw;
            if position.point.is_after_syscall && may_restart {
                self.restarts.on_signal(tracee, regs, false);
            }
            return Ok(());
        }
        self.restarts.on_signal(tracee, regs, true);
        space.leave(&position);
        call.take().into_iter().try_for_each(|call| call.undo(space, &position))?;
        self.interrupted.drain(..self.interrupted.len().saturating_sub(MAX_NESTING));
        self.interrupted.push(space.cache.region.dirty(area)?);
        space.cache.region.set_dirty(area, 0)
    }
}

impl Tracer {
    pub(super) fn on_signal(
        &mut self,
        tracee: Tracee,
        regs: Regs,
        signal: i32,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let (mut info, (thread, space)) = (tracee.signal_info()?, self.parts(tracee)?);
        let (position, id, is_fault) = (space.position(regs, thread.area)?, thread.space, info.code > 0);
        let offset = space.cache.region.offset_of(regs.rip);
        let is_in_routine = offset.is_some_and(|offset| offset < super::region::STUBS.start);
        let obstacle = match signal {
            libc::SIGTRAP if info.code == TRAP_TRACE && offset.is_none() => Some(format!(
                "simdtop cannot decode the instruction before {:x}, which may be APX or AVX10.2",
                regs.rip
            )),
            libc::SIGTRAP if info.code == TRAP_TRACE => Some("it single-steps itself".into()),
            libc::SIGTRAP | libc::SIGSYS if is_fault && is_in_routine => {
                Some("its sandbox forbids a system call that simdtop needs".into())
            }
            libc::SIGSEGV | libc::SIGBUS if is_fault && position.point.is_checking => {
                Some(format!("its generated code at {:x} cannot be read", info.address))
            }
            _ => None,
        };
        if let Some(why) = obstacle {
            self.release(id, Some(&why));
            return self.let_go(tracee, regs, 0, observer);
        }
        let signals = &mut thread.signals;
        if !space.is_released && signals.holds_back(tracee, info, &regs)? {
            return self.go_on(tracee, regs, observer);
        }
        if is_fault
            && info.address == regs.rip
            && matches!(signal, libc::SIGILL | libc::SIGFPE | libc::SIGTRAP | libc::SIGSYS)
        {
            info.address = position.regs.rip;
            tracee.set_signal_info(info)?;
        }
        if space.is_released {
            return self.let_go(tracee, regs, signal, observer);
        }
        tracee.set_regs(&position.regs)?;
        signals.delivering = Some((regs, position));
        // It pauses again at the handler's first instruction, or here if there is no handler.
        Ok(tracee.interrupt().and_then(|()| tracee.resume(signal))?)
    }
}
