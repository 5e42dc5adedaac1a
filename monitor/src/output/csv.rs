//! CSV: a line for each row of each interval. An unknown value is an empty field.

use std::io::{self, Write};

use super::{View, words::printable};
use crate::{
    isa::Width,
    model::{Grouping, Row, RowId, Snapshot},
};

/// A name as a field that no spreadsheet takes for a formula.
pub fn inert(name: &str) -> String {
    let name = printable(name);
    if name.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{name}") } else { name.into_owned() }
}

pub fn decimal(value: Option<f64>) -> String {
    value.map(|value| format!("{value:.6}")).unwrap_or_default()
}

type Field = (&'static str, Box<dyn Fn(&Snapshot, &Row) -> String>);

fn fields(grouping: Grouping) -> Vec<Field> {
    fn field(name: &'static str, value: impl Fn(&Snapshot, &Row) -> String + 'static) -> Field {
        (name, Box::new(value))
    }
    let optional = |name: Option<&str>| name.map(inert).unwrap_or_default();
    let mut fields = vec![
        field("time", |snapshot, _| format!("{:.3}", snapshot.time)),
        field("host", |snapshot, _| inert(&snapshot.machine.host)),
        field("interval_s", |snapshot, _| decimal(Some(snapshot.interval_s))),
        field("sampler", |snapshot, _| snapshot.machine.sampler.clone()),
        field("lost", |snapshot, _| snapshot.health.lost().to_string()),
    ];
    if grouping.joins_processes() {
        fields.extend([
            field("key", |_, row| inert(&row.name)),
            field("processes", |_, row| row.number.to_string()),
        ]);
    } else {
        fields.extend([
            field("pid", |_, row| row.process.pid.to_string()),
            field(
                "tid",
                |_, row| if let RowId::Thread(_, tid) = row.id { tid.to_string() } else { String::new() },
            ),
            field("name", |_, row| inert(&row.name)),
            field("user", |_, row| inert(&row.process.user_name())),
            field("cgroup", move |_, row| optional(row.process.cgroup.as_deref())),
        ]);
        fields.retain(|(name, _)| *name != "tid" || grouping == Grouping::Thread);
    }
    fields.push(field("cpu_s", |_, row| decimal(Some(row.usage.cpu_s()))));
    fields.push(field("samples", |_, row| row.usage.samples.to_string()));
    fields.extend(Width::ALL.map(|width| field(width.name(), move |_, row| decimal(row.usage.share(width)))));
    fields.push(field("hot_object", move |_, row| {
        optional(row.hot.as_ref().and_then(|hot| hot.object.as_deref()))
    }));
    fields.push(field("hot_function", move |_, row| {
        optional(row.hot.as_ref().and_then(|hot| hot.function.as_deref()))
    }));
    fields
}

pub fn write(out: &mut dyn Write, snapshot: &Snapshot, view: View, with_header: bool) -> io::Result<()> {
    let fields = fields(view.grouping);
    // Through memory, because the csv crate would hide the kind of a write error, such as a closed pipe.
    let mut lines = csv::Writer::from_writer(Vec::new());
    if with_header {
        lines.write_record(fields.iter().map(|(name, _)| name))?;
    }
    for row in view.rows(&snapshot.processes) {
        lines.write_record(fields.iter().map(|(_, value)| value(snapshot, &row)))?;
    }
    lines.flush()?;
    out.write_all(lines.get_ref())
}
