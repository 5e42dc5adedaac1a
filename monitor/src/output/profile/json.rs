//! A profile as one JSON object. docs/formats.md describes the fields: add to them, never rename.

use serde_json::{Value, json};
use std::io::{self, Write};

use super::{Look, mix};
use crate::{
    isa::{Features, Printer, instruction_work},
    model::{Chain, Line, Profile, ProfiledFunction, Usage},
    output::json::{Shares, write_line},
};

fn instruction(
    profile: &Profile,
    function: &ProfiledFunction,
    line: &Line,
    look: Look,
    printer: &mut Printer,
) -> Value {
    let (work, source) = (instruction_work(&line.instruction), function.source(line));
    json!({
        "address": format!("{:x}", line.instruction.ip()),
        "text": printer.print(&line.instruction),
        "fraction": profile.fraction(line.weight(look.raw)),
        "raw_fraction": profile.fraction(line.raw),
        "uncertain_fraction": profile.fraction(line.uncertain),
        "width": work.width,
        "heavy": work.heavy,
        "features": Features::of(&line.instruction),
        "file": source.map(|source| &source.file),
        "line": source.map(|source| source.line),
        "inlined": source.and_then(|source| source.inlined.as_ref()),
    })
}

pub fn write(out: &mut dyn Write, profile: &Profile, look: Look) -> io::Result<()> {
    let mut printer = Printer::new(look.syntax);
    let with_usage = |mut fields: Value, usage: &Usage| {
        (fields["fraction"], fields["samples"], fields["share"]) =
            (json!(profile.fraction(usage.sampled_ns())), json!(usage.samples), json!(Shares(usage)));
        fields
    };
    let frame = |&index: &u32| json!({ "object": profile.functions[index as usize].object(), "function": profile.functions[index as usize].name() });
    let chain = |chain: &Chain| json!({ "fraction": profile.fraction(chain.weight), "cut": chain.is_cut, "stack": chain.callers.iter().map(frame).collect::<Value>() });
    let callers: foldhash::HashMap<_, _> = profile.wide_callers().into_iter().collect();
    let function = |(index, function): (u32, &ProfiledFunction)| {
        // Those with only raw samples come last.
        let landed_only = function.hot_lines(!look.raw).into_iter().filter(|line| line.weight(look.raw) == 0);
        let lines = function.hot_lines(look.raw).into_iter().chain(landed_only);
        let fields = json!({
            "function": function.name(),
            "object": function.object(),
            "reason": function.place.reason,
            "kernel": function.is_kernel(),
            "contains": { "widths": function.widths, "features": function.features },
            "misattributed": function.misattributed,
            "instructions": lines.map(|line| instruction(profile, function, &line, look, &mut printer)).collect::<Value>(),
            "wide_callers": callers.get(&index).into_iter().flatten().take(10).map(chain).collect::<Value>(),
        });
        with_usage(fields, &function.usage)
    };
    let [features, mnemonics] = mix(profile).map(|list| {
        list.into_iter().map(|(name, weight)| (name, json!(profile.fraction(weight)))).collect::<Value>()
    });
    let sampling = &profile.sampling;
    let thread = |(thread, usage): &(crate::model::ThreadName, Usage)| {
        with_usage(json!({ "pid": thread.pid, "tid": thread.tid, "name": thread.name }), usage)
    };
    let report = json!({
        "event": sampling.event,
        "rate_hz": sampling.rate_hz,
        "duration_s": sampling.duration_s,
        "samples": profile.usage.samples,
        "lost": sampling.lost,
        "cut_stacks": profile.cut_stacks,
        "counted_fraction": sampling.multiplexed.unwrap_or(1.0),
        "share": Shares(&profile.usage),
        "kernel_share": Shares(&profile.kernel),
        "threads": profile.threads.iter().map(thread).collect::<Value>(),
        "objects": profile.objects.iter().map(|(object, usage)| with_usage(json!({ "object": object }), usage)).collect::<Value>(),
        "functions": (0..).zip(profile.sampled_functions()).map(function).collect::<Value>(),
        "features": features,
        "mnemonics": mnemonics,
    });
    write_line(out, &report)
}
