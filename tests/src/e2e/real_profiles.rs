//! Profiles of real programs, and reports opened with the real tools.

use anyhow::{Result, ensure};
use simdtop_tests::*;
use std::fs;

use crate::profile::{compile_spinner, function, functions, json, number, report, stacks_are_complete};

tests![python_calling_numpy, stripped_chacha20, stripped_go, node, java, pprof_opens_it, a_browser_opens_it];

fn python_calling_numpy() -> Result<()> {
    need(command("python3", "-c").arg("import numpy").text().is_ok(), "numpy is not installed")?;
    let profile = json(
        "--duration 3 -- python3 -c 'import numpy as np\na = np.random.rand(600, 600)\nwhile True: np.exp(a @ a / 1000).sum()'",
    )?;
    print!("[{} of {} cut] ", profile["cut_stacks"], profile["samples"]);
    stacks_are_complete(&profile)?;
    ensure!(
        profile.to_string().contains("Py_BytesMain") || profile.to_string().contains("Py_RunMain"),
        "no stack reaches Python's main"
    );
    Ok(())
}

fn stripped_chacha20() -> Result<()> {
    need_avx2()?;
    need_program("openssl")?;
    let profile = json("-- openssl speed -seconds 2 -bytes 16384 -evp chacha20 2> /dev/null")?;
    let hottest = &profile["functions"][0];
    let annotated: f64 = hottest["instructions"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|instruction| number(&instruction["fraction"]))
        .sum();
    ensure!(
        hottest["object"].to_string().contains("libcrypto")
            && hottest["function"].is_string()
            && annotated > 0.95,
        "{annotated} of {}",
        hottest["function"]
    );
    stacks_are_complete(&profile)
}

fn stripped_go() -> Result<()> {
    need_program("go")?;
    let folder = tempfile::tempdir()?;
    let program = "package main\nimport \"crypto/sha512\"\n//go:noinline\nfunc work(data []byte) { for { sha512.Sum512(data) } }\nfunc main() { work(make([]byte, 1<<16)) }\n";
    fs::write(folder.path().join("main.go"), program)?;
    shell("GOCACHE=$PWD/cache go build -ldflags '-s -w' -o hasher main.go").current_dir(&folder).text()?;
    let folded = report(folder.path(), "--folded --duration 1 ./hasher")?;
    let count = |line: &str| line.rsplit(' ').next().and_then(|count| count.parse::<u32>().ok());
    let hottest = folded.lines().max_by_key(|line| count(line)).unwrap_or("");
    ensure!(
        hottest.starts_with("hasher;runtime.goexit;runtime.main;main.main;main.work;")
            && hottest.contains("sha512.block"),
        "{hottest}"
    );
    Ok(())
}

fn node() -> Result<()> {
    need_program("node")?;
    let script = "function crunch(n) { let x = 1; for (let i = 0; i < n; i++) x = (x * 31 + i) % 1000003; return x } for (;;) crunch(1e6)";
    let profile = json(&format!("--duration 2 -- node --perf-basic-prof -e '{script}'"))?;
    fs::remove_file(format!("/tmp/perf-{}.map", profile["threads"][0]["pid"]))?;
    let named: f64 = functions(&profile)
        .filter(|function| function["object"].is_null() && function["function"].is_string())
        .map(|function| number(&function["fraction"]))
        .sum();
    ensure!(named > 0.8, "{named} of the time is in named JavaScript");
    function(&profile, "crunch")?;
    stacks_are_complete(&profile)
}

/// The JVM writes its map only as it exits.
fn java() -> Result<()> {
    need_program("java")?;
    let program = source("tests/programs/VectorLoop.java");
    let profile = json(&format!(
        "--duration 4 -- java -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit {}",
        program.display()
    ))?;
    fs::remove_file(format!("/tmp/perf-{}.map", profile["threads"][0]["pid"]))?;
    ensure!(
        number(&function(&profile, "VectorLoop.")?["fraction"]) > 0.2,
        "{}",
        profile["functions"][0]["function"]
    );
    Ok(())
}

fn pprof_opens_it() -> Result<()> {
    need_program("go")?;
    let folder = tempfile::tempdir()?;
    compile_spinner(folder.path(), "")?;
    let traces = shell(
        "$simdtop profile -o spin.pb.gz ./spin 0.5; go tool pprof -top -cum -tagfocus width=v256 spin.pb.gz",
    )
    .current_dir(&folder)
    .text()?;
    ensure!(
        ["Type: cpu", "ns::spin", "middle", "outer"].iter().all(|part| traces.contains(part)),
        "{traces}"
    );
    Ok(())
}

fn a_browser_opens_it() -> Result<()> {
    need_program("chromium")?;
    let folder = tempfile::tempdir()?;
    compile_spinner(folder.path(), "-g")?;
    shell("objcopy --redefine-sym 'middle=<img/src=x>\"&' spin").current_dir(&folder).text()?;

    let page =
        report(folder.path(), "--html -- sh -c './spin 0.6; $workload mix --seconds 0.3 scalar_multiply'")?;
    // A frame beside the page measures it, because the page itself allows no script.
    let driver = r#"<iframe src=page.html width=1000 height=800></iframe><pre></pre><script>onload = () => {
        const page = frames[0].document, link = name => [...page.querySelectorAll('.frame>a')].find(a => a.textContent == name);
        const tenths = name => Math.round(10 * link(name).offsetWidth / link('all').offsetWidth);
        const before = tenths('ns::spin');
        frames[0].location.hash = link('outer').hash;
        const facts = [before, tenths('ns::spin'), tenths('scalar_multiply'), link('ns::spin').className, page.images.length, !!link('<img/src=x>"&'), page.body.innerText.includes('spin.c:5 in step')];
        document.querySelector('pre').textContent = 'facts ' + facts.join(' ');
    }</script>"#;
    fs::write(folder.path().join("page.html"), page)?;
    fs::write(folder.path().join("driver.html"), driver)?;
    // The tests run as root, where Chromium has no sandbox.
    let flags = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                 --disable-component-update --disable-sync --allow-file-access-from-files --user-data-dir=data --dump-dom driver.html";
    let dom = command("chromium", flags).current_dir(&folder).text()?;
    ensure!(
        ["6", "7"].iter().any(|before| dom.contains(&format!("facts {before} 10 0 v256 0 true true"))),
        "{dom}"
    );
    Ok(())
}
