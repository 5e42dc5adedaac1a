//! What users stored with a release still opens. The files in tests/stored never change.

use anyhow::{Result, ensure};
use serde_json::json;
use simdtop_tests::*;

use crate::history::ask;

tests![history_of_version_1, a_mix_of_version_1];

fn history_of_version_1() -> Result<()> {
    let scratch = Scratch::with("mkdir history")?;
    rusqlite::Connection::open(scratch.path("history/simdtop-alpha-2027-01-02.sqlite"))?
        .execute_batch(&std::fs::read_to_string(source("tests/stored/history-1.sql"))?)?;
    let folder = scratch.path("");
    let report = ask(&folder, "report --json --by unit").json()?;
    let row = &report["rows"][0];
    ensure!(
        json!([row["key"], row["cpu_s"], row["samples"], row["hot"]["function"], row["license"]])
            == json!(["demo.service", 1.994, 996, "v256_divide", null]),
        "{report}"
    );
    let (exported, replayed) =
        (ask(&folder, "export --json").json_lines()?, ask(&folder, "replay --json").json_lines()?);
    ensure!(
        exported.iter().map(|row| &row["v256_ms"]).eq([752, 749].map(|ms| json!(ms)).iter()),
        "{exported:?}"
    );
    ensure!(replayed.len() == 2 && replayed[1]["processes"][0]["share"]["v256"] == 0.749, "{replayed:?}");
    Ok(())
}

fn a_mix_of_version_1() -> Result<()> {
    let saved = source("tests/stored/mix-1.json");
    let compared = simdtop("mix --json --compare").args([&saved, &saved]).json()?;
    ensure!(compared["exact"] == true && compared["changes"][0]["before"] == 14_046, "{compared}");
    Ok(())
}
