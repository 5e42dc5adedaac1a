//! One JSON line an interval. docs/formats.md describes the fields: add to them, never rename.

use serde::{Serialize, Serializer};
use std::io::{self, Write};

use super::View;
use crate::{
    host::OwnCost,
    isa::Width,
    model::{Grouping, Health, Row, Snapshot, Usage},
};

/// A share for each width, or null without samples.
pub struct Shares<'a>(pub &'a Usage);

impl Serialize for Shares<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.sampled_ns() == 0 {
            return serializer.serialize_none();
        }
        serializer.collect_map(Width::ALL.map(|width| (width, self.0.share(width))))
    }
}

#[derive(Serialize)]
struct Line<'a> {
    time: f64,
    host: &'a str,
    interval_s: f64,
    cpu_model: &'a str,
    sampler: &'a str,
    rate_hz: u32,
    lost: u64,
    health: &'a Health,
    limits: &'a [String],
    own: OwnCost,
    system: Figures<'a>,
    processes: Vec<Process<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    groups: Option<Vec<Group<'a>>>,
}

#[derive(Serialize)]
struct Figures<'a> {
    cpu_s: f64,
    samples: u64,
    share: Shares<'a>,
}

#[derive(Serialize)]
struct Hot<'a> {
    object: Option<&'a str>,
    function: Option<&'a str>,
    width: Width,
    fraction: Option<f64>,
}

#[derive(Serialize)]
struct Process<'a> {
    pid: u32,
    name: &'a str,
    uid: u32,
    user: Option<&'a str>,
    cgroup: Option<&'a str>,
    exited: bool,
    #[serde(flatten)]
    figures: Figures<'a>,
    hot: Option<Hot<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    threads: Option<Vec<Thread<'a>>>,
}

#[derive(Serialize)]
struct Thread<'a> {
    tid: u32,
    name: &'a str,
    #[serde(flatten)]
    figures: Figures<'a>,
    hot: Option<Hot<'a>>,
}

#[derive(Serialize)]
struct Group<'a> {
    key: &'a str,
    processes: u32,
    #[serde(flatten)]
    figures: Figures<'a>,
    hot: Option<Hot<'a>>,
}

fn figures(usage: &Usage) -> Figures<'_> {
    Figures { cpu_s: usage.cpu_s(), samples: usage.samples, share: Shares(usage) }
}

fn hot<'a>(row: &'a Row) -> Option<Hot<'a>> {
    row.hot.as_deref().map(|hot| Hot {
        object: hot.object.as_deref(),
        function: hot.function.as_deref(),
        width: hot.width,
        fraction: row.usage.fraction(hot.weight_ns),
    })
}

fn process<'a>(row: &'a Row, threads: Option<&'a [Row]>) -> Process<'a> {
    let thread = |row: &'a Row| Thread {
        tid: row.number,
        name: &row.name,
        figures: figures(&row.usage),
        hot: hot(row),
    };
    Process {
        pid: row.process.pid,
        name: &row.name,
        uid: row.process.uid,
        user: row.process.user.as_deref(),
        cgroup: row.process.cgroup.as_deref(),
        exited: row.process.exited,
        figures: figures(&row.usage),
        hot: hot(row),
        threads: threads.map(|threads| threads.iter().map(thread).collect()),
    }
}

fn group<'a>(row: &'a Row) -> Group<'a> {
    Group { key: &row.name, processes: row.number, figures: figures(&row.usage), hot: hot(row) }
}

pub fn write(out: &mut dyn Write, snapshot: &Snapshot, view: View) -> io::Result<()> {
    let processes = view.by(Grouping::Process).rows(&snapshot.processes);
    let threads: Vec<_> = processes
        .iter()
        .map(|row| (view.grouping == Grouping::Thread).then(|| view.rows([row.process])))
        .collect();
    let groups = view.grouping.joins_processes().then(|| view.rows(&snapshot.processes));
    let machine = &snapshot.machine;
    let line = Line {
        time: snapshot.time,
        host: &machine.host,
        interval_s: snapshot.interval_s,
        cpu_model: &machine.cpu_model,
        sampler: &machine.sampler,
        rate_hz: machine.rate_hz,
        lost: snapshot.health.lost(),
        health: &snapshot.health,
        limits: &machine.limits,
        own: snapshot.own,
        system: figures(&snapshot.system),
        processes: processes
            .iter()
            .zip(&threads)
            .map(|(row, threads)| process(row, threads.as_deref()))
            .collect(),
        groups: groups.as_ref().map(|groups| groups.iter().map(group).collect()),
    };
    write_line(out, &line)
}

pub fn write_line(out: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    writeln!(out)
}
