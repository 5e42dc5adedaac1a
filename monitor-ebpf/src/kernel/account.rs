//! Adds each time slice to its thread's totals. Nothing is sent per context switch.

use aya_ebpf::{
    helpers::bpf_ktime_get_ns,
    macros::{btf_tracepoint, map, raw_tracepoint},
    maps::PerCpuArray,
    programs::{BtfTracePointContext, RawTracePointContext},
};
use core::sync::atomic::{Ordering, compiler_fence};
use simdtop_ebpf::{Cpu, Totals, kind};

use crate::{rings, table, task::Thread};

#[map]
static CPUS: PerCpuArray<Cpu> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
pub fn this_cpu() -> Option<&'static mut Cpu> {
    // SAFETY: a per-CPU map value. Only a sample can interrupt its user, and it heeds `busy`.
    CPUS.get_ptr_mut(0).map(|cpu| unsafe { &mut *cpu })
}

/// Keeps samples on this CPU from charging while `update` runs.
#[inline(always)]
fn exclusively(cpu: &mut Cpu, update: impl FnOnce(&mut Cpu)) {
    // SAFETY: a reference is valid to write.
    unsafe { core::ptr::write_volatile(&mut cpu.busy, 1) };
    compiler_fence(Ordering::SeqCst);
    update(cpu);
    compiler_fence(Ordering::SeqCst);
    // SAFETY: as above.
    unsafe { core::ptr::write_volatile(&mut cpu.busy, 0) };
}

#[inline(never)]
fn send(cpu: &mut Cpu, totals: &Totals) {
    let ring = rings::for_this_cpu();
    if ring.output::<Totals>(totals, rings::wake_flag(ring)).is_err() {
        cpu.losses.totals += 1;
    }
}

#[inline(never)]
fn reset(totals: &mut Totals, current: Thread) {
    *totals = Totals { kind: kind::TOTALS, ..Totals::default() };
    current.describe(&mut totals.task);
}

#[inline(always)]
fn empty_totals(current: Thread) -> Totals {
    let mut totals = Totals::default();
    reset(&mut totals, current);
    totals
}

/// Charges the running task for the time since it was last charged.
#[inline(always)]
pub fn charge(cpu: &mut Cpu, current: Thread, dead: bool) {
    let key = current.address();
    let now = current.runtime_ns();
    let known = cpu.task == key;
    let slice_ns = now.saturating_sub(cpu.charged_ns);
    (cpu.task, cpu.charged_ns) = (key, now);
    if !known || current.is_idle() {
        return;
    }
    let add = |totals: &mut Totals| {
        totals.runtime_ns += slice_ns;
        totals.process_ended = u32::from(dead && current.process_ended());
    };
    let slot = match table::find(cpu.half, current) {
        Some(slot) if current.is(&slot.totals.task) => Some(slot),
        found => {
            if let Some(before_exec) = &found {
                send(cpu, &before_exec.totals);
            }
            let mut slot = found.or_else(|| table::claim(cpu.half, current));
            if let Some(slot) = &mut slot {
                reset(&mut slot.totals, current);
            }
            slot
        }
    };
    let Some(slot) = slot else {
        let mut totals = empty_totals(current);
        add(&mut totals);
        cpu.losses.table_full += 1;
        return send(cpu, &totals);
    };
    add(&mut slot.totals);
    if dead {
        // Sent at once, so that short-lived processes do not fill the table.
        send(cpu, &slot.totals);
        compiler_fence(Ordering::SeqCst);
        slot.owner = 0;
    }
}

#[btf_tracepoint(function = "sched_switch")]
pub fn on_switch(ctx: BtfTracePointContext) -> i32 {
    let Some(cpu) = this_cpu().filter(|cpu| cpu.watched != 0) else { return 0 };
    exclusively(cpu, |cpu| {
        let (previous, next) = (Thread::argument(&ctx, 1), Thread::argument(&ctx, 2));
        charge(cpu, previous, previous.is_dead());
        (cpu.task, cpu.charged_ns) = (next.address(), next.runtime_ns());
    });
    0
}

/// Run by simdtop on each CPU as an interval ends: charges the task that is still running, and
/// moves on to the half of the table that the argument names.
#[raw_tracepoint]
pub fn flush(ctx: RawTracePointContext) -> i32 {
    let Some(cpu) = this_cpu() else { return 0 };
    exclusively(cpu, |cpu| {
        charge(cpu, Thread::current(), false);
        cpu.half = ctx.arg::<u64>(0) as u32;
        cpu.watched = 1;
        // SAFETY: the helper takes no arguments.
        cpu.flushed_ns = unsafe { bpf_ktime_get_ns() };
    });
    0
}

/// By its last switch a task may have lost its PID in our namespace, so tell it now. This program
/// can be preempted, so it leaves the CPU's slice alone.
#[raw_tracepoint]
pub fn on_exit(_: RawTracePointContext) -> i32 {
    if let Some(cpu) = this_cpu().filter(|cpu| cpu.watched != 0) {
        send(cpu, &empty_totals(Thread::current()));
    }
    0
}
