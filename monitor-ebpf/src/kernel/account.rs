//! Adds each time slice to its thread's totals. Nothing is sent per context switch.

use aya_ebpf::{
    helpers::bpf_ktime_get_ns,
    macros::{map, raw_tracepoint},
    maps::{HashMap, PerCpuArray},
    programs::RawTracePointContext,
};
use core::sync::atomic::{Ordering, compiler_fence};
use simdtop_ebpf::{Cpu, Totals, kind};

use crate::{
    rings,
    task::{Current, probe},
};

#[map]
static CPUS: PerCpuArray<Cpu> = PerCpuArray::with_max_entries(1, 0);

// Keyed by the task's address, which stays its own until its last switch; its ID does not.
// The loader sizes them.
#[map]
static THREADS_0: HashMap<u64, Totals> = HashMap::with_max_entries(1, 0);
#[map]
static THREADS_1: HashMap<u64, Totals> = HashMap::with_max_entries(1, 0);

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

#[inline(always)]
fn send(cpu: &mut Cpu, totals: &Totals) {
    let ring = rings::for_this_cpu();
    if ring.output::<Totals>(totals, rings::wake_flag(ring)).is_err() {
        cpu.losses.totals += 1;
    }
}

#[inline(always)]
fn empty_totals(current: Current) -> Totals {
    let mut totals = Totals { kind: kind::TOTALS, ..Totals::default() };
    current.describe(&mut totals.task);
    totals
}

/// The clock that slices are measured on. Under lockdown the next task's own account cannot be
/// read at a switch, so wall time stands in.
#[inline(always)]
fn slice_clock(runtime_ns: impl FnOnce() -> u64) -> u64 {
    // SAFETY: the helper takes no arguments.
    if config!(kernel_reads) == 0 { unsafe { bpf_ktime_get_ns() } } else { runtime_ns() }
}

/// Charges the running task for the time since it was last charged.
#[inline(always)]
pub fn charge(cpu: &mut Cpu, current: Current, dead: bool) {
    let key = current.address();
    let now = slice_clock(|| current.runtime_ns());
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
    let table = if cpu.table == 0 { &THREADS_0 } else { &THREADS_1 };
    // SAFETY: a map value that only its own task writes, and that task is on this CPU.
    if let Some(totals) = table.get_ptr_mut(key).map(|totals| unsafe { &mut *totals }) {
        let same_program = totals.task.exec_id == current.exec_id();
        if same_program {
            add(totals);
            if !dead {
                return;
            }
        }
        // Sent at once, so that short-lived processes do not fill the table.
        send(cpu, totals);
        let _ = table.remove(key);
        if same_program {
            return;
        }
    }
    let mut totals = empty_totals(current);
    add(&mut totals);
    if dead {
        send(cpu, &totals);
    } else if table.insert(key, &totals, 0).is_err() {
        cpu.losses.table_full += 1;
        send(cpu, &totals);
    }
}

#[raw_tracepoint]
pub fn on_switch(ctx: RawTracePointContext) -> i32 {
    let Some(cpu) = this_cpu().filter(|cpu| cpu.watched != 0) else { return 0 };
    exclusively(cpu, |cpu| {
        let previous = Current::get();
        charge(cpu, previous, previous.is_dead());
        cpu.task = ctx.arg(2);
        cpu.charged_ns = slice_clock(|| probe(cpu.task, config!(layout.task_runtime).into()));
    });
    0
}

/// Run by simdtop on each CPU as an interval ends: charges the task that is still running, and
/// moves on to the table that the argument names.
#[raw_tracepoint]
pub fn flush(ctx: RawTracePointContext) -> i32 {
    let Some(cpu) = this_cpu() else { return 0 };
    exclusively(cpu, |cpu| {
        charge(cpu, Current::get(), false);
        cpu.table = ctx.arg::<u64>(0) as u32;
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
        send(cpu, &empty_totals(Current::get()));
    }
    0
}
