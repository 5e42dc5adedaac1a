//! `simdtop trap`: each site of a class of instructions, the first time that it runs.

use anyhow::Result;
use std::{io::Write, path::PathBuf, process::ExitCode};

use super::{
    common::{Format, JSON_LINES, class, open_report, warn, warn_of_missing_features},
    subject::Subject,
};
use crate::{
    isa::Syntax,
    output::{catches::Catches, json::write_line},
    translate::{Next, Settings, Tracer},
    trap::{Catch, Kind, Launched, Libraries, Wanted},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A width (v512, v256+), a feature (avx512f), a mnemonic, beyond:CPU, or dirty-upper
    #[arg(value_name = "CLASS", value_parser = kind)]
    kind: Kind,
    #[command(flatten)]
    subject: Subject,
    /// Leave out these libraries: a name (libc), a glob, a folder, or `generated`
    #[arg(long, value_name = "GLOB", value_delimiter = ',')]
    exclude: Vec<Libraries>,
    /// Report only these libraries
    #[arg(long, value_name = "GLOB", value_delimiter = ',')]
    only: Vec<Libraries>,
    /// End at the first hit; a command that was started is killed
    #[arg(long)]
    first: bool,
    /// Leave the command stopped at the first hit, ready for gdb
    #[arg(long, conflicts_with = "pid")]
    stop: bool,
    /// Exit 1 if there was a hit
    #[arg(long)]
    fail: bool,
    /// The syntax of instructions
    #[arg(long, value_enum, default_value_t)]
    syntax: Syntax,
    /// Print a line of JSON for each site
    #[arg(long)]
    json: bool,
    /// Write to this file; .json and .jsonl choose the format [default: stdout, or stderr with a command]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn kind(text: &str) -> Result<Kind> {
    match text.trim().to_lowercase().replace('_', "-").as_str() {
        "dirty-upper" | "dirty-uppers" => Ok(Kind::DirtyUpper),
        _ => class(text).map(Kind::Class),
    }
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { kind, subject, exclude, only, syntax, .. } = arguments;
    let targets = subject.targets()?;
    anyhow::ensure!(targets.is_empty(), "give a command after --");
    let is_json =
        Format::choose(arguments.json, false, arguments.output.as_deref(), JSON_LINES) == Format::Json;
    let (mut out, mut catches) =
        (open_report(arguments.output.as_deref(), subject.launches())?, Catches::default());
    let mut sink = |new: &[Catch]| {
        for catch in new {
            if is_json {
                write_line(&mut out, catch).map(|()| _ = catches.add(catch))
            } else {
                catches.write(&mut out, catch)
            }?;
        }
        if new.is_empty() { Ok(()) } else { out.flush() }
    };
    let pose_as = if let Kind::Class(class) = &kind { class.cpu().cloned() } else { None };
    pose_as.iter().for_each(warn_of_missing_features);
    let settings = Settings {
        counts: false,
        dirty_uppers: matches!(kind, Kind::DirtyUpper),
        pose_as,
        duration: subject.duration,
    };
    let after_hit = if arguments.stop {
        Next::Stop
    } else if arguments.first {
        Next::Kill
    } else {
        Next::GoOn
    };
    let mut tracer = Tracer::launch(&subject.command, settings)?;
    let mut launched =
        Launched::new(Wanted { kind: kind.clone(), only, exclude }, after_hit, syntax, &mut sink);
    tracer.follow(&mut launched)?;
    launched.flush()?;
    if !is_json {
        catches.write_summary(&mut out, kind.name())?;
    }
    out.flush()?;
    let gaps = tracer.gaps();
    gaps.iter().for_each(|gap| warn(&format!("some sites may be missing: {gap}")));
    tracer
        .left_stopped
        .iter()
        .for_each(|pid| warn(&format!("process {pid} is stopped there: gdb -p {pid}, or kill -CONT {pid}")));
    let status = tracer.finish();
    // With --fail, success must mean that there is no such site.
    Ok(ExitCode::from(match arguments.fail {
        true if catches.total() > 0 => 1,
        true if !gaps.is_empty() && status == 0 => 2,
        _ => status,
    }))
}
