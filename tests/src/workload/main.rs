//! Programs for simdtop to watch, whose right answer is known by construction.

mod kernels;
mod mix;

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
            println!(
                "{}",
                serde_json::json!({ "pid": std::process::id(), "cpu_s": mix::cpu_seconds(ClockId::ProcessCPUTime) })
            );
        }
        Workload::Gaps { seconds } => println!("{}", serde_json::json!(gaps(seconds))),
    }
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
