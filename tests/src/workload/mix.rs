//! Alternates between kernels, and reports the CPU time that each really took.

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use std::{
    collections::BTreeMap,
    io::{BufRead, Write},
    os::unix::process::CommandExt,
    path::PathBuf,
    time::Duration,
};

use crate::kernels::{self, Page};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Place {
    #[default]
    Text,
    Generated,
    PageStart,
    PageEnd,
    /// All kernels take turns at one address.
    Rewritten,
}

#[derive(clap::Args)]
pub struct Mix {
    /// `KERNEL` or `KERNEL=WEIGHT`
    #[arg(required = true)]
    kernels: Vec<String>,
    /// CPU time for each thread
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    #[arg(long, value_enum, default_value_t)]
    place: Place,
    /// Run the wide kernels from this library
    #[arg(long)]
    library: Option<PathBuf>,
    /// Name the kernels in a perf map, as a JIT does
    #[arg(long)]
    perf_map: bool,
    /// A thread for each kernel, named after it
    #[arg(long)]
    threads: bool,
    /// Print `ready` once set up, then wait for a line
    #[arg(long)]
    wait: bool,
    /// A command to exec afterwards
    #[arg(last = true)]
    then: Vec<String>,
}

pub fn cpu_seconds(clock: ClockId) -> f64 {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_secs_f64()
}

struct Part {
    name: String,
    weight: f64,
    run: kernels::Loop,
    rewrite: Option<(Page, &'static [u8])>,
    table: Vec<u32>,
    rounds: u64,
    seconds: f64,
}

impl Part {
    /// Runs for about a millisecond.
    fn turn(&mut self, random: &mut fastrand::Rng) {
        if let Some((page, code)) = self.rewrite {
            self.run = page.write(code, 0.5);
        }
        let rounds = random.u64(self.rounds..self.rounds * 2);
        let start = cpu_seconds(ClockId::ThreadCPUTime);
        // SAFETY: the kernels touch only registers and the table.
        unsafe { (self.run)(rounds, self.table.as_mut_ptr()) };
        let took = cpu_seconds(ClockId::ThreadCPUTime) - start;
        self.seconds += took;
        if took < 0.0005 {
            self.rounds *= 2;
        }
    }
}

fn alternate(parts: &mut [Part], seconds: f64) {
    let mut random = fastrand::Rng::with_seed(7);
    while parts.iter().map(|part| part.seconds).sum::<f64>() < seconds {
        let behind =
            parts.iter_mut().min_by(|a, b| (a.seconds / a.weight).total_cmp(&(b.seconds / b.weight)));
        behind.into_iter().for_each(|part| part.turn(&mut random));
    }
}

impl Mix {
    fn part(&self, spec: &str, shared: Page) -> Result<Part> {
        let (name, weight) = spec.split_once('=').unwrap_or((spec, "1"));
        let (in_text, code) = kernels::find(name).context(name.to_owned())?;
        let run = match (self.place, &self.library) {
            (_, Some(library)) if name.starts_with('v') => kernels::from_library(library, name)?,
            (Place::Text | Place::Rewritten, _) => in_text,
            (Place::Generated, _) => Page::new()?.write(code, 0.5),
            (Place::PageStart, _) => Page::new()?.write(code, 0.0),
            (Place::PageEnd, _) => Page::new()?.write(code, 1.0),
        };
        if self.perf_map {
            let mut map = std::fs::File::options()
                .create(true)
                .append(true)
                .open(format!("/tmp/perf-{}.map", std::process::id()))?;
            writeln!(map, "{:x} {:x} jit {name}", run as usize, code.len())?;
        }
        Ok(Part {
            name: name.to_owned(),
            weight: weight.parse()?,
            run,
            rewrite: (self.place == Place::Rewritten).then_some((shared, code)),
            table: if name.ends_with("cache_miss") { kernels::chase_table() } else { Vec::new() },
            rounds: 16,
            seconds: 0.0,
        })
    }

    pub fn run(self) -> Result<()> {
        let shared = Page::new()?;
        let mut parts: Vec<_> =
            self.kernels.iter().map(|spec| self.part(spec, shared)).collect::<Result<_>>()?;
        let start = std::sync::Barrier::new(if self.threads { parts.len() + 1 } else { 1 });
        let mut before = 0.0;
        let mut begin = || {
            if self.wait {
                println!("ready");
                std::io::stdin().lock().lines().next();
            }
            before = if self.wait { cpu_seconds(ClockId::ProcessCPUTime) } else { 0.0 };
            start.wait();
        };
        if self.threads {
            std::thread::scope(|scope| {
                for part in parts.chunks_mut(1) {
                    std::thread::Builder::new().name(part[0].name.clone()).spawn_scoped(scope, || {
                        start.wait();
                        alternate(part, self.seconds);
                    })?;
                }
                begin();
                anyhow::Ok(())
            })?;
        } else {
            begin();
            alternate(&mut parts, self.seconds);
        }
        // A kernel's name starts with its width.
        let mut seconds = BTreeMap::new();
        for part in &parts {
            *seconds.entry(part.name.split('_').next()).or_insert(0.0) += part.seconds;
        }
        let cpu_s = cpu_seconds(ClockId::ProcessCPUTime) - before;
        println!("{}", serde_json::json!({ "pid": std::process::id(), "cpu_s": cpu_s, "seconds": seconds }));
        // Freeing the table would add to the CPU time that has just been reported.
        std::mem::forget(parts);
        match self.then.split_first() {
            Some((program, arguments)) => {
                Err(std::process::Command::new(program).args(arguments).exec().into())
            }
            None => Ok(()),
        }
    }
}
