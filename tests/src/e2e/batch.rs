//! Output for scripts, selection, privileges and errors.

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use simdtop_tests::*;
use std::{ffi::OsStr, os::unix::ffi::OsStrExt, os::unix::process::CommandExt, path::Path, time::Duration};

tests![
    json_has_the_documented_fields,
    text_is_the_default_on_a_pipe_and_ends_quietly,
    hostile_names_stay_text,
    a_sleeping_target_has_no_share_and_its_exit_ends_the_run,
    selects_by_user,
    selects_by_cgroup,
    bad_arguments_name_the_cause,
    without_privileges_there_is_one_message,
    two_capabilities_are_enough,
    without_btf_there_is_one_message,
    a_full_ring_is_counted,
    an_unwatched_cpu_is_shown,
];

const NOBODY: u32 = 65534;

fn json_has_the_documented_fields() -> Result<()> {
    need_avx2()?;
    let target = workload("mix --seconds 20 v256_divide").start()?;
    let lines = simdtop("--json -d 0.3 -n 2 -F 1000 --by program").json_lines()?;
    ensure!(lines.len() == 2);
    let (line, row) = (&lines[1], &lines[1]["processes"][0]);
    ensure!(
        line["rate_hz"] == 997
            && line["lost"] == 0
            && line["host"].is_string()
            && line["sampler"].is_string(),
        "{line}"
    );
    let now = std::time::UNIX_EPOCH.elapsed()?.as_secs_f64();
    ensure!(
        line["time"].as_f64().is_some_and(|time| (now - time).abs() < 60.0) && line["interval_s"].is_f64(),
        "{line}"
    );
    ensure!(row["pid"] == target.pid() && row["user"] == "root", "the wide process is not first: {line}");
    let shares = row["share"].as_object().context("no share")?;
    ensure!(
        shares.len() == 7
            && (shares.values().filter_map(|share| share.as_f64()).sum::<f64>() - 1.0).abs() < 1e-9,
        "{row}"
    );
    ensure!(
        line["groups"][0]["key"] == "workload" && line["groups"][0]["hot"]["function"] == "v256_divide",
        "{line}"
    );
    Ok(())
}

fn text_is_the_default_on_a_pipe_and_ends_quietly() -> Result<()> {
    for (format, expected) in [("", "CPU%"), ("--json", "processes"), ("--csv", "cpu_s")] {
        let text = shell(&format!(
            "{{ {{ $simdtop -d 0.05 {format} 2>&3; echo \"status $?\" >&3; }} | head -n 12; }} 3>&1"
        ))
        .text()?;
        ensure!(
            text.contains(expected)
                && text.ends_with("status 0\n")
                && !text.contains(['\x1b'])
                && !text.contains("simdtop:"),
            "{text}"
        );
    }
    Ok(())
}

fn hostile_names_stay_text() -> Result<()> {
    let target = workload("named").arg(OsStr::from_bytes(b"=1+1,\"\x1b[2J\n\xff")).start()?;
    eventually("the name", || {
        Ok(std::fs::read(format!("/proc/{}/comm", target.pid()))?.starts_with(b"=").then_some(()))
    })?;
    let run = |format: &str| simdtop(&format!("{format} -n 1 -d 0.2 -p {}", target.pid())).text();
    ensure!(run("-b")?.contains("=1+1,\"?[2J?\u{fffd}"));
    let json: serde_json::Value = serde_json::from_str(&run("--json")?)?;
    ensure!(json["processes"][0]["name"] == "=1+1,\"\x1b[2J\n\u{fffd}", "{json}");
    let text = run("--csv")?;
    let records: Vec<_> =
        csv::Reader::from_reader(text.as_bytes()).into_records().collect::<Result<_, _>>()?;
    ensure!(records.len() == 1 && records[0].iter().any(|field| field == "'=1+1,\"?[2J?\u{fffd}"), "{text}");
    Ok(())
}

fn a_sleeping_target_has_no_share_and_its_exit_ends_the_run() -> Result<()> {
    let target = command("sleep", "1.5").start()?;
    let lines = simdtop(&format!("--json -d 0.3 -p {}", target.pid())).json_lines()?;
    let row = &lines[1]["processes"][0];
    ensure!(
        row["name"] == "sleep" && row["cpu_s"] == 0.0 && row["share"].is_null() && row["hot"].is_null(),
        "{row}"
    );
    Ok(())
}

fn selects_by_user() -> Result<()> {
    let _other = workload("named other").start()?;
    let target = shell("while :; do :; done").uid(NOBODY).current_dir("/").start()?;
    let lines = simdtop(&format!("--json -n 1 -d 0.3 -u {NOBODY}")).json_lines()?;
    ensure!(
        Total::processes(&lines).all(|row| row["uid"] == NOBODY)
            && Total::of_pid(&lines, target.pid()).samples > 0.0
    );
    Ok(())
}

fn selects_by_cgroup() -> Result<()> {
    let trees = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/freezer"].map(Path::new);
    let writable = trees
        .iter()
        .filter(|tree| tree.join("cgroup.procs").exists())
        .filter_map(|tree| tempfile::tempdir_in(tree).ok());
    let outers: Vec<_> = writable.map(tempfile::TempDir::keep).collect();
    need(!outers.is_empty(), "no cgroup can be created")?;
    let _other = workload("named other").start()?;
    let check = |outer: &Path| {
        std::fs::create_dir(outer.join("inner"))?;
        let target = workload("named member").start()?;
        std::fs::write(outer.join("inner/cgroup.procs"), target.pid().to_string())?;
        let line = simdtop("--json -n 1 -d 0.3 --cgroup").arg(outer).json()?;
        let rows = line["processes"].as_array().context("no rows")?;
        ensure!(
            rows.len() == 1 && rows[0]["cgroup"].as_str().is_some_and(|path| path.ends_with("/inner")),
            "{outer:?}: {line}"
        );
        Ok(())
    };
    let results: Vec<_> = outers.iter().map(|outer| check(outer)).collect();
    for outer in outers {
        std::fs::remove_dir(outer.join("inner")).and_then(|()| std::fs::remove_dir(outer))?;
    }
    results.into_iter().collect()
}

fn bad_arguments_name_the_cause() -> Result<()> {
    for (arguments, cause) in [
        ("-p 4194999", "no process has PID 4194999"),
        ("-p nginx", "pgrep nginx"),
        ("-u no-such-user", "no such user"),
        ("--cgroup /no/such", "no cgroup '/no/such'"),
        ("-d 0,5", "decimal point"),
        ("-F 0", "1..=25000"),
        ("--cpus 8000", "this machine has CPUs"),
        ("-n 1 -o /no/such/file", "cannot write /no/such/file"),
        ("-n 1 -d 0.05 -o /dev/full", "No space left"),
    ] {
        let message = simdtop(arguments).fails_with(2)?;
        ensure!(message.contains(cause), "{arguments}: {message}");
    }
    Ok(())
}

/// As another user, from a folder that this user can reach.
pub fn as_nobody(capabilities: &str, arguments: &str) -> Result<(tempfile::TempDir, std::process::Command)> {
    need_program("setpriv")?;
    let folder = tempfile::Builder::new()
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .tempdir()?;
    std::fs::copy(built("simdtop"), folder.path().join("simdtop"))?;
    let flags = format!(
        "--reuid {NOBODY} --regid {NOBODY} --clear-groups --inh-caps {capabilities} --ambient-caps {capabilities}"
    );
    let mut setpriv = command("setpriv", &flags);
    setpriv.arg(folder.path().join("simdtop")).args(arguments.split(' '));
    Ok((folder, setpriv))
}

fn without_privileges_there_is_one_message() -> Result<()> {
    let message = as_nobody("-all", "-n 1")?.1.fails_with(2)?;
    ensure!(
        message.lines().count() == 1
            && message.contains("CAP_BPF and CAP_PERFMON")
            && message.contains("sudo"),
        "{message}"
    );
    Ok(())
}

fn two_capabilities_are_enough() -> Result<()> {
    need_avx2()?;
    let paranoid: i32 = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid")?.trim().parse()?;
    need(paranoid <= 2, "this kernel's perf_event_paranoid demands CAP_SYS_ADMIN")?;
    let target = workload("mix --seconds 20 v256_divide").start()?;
    let total =
        Total::of_pid(&as_nobody("+bpf,+perfmon", "--json -n 1 -d 0.3")?.1.json_lines()?, target.pid());
    ensure!(total.share("v256") > 0.95, "{total:?}");
    Ok(())
}

fn without_btf_there_is_one_message() -> Result<()> {
    let message = shell("unshare --mount sh -c 'mount -t tmpfs none /sys/kernel/btf && $simdtop -n 1'")
        .fails_with(2)?;
    ensure!(message.lines().count() == 1 && message.contains("CONFIG_DEBUG_INFO_BTF"), "{message}");
    Ok(())
}

fn a_full_ring_is_counted() -> Result<()> {
    let _target = workload("named busy").start()?;
    let watch = Watch::start("")?;
    watch.monitor.signal(Signal::STOP)?;
    std::thread::sleep(Duration::from_secs(6));
    watch.monitor.signal(Signal::CONT)?;
    let lines = watch.finish()?;
    ensure!(lines.iter().any(|line| line["lost"].as_u64() > Some(0)), "nothing was lost");
    ensure!(Total::of_name(&lines, "busy").cpu_s > 3.0, "CPU time was lost with the samples");
    Ok(())
}

fn an_unwatched_cpu_is_shown() -> Result<()> {
    need(std::thread::available_parallelism()?.get() > 1, "there is one CPU")?;
    let target = shell("exec taskset -c 1 $workload named elsewhere").start()?;
    std::thread::sleep(Duration::from_millis(100));
    let lines = simdtop("--json -n 1 -d 0.3 --cpus 0").json_lines()?;
    ensure!(
        lines[0]["health"]["unwatched_cpus"][0] == 1 && Total::of_pid(&lines, target.pid()).cpu_s == 0.0,
        "{}",
        lines[0]
    );
    Ok(())
}
