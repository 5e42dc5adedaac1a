//! A profile in pprof's format: gzipped protocol buffers. The tags are those of its profile.proto.

use flate2::{Compression, write::GzEncoder};
use prost::Message;
use std::io::{self, Write};

use super::frame_name;
use crate::model;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "10")]
    duration_ns: i64,
}

#[derive(Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    name: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    /// Innermost first.
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
    #[prost(message, repeated, tag = "3")]
    labels: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(int64, tag = "1")]
    key: i64,
    #[prost(int64, tag = "2")]
    text: i64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "5")]
    file: i64,
    /// Keeps pprof from looking for the file.
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
}

pub fn write(out: &mut dyn Write, profile: &model::Profile) -> io::Result<()> {
    let mut strings = model::Numbered::default();
    let mut string = |text: &str| i64::from(strings.number(text.to_owned(), || text.to_owned()));
    string("");
    let mut message =
        Profile { duration_ns: (profile.sampling.duration_s * 1e9) as i64, ..Profile::default() };
    let weight = if profile.sampling.is_time {
        ("cpu", "nanoseconds")
    } else {
        (profile.sampling.event.as_str(), "count")
    };
    message.sample_types = [("samples", "count"), weight]
        .map(|(name, unit)| ValueType { name: string(name), unit: string(unit) })
        .into();

    // IDs count from 1. The one after the functions' is the frame that marks a cut.
    let mut mappings = model::Numbered::default();
    let frames = profile
        .functions
        .iter()
        .map(|function| (frame_name(function), function.object()))
        .chain([("[cut]".into(), None)]);
    for (id, (name, object)) in (1..).zip(frames) {
        let mapping = object.map_or(0, |object| u64::from(mappings.number(object, || string(object))) + 1);
        message.functions.push(Function { id, name: string(&name) });
        message.locations.push(Location { id, mapping, lines: vec![Line { function: id }] });
    }
    message.mappings =
        (1..).zip(mappings.values).map(|(id, file)| Mapping { id, file, has_functions: true }).collect();
    let cut = message.functions.len() as u64;
    for stack in &profile.stacks {
        message.samples.push(Sample {
            locations: stack
                .functions
                .iter()
                .rev()
                .map(|&function| u64::from(function) + 1)
                .chain(stack.is_cut.then_some(cut))
                .collect(),
            values: vec![stack.samples as i64, stack.weight as i64],
            labels: [("width", stack.width.name()), ("process", &stack.process)]
                .map(|(key, text)| Label { key: string(key), text: string(text) })
                .into(),
        });
    }
    message.strings = strings.values;
    let mut zipped = GzEncoder::new(out, Compression::fast());
    zipped.write_all(&message.encode_to_vec())?;
    zipped.finish().map(drop)
}
