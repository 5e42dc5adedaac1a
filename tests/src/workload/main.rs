//! Programs for simdtop to watch, whose right answer is known by construction.

mod checked;
mod kernels;
mod mix;
mod step;

use anyhow::{Result, ensure};
use clap::Parser;
use rustix::time::ClockId;
use std::{
    arch::x86_64::_rdtsc,
    hint::black_box,
    os::unix::ffi::OsStringExt,
    time::{Duration, Instant},
};

#[derive(Parser)]
enum Workload {
    Mix(mix::Mix),
    /// Copies 8 bytes at a time with libc's memcpy, whose wide paths lie close by but never run
    ShortCopies {
        seconds: f64,
    },
    /// Single-steps a command, and prints its number of instructions on stderr
    Step {
        #[arg(trailing_var_arg = true, required = true)]
        command: Vec<String>,
    },
    /// For each line of input, prints the checksum of some AVX2 code
    Checked,
    /// Reads the time over and over
    ReadClock {
        seconds: f64,
    },
    /// Spins under this name
    Named {
        name: std::ffi::OsString,
    },
    /// Forks children that exit at once
    Fork {
        count: u32,
    },
    /// Starts threads that each nap many times, and prints the CPU time of them all
    Naps {
        threads: u32,
        naps: u32,
    },
    /// Starts threads that are all alive at once, and prints the CPU time of them all
    Crowd {
        threads: usize,
    },
    /// For ever: a moment of this kernel, then a long loop of legacy SSE code
    NarrowAfter {
        kernel: String,
        #[arg(long)]
        nap: bool,
    },
    /// Times a long chain of multiplies, and prints the clock
    Chain {
        seconds: f64,
    },
    /// Takes page faults and naps, and prints the kernel's count of each
    FaultsAndNaps,
    /// Spins on the time stamp counter, and prints each gap in it, in nanoseconds
    Gaps {
        seconds: f64,
    },
}

fn main() -> Result<()> {
    match Workload::parse() {
        Workload::Mix(mix) => mix.run()?,
        Workload::ShortCopies { seconds } => {
            let (from, mut to) = ([1_u8; 64], [0_u8; 64]);
            while mix::cpu_seconds(ClockId::ThreadCPUTime) < seconds {
                for _ in 0..100_000 {
                    let length = black_box(8);
                    black_box(&mut to)[..length].copy_from_slice(&from[..length]);
                }
            }
        }
        Workload::Step { command } => eprintln!("{}", step::count(&command)?),
        Workload::Checked => {
            (0..).zip(std::io::stdin().lines()).for_each(|(number, _)| println!("{}", checked::round(number)))
        }
        Workload::ReadClock { seconds } => {
            let start = Instant::now();
            while start.elapsed().as_secs_f64() < seconds {}
        }
        Workload::Named { name } => {
            rustix::thread::set_name(&std::ffi::CString::new(name.into_vec())?)?;
            loop {
                std::hint::spin_loop();
            }
        }
        Workload::Fork { count } => (0..count).try_for_each(|_| fork_and_reap())?,
        Workload::Naps { threads, naps } => {
            let nap = move || (0..naps).for_each(|_| std::thread::sleep(Duration::from_micros(200)));
            let spawn = |_| std::thread::Builder::new().stack_size(64 << 10).spawn(nap);
            for thread in (0..threads).map(spawn).collect::<Result<Vec<_>, _>>()? {
                ensure!(thread.join().is_ok());
            }
            print_usage();
        }
        Workload::Crowd { threads } => {
            for _ in 0..threads {
                start_sleeper()?;
            }
            print_usage();
        }
        Workload::NarrowAfter { kernel, nap } => {
            let (wide, narrow) = (kernels::plain(&kernel)?, kernels::plain("v128_legacy_add")?);
            loop {
                wide(1);
                narrow(300_000);
                if nap {
                    std::thread::sleep(Duration::from_micros(200));
                }
            }
        }
        Workload::Chain { seconds } => {
            const ROUNDS: u64 = 100_000;
            let (chain, mut clocks) = (kernels::plain("scalar_multiply")?, Vec::new());
            while mix::cpu_seconds(ClockId::ThreadCPUTime) < seconds {
                let start = Instant::now();
                chain(ROUNDS);
                clocks.push((ROUNDS * 6) as f64 / start.elapsed().as_nanos() as f64);
            }
            clocks.sort_by(f64::total_cmp);
            println!(
                "{}",
                serde_json::json!({ "pid": std::process::id(), "ghz": clocks.get(clocks.len() / 2) })
            );
        }
        Workload::FaultsAndNaps => {
            let mut memory = Vec::new();
            for _ in 0..2000 {
                memory.push(black_box(vec![1_u8; 40_000]));
                std::thread::sleep(Duration::from_micros(200));
            }
            print_usage();
        }
        Workload::Gaps { seconds } => println!("{}", serde_json::json!(gaps(seconds))),
    }
    Ok(())
}

fn print_usage() {
    let usage = simdtop_tests::resource_usage(libc::RUSAGE_SELF);
    let report = serde_json::json!({
        "pid": std::process::id(),
        "cpu_s": mix::cpu_seconds(ClockId::ProcessCPUTime),
        "faults": usage.ru_minflt + usage.ru_majflt,
        "switches": usage.ru_nvcsw + usage.ru_nivcsw,
    });
    println!("{report}");
}

/// A bare thread. Rust's own take four mappings each, and the kernel allows 65,530.
fn start_sleeper() -> Result<()> {
    extern "C" fn sleep(_: *mut libc::c_void) -> i32 {
        loop {
            rustix::event::pause();
        }
    }
    let stack = Vec::leak(vec![0_u128; 64]).as_mut_ptr_range().end;
    let flags =
        libc::CLONE_VM | libc::CLONE_SIGHAND | libc::CLONE_THREAD | libc::CLONE_FILES | libc::CLONE_FS;
    // SAFETY: the thread makes one raw system call, on a stack of its own that is never freed.
    let thread = unsafe { libc::clone(sleep, stack.cast(), flags, std::ptr::null_mut()) };
    ensure!(thread > 0, "cannot start a thread");
    Ok(())
}

fn fork_and_reap() -> Result<()> {
    // SAFETY: there is one thread, and the child only exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(0);
        }
        ensure!(child > 0 && libc::waitpid(child, std::ptr::null_mut(), 0) == child, "cannot fork");
    }
    Ok(())
}

fn gaps(seconds: f64) -> Vec<u64> {
    const LEAST_TICKS: u64 = 1000;
    // SAFETY: every x86-64 CPU has the instruction.
    let ticks = || unsafe { _rdtsc() };
    let (start, first) = (Instant::now(), ticks());
    let (mut gaps, mut last) = (Vec::with_capacity(1 << 20), first);
    while start.elapsed().as_secs_f64() < seconds {
        for _ in 0..10_000 {
            let now = ticks();
            if now - last > LEAST_TICKS {
                gaps.push(now - last);
            }
            last = now;
        }
    }
    let tick_ns = start.elapsed().as_nanos() as f64 / (last - first) as f64;
    gaps.into_iter().map(|gap| (gap as f64 * tick_ns) as u64).collect()
}
