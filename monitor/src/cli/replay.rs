//! `simdtop replay`: the live view, on history.

use anyhow::{Result, ensure};
use std::process::ExitCode;

use super::{past::Past, presentation::Presentation};
use crate::{
    pipeline::{self, Timeline},
    ui,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    presentation: Presentation,
    #[command(flatten)]
    past: Past,
}

pub fn run(Arguments { presentation, past }: Arguments) -> Result<ExitCode> {
    let shelf = past.shelf()?;
    let hosts = shelf.hosts();
    ensure!(
        hosts.len() == 1,
        "there is history of {} hosts: choose one with --host, such as {}",
        hosts.len(),
        hosts[..hosts.len().min(5)].join(" or ")
    );
    let timeline = Timeline::new(shelf.files, &past.period()?, |error| past.complain(error))?;
    if presentation.is_on_screen() {
        pipeline::runtime()?.block_on(ui::run(
            timeline.start(past.since.is_some())?,
            presentation.view(),
            ui::Source::History,
        ))?;
    } else {
        timeline.for_each(presentation.printer()?, |error| past.complain(error))?;
    }
    Ok(past.status())
}
