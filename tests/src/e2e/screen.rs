//! The live view, in a real terminal.

use anyhow::{Result, ensure};
use simdtop_tests::*;

tests![
    the_table_and_its_keys,
    enter_opens_a_process,
    any_size_works,
    no_color_keeps_the_selection_visible,
    every_way_out_restores_the_terminal,
    a_closed_terminal_ends_it,
];

fn first_row(screen: &str) -> &str {
    screen.lines().skip_while(|line| !line.contains("CPU%")).nth(1).unwrap_or("")
}

fn the_table_and_its_keys() -> Result<()> {
    need_avx2()?;
    let wide = workload("mix --seconds 60 --threads v256_divide").start()?;
    let _narrow = workload("named narrow").start()?;
    let terminal = Terminal::open(80, 24, "$simdtop -d 0.3")?;
    let has_first = |text: &str| terminal.wait_until(text, |screen| first_row(screen).contains(text));
    let screen = has_first("v256_divide ")?;
    ensure!(
        first_row(&screen).contains(&format!("{} root", wide.pid())) && screen.contains("lost 0"),
        "{screen}"
    );
    terminal.press("/ N A R r Enter")?;
    has_first("narrow")?;
    terminal.press("Escape")?;
    has_first("workload")?;
    terminal.press("I")?;
    terminal.wait_until("the inverted order", |screen| !first_row(screen).contains("workload"))?;
    terminal.press("W H")?;
    terminal.wait_for("v256_divide of")?;
    terminal.press("g g")?;
    terminal.wait_for("PROCS USER")?;
    terminal.press("Enter")?;
    terminal.wait_for("[in root]")?;
    terminal.press("Space")?;
    let paused = terminal.wait_for("PAUSED")?;
    std::thread::sleep(std::time::Duration::from_millis(1200));
    ensure!(terminal.screen()? == paused, "the screen changed while paused");
    terminal.press("?")?;
    terminal.wait_for("invert the order").map(drop)
}

fn enter_opens_a_process() -> Result<()> {
    need_avx2()?;
    let target = workload("mix --seconds 60 --threads v256_divide").start()?;
    let terminal = Terminal::open(80, 24, &format!("$simdtop -p {}", target.pid()))?;
    terminal.wait_for("v256_divide")?;
    terminal.press("Enter")?;
    let screen = terminal.wait_for("vdivpd ymm0,ymm1,ymm0")?;
    ensure!(screen.contains("TID") && screen.contains("v256_divide (workload)"), "{screen}");
    terminal.press("Escape")?;
    terminal.wait_for("PID").map(drop)
}

fn any_size_works() -> Result<()> {
    let _target = workload("named busy").start()?;
    let terminal = Terminal::open(80, 24, "$simdtop -d 0.1")?;
    terminal.wait_for("busy")?;
    for keys in ["End", "Home Enter", "?"] {
        terminal.press(keys)?;
        for (columns, rows) in [(1, 1), (20, 5), (40, 3), (300, 90), (80, 24)] {
            terminal.tmux(&format!("resize-window -x {columns} -y {rows}")).text()?;
            std::thread::sleep(std::time::Duration::from_millis(120));
        }
    }
    terminal.wait_for("Esc goes back").map(drop)
}

fn no_color_keeps_the_selection_visible() -> Result<()> {
    let _target = workload("named busy").start()?;
    let terminal = Terminal::open(80, 24, "NO_COLOR=1 $simdtop")?;
    terminal.wait_for("busy")?;
    let screen = terminal.tmux("capture-pane -p -e").text()?;
    ensure!(first_row(&screen).contains("7m") && !screen.contains("[38;"), "{screen:?}");
    Ok(())
}

fn every_way_out_restores_the_terminal() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let pid_file = folder.path().join("pid").display().to_string();
    let script = format!(
        "before=$(stty -g); sh -c 'echo $$ > {pid_file}; exec $simdtop'; [ $before = $(stty -g) ] && echo restored; cat"
    );
    for way in ["q", "C-c", "F10", "-TERM", "-INT", "-QUIT", "-HUP"] {
        let terminal = Terminal::open(80, 24, &script)?;
        terminal.wait_for("CPU%")?;
        if way.starts_with('-') {
            shell(&format!("kill {way} $(cat {pid_file})")).text()?;
        } else {
            terminal.press(way)?;
        }
        terminal.wait_for("restored")?;
        let state = terminal.tmux("display-message -p #{alternate_on}#{cursor_flag}").text()?;
        ensure!(state.trim() == "01", "after {way}: {state}");
    }
    Ok(())
}

fn a_closed_terminal_ends_it() -> Result<()> {
    let terminal = Terminal::open(80, 24, "exec $simdtop")?;
    terminal.wait_for("CPU%")?;
    let pid = terminal.tmux("display-message -p #{pane_pid}").text()?;
    drop(terminal);
    eventually("simdtop to end", || {
        Ok(std::fs::read_link(format!("/proc/{}/exe", pid.trim())).err().map(drop))
    })
}
