//! `simdtop scan`: which features a file needs, and whether it will run on a CPU.

use anyhow::{Result, ensure};
use std::{io::Write, path::PathBuf, process::ExitCode};

use super::common::{Destination, Pids, class, cpu, find_targets};
use crate::{
    isa::{Class, Cpu, Syntax},
    output::{
        json::write_line,
        verdicts::{write_file, write_totals, write_verdict},
        warn,
    },
    scan::{Input, Request, Verdict, process_inputs, scan},
};

const SOME_FUNCTIONS: usize = 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// Programs, libraries, objects, archives, core files or folders
    #[arg(value_name = "PATH", required_unless_present = "pid")]
    paths: Vec<PathBuf>,
    /// Running processes, with the code that they have generated
    #[arg(short, long, value_name = "PID,..")]
    pid: Vec<Pids>,
    /// Give a verdict for an x86-64 level, a CPU as GCC names it, `native`, or a saved /proc/cpuinfo
    #[arg(short, long, value_name = "CPU", allow_hyphen_values = true, value_parser = cpu)]
    target: Option<Cpu>,
    /// Only list the features that are present
    #[arg(long, conflicts_with = "target")]
    quick: bool,
    /// List the instructions of a width (v256+), a feature (avx512f) or a mnemonic
    #[arg(long, value_name = "CLASS", value_parser = class)]
    sites: Option<Class>,
    /// List every function that uses a feature
    #[arg(long)]
    functions: bool,
    /// Judge each file alone, without the libraries that it needs
    #[arg(long)]
    no_libraries: bool,
    /// The syntax of instructions
    #[arg(long, value_enum, default_value_t)]
    syntax: Syntax,
    #[command(flatten)]
    destination: Destination,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let mut inputs: Vec<_> = arguments.paths.iter().flat_map(|path| Input::expand(path)).collect();
    for target in find_targets(&arguments.pid)? {
        inputs.extend(process_inputs(target.pid)?);
    }
    let mut out = arguments.destination.open(false)?;
    let follow_libraries = arguments.target.is_some() && !arguments.no_libraries;
    let request = Request {
        target: arguments.target,
        quick: arguments.quick,
        sites: arguments.sites,
        syntax: arguments.syntax,
        functions: arguments.functions || !arguments.quick,
    };
    let reports = scan(inputs, &request, follow_libraries);
    ensure!(!reports.is_empty(), "there are no ELF files or archives there");
    for (report, error) in reports.iter().filter_map(|report| Some((report, report.error.as_ref()?))) {
        warn(format_args!("{}: {error}", report.path.display()));
    }
    if arguments.destination.is_json() {
        #[derive(serde::Serialize)]
        struct Whole<'a> {
            target: Option<&'a str>,
            files: &'a [crate::scan::FileReport],
        }
        write_line(
            &mut out,
            &Whole { target: request.target.as_ref().map(|target| target.name.as_str()), files: &reports },
        )?;
    } else {
        let (target, most) =
            (request.target.as_ref(), if arguments.functions { usize::MAX } else { SOME_FUNCTIONS });
        let is_brief = reports.iter().filter(|report| !report.is_library).count() > 1
            && !arguments.functions
            && request.sites.is_none();
        for report in reports.iter().filter(|report| report.error.is_none()) {
            // What runs is no news.
            match report.verdict {
                Some(Verdict::Runs) if report.is_library => {}
                Some(Verdict::Runs) if is_brief => write_verdict(&mut out, report, target)?,
                _ => write_file(&mut out, report, target, most)?,
            }
        }
        target
            .filter(|_| is_brief)
            .into_iter()
            .try_for_each(|target| write_totals(&mut out, &reports, target))?;
    }
    out.flush()?;
    let fails = reports.iter().any(|report| report.verdict == Some(Verdict::Fails));
    Ok(ExitCode::from(if fails {
        1
    } else if reports.iter().any(|report| report.error.is_some()) {
        2
    } else {
        0
    }))
}
