//! `simdtop doctor`: which evidence this machine offers, and why not the rest.

use anyhow::Result;
use std::{io::Write, process::ExitCode, time::Duration};

use super::{
    destination::Destination,
    self_test::{self, Check, Outcome},
    watch::Watch,
};
use crate::{
    capture::{Counters, Plan},
    host::{
        self, CgroupVersion,
        cpu::CpuSet,
        models::{Downclocking, Model},
    },
    model::Source,
    output::words::wrap,
    pipeline,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Run known scalar, 256-bit and 512-bit code for a few seconds, and check that each source responds
    #[arg(long)]
    self_test: bool,
    #[command(flatten)]
    destination: Destination,
}

#[derive(serde::Serialize)]
struct Report {
    cpu_model: String,
    microarchitecture: &'static str,
    kernel: String,
    downclocking: Downclocking,
    sources: Vec<Source>,
    self_test: Option<Vec<Check>>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let mut out = arguments.destination.open(&[], false)?;
    let words = |error: &anyhow::Error| format!("{error:#}");
    let kernel = host::kernel_types(&CgroupVersion::Two);
    let watchable = CpuSet::online()?.without(&CpuSet::isolated());
    let plan = Plan::make(kernel.as_ref().ok(), Counters::Real, &watchable);
    let options = Watch::default().options(Duration::from_millis(250), None);
    let pipeline = options.and_then(pipeline::start);
    let mut sources = vec![
        Source::new(
            "privileges",
            host::access::check()
                .map(|()| "CAP_BPF and CAP_PERFMON are held".into())
                .map_err(|error| words(&error)),
        ),
        Source::new("btf", kernel.as_ref().map(|_| "the kernel describes its types".into()).map_err(words)),
        Source::new(
            "width_share",
            pipeline.as_ref().map(|_| format!("sampled by {}", plan.sampler_name(false))).map_err(words),
        ),
    ];
    if sources[..2].iter().any(|source| !source.available) {
        sources[2].reason = "it needs privileges and BTF: see above".into();
    }
    sources.extend(plan.sources.into_iter().map(|source| match source.available && pipeline.is_err() {
        true => Source::new(
            source.name,
            Err("this machine has it, but it needs the width share to work first".into()),
        ),
        false => source,
    }));
    let works = pipeline.is_ok();
    let self_test = pipeline.ok().filter(|_| arguments.self_test).map(self_test::run).transpose()?;
    let failed = self_test.iter().flatten().any(|check| check.outcome == Outcome::Failed);
    let model = Model::of_this_cpu();
    let report = Report {
        cpu_model: host::cpu::model_name(),
        microarchitecture: model.name,
        kernel: host::kernel_release(),
        downclocking: model.downclocking,
        sources,
        self_test,
    };
    out.give(&report, |out| write_text(out, &report))?;
    Ok(ExitCode::from(u8::from(!works || failed)))
}

fn write_text(out: &mut dyn Write, report: &Report) -> std::io::Result<()> {
    writeln!(out, "{} ({}), Linux {}", report.cpu_model, report.microarchitecture, report.kernel)?;
    writeln!(out, "{}\n", wrap(report.downclocking.sentence(), 80).join("\n"))?;
    for source in &report.sources {
        let reason = wrap(&source.reason, 58)
            .iter()
            .map(|line| line.trim())
            .collect::<Vec<_>>()
            .join(&format!("\n{:22}", ""));
        writeln!(
            out,
            "{:<17} {:<3} {reason}",
            source.name.replace('_', " "),
            if source.available { "yes" } else { "no" }
        )?;
    }
    if let Some(checks) = &report.self_test {
        writeln!(out, "\nSelf-test")?;
        for check in checks {
            let outcome = format!("{:?}", check.outcome).to_lowercase();
            writeln!(
                out,
                "{outcome:<8}{:<14}{:<17}{}",
                check.code,
                check.source.replace('_', " "),
                check.detail
            )?;
        }
    }
    Ok(())
}
