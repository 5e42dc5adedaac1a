//! History's rows for other tools: CSV, JSON lines and Parquet.

use anyhow::{Context, Result};
use parquet::{
    basic::Compression,
    data_type::{ByteArray, ByteArrayType, Int64Type},
    file::{properties::WriterProperties, writer::SerializedFileWriter},
};
use rusqlite::types::ValueRef;
use std::{fs, io::Write, path::Path, sync::Arc};

use super::csv::inert;
use crate::history::{Day, DayFile, Period};

const ROW_GROUP: usize = 65_536;

fn text<'a>(value: &ValueRef<'a>) -> Option<std::borrow::Cow<'a, str>> {
    if let ValueRef::Text(bytes) = value { Some(String::from_utf8_lossy(bytes)) } else { None }
}

fn write_csv_line(out: &mut dyn Write, fields: impl Iterator<Item = String>) -> Result<()> {
    let mut line = csv::WriterBuilder::new().buffer_capacity(512).from_writer(Vec::new());
    line.write_record(fields)?;
    line.flush()?;
    Ok(out.write_all(line.get_ref())?)
}

pub fn csv_header(out: &mut dyn Write) -> Result<()> {
    write_csv_line(out, Day::export_columns().map(|(name, _)| name.into()))
}

pub fn csv(out: &mut dyn Write, day: &Day, period: &Period) -> Result<()> {
    let field = |value: &ValueRef| {
        text(value)
            .map(|text| inert(&text))
            .or(value.as_i64().ok().map(|number| number.to_string()))
            .unwrap_or_default()
    };
    day.export(period, |values| write_csv_line(out, values.iter().map(field)))
}

pub fn json_lines(out: &mut dyn Write, day: &Day, period: &Period) -> Result<()> {
    use serde::Serializer;
    #[derive(serde::Serialize)]
    #[serde(untagged)]
    enum Field<'a> {
        Text(std::borrow::Cow<'a, str>),
        Number(Option<i64>),
    }
    let mut line = Vec::new();
    day.export(period, |values| {
        let fields =
            values.iter().map(|value| text(value).map_or(Field::Number(value.as_i64().ok()), Field::Text));
        line.clear();
        serde_json::Serializer::new(&mut line)
            .collect_map(Day::export_columns().map(|(name, _)| name).zip(fields))?;
        line.push(b'\n');
        Ok(out.write_all(&line)?)
    })
}

#[derive(Default)]
struct Column {
    numbers: Vec<i64>,
    texts: Vec<ByteArray>,
    /// 1 for each row with a value, and 0 for each null.
    present: Vec<i16>,
}

/// Writes `host=HOST/day=DATE/activity.parquet` under a folder. The host and day are only in the path, as engines expect.
pub fn parquet(folder: &Path, file: &DayFile, day: &Day, period: &Period) -> Result<()> {
    let folder = folder.join(format!("host={}/day={}", file.host, file.date()));
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let kinds: Vec<_> = Day::export_columns().skip(1).collect();
    let fields: String = kinds
        .iter()
        .map(|(name, is_text)| {
            if *is_text {
                format!("optional binary {name} (STRING);")
            } else {
                format!("optional int64 {name};")
            }
        })
        .collect();
    let schema = parquet::schema::parser::parse_message_type(&format!("message activity {{ {fields} }}"))?;
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    // Renamed once whole, so that an engine never reads half a file.
    let partial = folder.join(".activity.partial");
    let created =
        fs::File::create(&partial).with_context(|| format!("cannot write {}", partial.display()))?;
    let mut writer = SerializedFileWriter::new(created, Arc::new(schema), Arc::new(properties))?;

    let mut flush = |columns: &mut [Column]| {
        let mut group = writer.next_row_group()?;
        for (Column { numbers, texts, present }, (_, is_text)) in
            columns.iter_mut().map(std::mem::take).zip(&kinds)
        {
            let mut column = group.next_column()?.context("a column is missing")?;
            match is_text {
                true => column.typed::<ByteArrayType>().write_batch(&texts, Some(&present), None),
                false => column.typed::<Int64Type>().write_batch(&numbers, Some(&present), None),
            }?;
            column.close()?;
        }
        anyhow::Ok(group.close().map(drop)?)
    };
    let mut columns: Vec<Column> = kinds.iter().map(|_| Column::default()).collect();
    let rows = day.export(period, |values| {
        for ((column, value), (_, is_text)) in columns.iter_mut().zip(&values[1..]).zip(&kinds) {
            let before = column.numbers.len() + column.texts.len();
            column.texts.extend(text(value).filter(|_| *is_text).map(|text| ByteArray::from(&*text)));
            column.numbers.extend(value.as_i64().ok().filter(|_| !is_text));
            column.present.push((column.numbers.len() + column.texts.len() - before) as i16);
        }
        if columns[0].present.len() < ROW_GROUP { Ok(()) } else { flush(&mut columns) }
    });
    let result = rows.and_then(|()| flush(&mut columns)).and_then(|()| Ok(writer.close()?));
    result.inspect_err(|_| drop(fs::remove_file(&partial)))?;
    Ok(fs::rename(partial, folder.join("activity.parquet"))?)
}
