//! The metrics in a real Prometheus, and the Parquet files in DuckDB.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use simdtop_tests::*;
use std::{fs, net::TcpListener, process::Stdio};

use crate::{
    history::{ask, http_get, metrics_address, recorder},
    profile::number,
};

tests![prometheus_answers_the_rules_and_the_dashboard, duckdb_runs_the_documented_queries];

fn prometheus_answers_the_rules_and_the_dashboard() -> Result<()> {
    need_avx2()?;
    need_program("prometheus")?;
    let folders = [tempfile::tempdir()?, tempfile::tempdir()?];
    let _targets = [
        workload("mix --seconds 60 v256_divide").start()?,
        workload("narrow-after v256_without_vzeroupper --nap").start()?,
    ];
    let _recorders = [
        recorder(folders[0].path(), "--listen 0 --host a")?,
        recorder(folders[1].path(), "--listen :0 --host b --stand-in-counters")?,
    ];
    let addresses = [metrics_address(folders[0].path())?, metrics_address(folders[1].path())?];
    let (rules, folder) = (source("packaging/alerts.yaml"), folders[0].path());
    let settings = format!(
        "global: {{scrape_interval: 1s, evaluation_interval: 1s}}\nrule_files: [{rules:?}]\nscrape_configs: [{{job_name: simdtop, static_configs: [{{targets: {addresses:?}}}]}}]\n"
    );
    fs::write(folder.join("prometheus.yml"), settings)?;
    fs::write(folder.join("metrics"), http_get(&addresses[1], "/metrics")?)?;
    shell("promtool check config prometheus.yml && promtool check metrics < metrics")
        .current_dir(folder)
        .text()?;

    let server = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let flags =
        format!("--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address={server}");
    let _prometheus = command("prometheus", &flags).current_dir(folder).stderr(Stdio::null()).start()?;
    let api = |path: &str| {
        anyhow::Ok(serde_json::from_str::<Value>(&http_get(&server, &format!("/api/v1/{path}"))?)?)
    };
    let has_answer = |query: &str| {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        eventually(query, || {
            Ok(api(&format!("query?query={encoded}"))
                .ok()
                .filter(|answer| !answer["data"]["result"][0].is_null()))
        })
    };
    has_answer(r#"count(rate(simdtop_cpu_seconds_total{program="workload",width="v256"}[1m]) > 0.3) == 2"#)?;
    let dashboard: Value = serde_json::from_slice(&fs::read(source("packaging/dashboard.json"))?)?;
    for panel in dashboard["panels"].as_array().context("no panels")? {
        let query = panel["targets"][0]["expr"]
            .as_str()
            .context("no query")?
            .replace("$instance", ".*")
            .replace("$__rate_interval", "1m");
        // With every core running wide code, there is no scalar clock to compare with.
        has_answer(&if query.contains("slowed") { format!("{query} or vector(0)") } else { query })?;
    }
    let all_rules = || {
        api("rules")
            .map(|answer| answer["data"]["groups"][0]["rules"].as_array().cloned().unwrap_or_default())
    };
    let is_pending = |rule: &Value| rule["name"] == "SimdtopIsDown" && rule["health"] == "ok";
    let rules =
        eventually("the rules", || Ok(Some(all_rules()?).filter(|rules| rules.iter().any(is_pending))))?;
    ensure!(rules.len() == 6 && rules.iter().all(|rule| rule["health"] == "ok"), "{rules:?}");
    Ok(())
}

fn duckdb_runs_the_documented_queries() -> Result<()> {
    need_avx2()?;
    need(command("python3", "-c").arg("import duckdb").text().is_ok(), "duckdb is not installed")?;
    let folder = tempfile::tempdir()?;
    for host in ["a", "b"] {
        let mut recording = recorder(folder.path(), &format!("--host {host} --duration 1.5"))?;
        workload("mix --seconds 0.6 v256_divide").text()?;
        while recording.line().is_ok() {}
        recording.child.wait()?;
    }
    ask(folder.path(), "export --parquet -o export").text()?;
    let run = |sql: &str| {
        command("python3", "-c").arg("import duckdb, json, sys; print(json.dumps(duckdb.sql(sys.argv[1]).fetchall(), default=str))").arg(sql).current_dir(&folder).json()
    };
    let manual = fs::read_to_string(source("docs/history.md"))?;
    let query = manual
        .split("```sql\n-- DuckDB\n")
        .nth(1)
        .and_then(|rest| rest.split("```").next())
        .context("the manual has no DuckDB query")?;
    let rows = run(&query.replace("v512", "v256"))?;
    let ours: Vec<_> = rows.as_array().into_iter().flatten().filter(|row| row[0] == "workload").collect();
    let report = ask(folder.path(), "report --json").json()?;
    let expected_s = number(&report["rows"][0]["share"]["v256"]) * number(&report["rows"][0]["cpu_s"]);
    ensure!(
        ours.len() == 2
            && (ours.iter().map(|row| number(&row[4])).sum::<f64>() / expected_s - 1.0).abs() < 0.05,
        "{rows}"
    );
    Ok(())
}
