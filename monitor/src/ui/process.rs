//! One process: its threads, and its hot functions with their hot instructions.

use ratatui::{
    Frame,
    layout::Rect,
    text::{Line, Span},
};

use super::{
    costs, header,
    list::Cursor,
    style::{self, FAINT, TITLE},
    table::Grid,
};
use crate::{
    isa::{Printer, Syntax, operand_width},
    model::{Grouping, Process, Profile, Snapshot},
    output::{
        View,
        words::{location, percent, printable},
    },
};

const THREADS: usize = 6;
const FUNCTIONS: usize = 100;
const INSTRUCTIONS: usize = 5;

pub struct ProcessScreen {
    /// As it was when it last ran.
    pub process: Process,
    pub profile: Option<Profile>,
    pub cursor: Cursor,
}

impl ProcessScreen {
    pub fn new(process: Process) -> Self {
        Self { process, profile: None, cursor: Cursor::default() }
    }

    pub fn draw(&mut self, frame: &mut Frame, area: Rect, snapshot: &Snapshot) {
        let now = snapshot.processes.iter().find(|process| process.id == self.process.id);
        self.process.exited |= now.is_some_and(|process| process.exited);
        let state = if self.process.exited {
            " (exited)"
        } else if now.is_none() {
            " (asleep)"
        } else {
            ""
        };
        let title = format!("{} {}{state}", self.process.pid, printable(&self.process.name));
        let view = View::default().by(Grouping::Thread);
        let threads = view.rows(now);
        let grid = Grid::new(snapshot, &threads, view, area.width);
        let mut lines = vec![Line::styled(title, TITLE.underlined())];
        lines.extend(now.into_iter().flat_map(|process| costs::lines(process, area.width.into())));
        lines.push(grid.titles());
        lines.extend(threads.iter().take(THREADS).map(|row| grid.line(row)));
        if threads.len() > THREADS {
            lines.push(Line::styled(format!("and {} more threads", threads.len() - THREADS), FAINT));
        }
        lines.push(Line::default());
        match self.profile.as_ref().filter(|profile| profile.usage.samples > 0) {
            Some(profile) => lines.extend(functions(profile)),
            None => lines.push("No samples yet.".into()),
        }
        self.cursor.scroll(frame, area, &lines);
    }
}

fn functions(profile: &Profile) -> Vec<Line<'static>> {
    let title = format!("Hot functions, from {} samples since it was opened", profile.usage.samples);
    let mut lines = vec![Line::styled(title, TITLE.underlined()), header::shares(&profile.usage)];
    let mut printer = Printer::new(Syntax::Intel);
    let of_all = |part_ns| percent(profile.usage.fraction(part_ns));
    for function in profile.functions.iter().take(FUNCTIONS) {
        let name = location(
            function.place.object.as_deref(),
            function.place.function.as_ref().map(|found| &*found.name),
        );
        let mut line = Line::raw(format!("{:>5}% ", of_all(function.usage.sampled_ns())));
        line.extend(style::bar(&function.usage, 6));
        line.push_span(Span::styled(format!(" {name}"), TITLE));
        lines.push(line);
        for (address, instruction, usage) in function.instructions.iter().take(INSTRUCTIONS) {
            let text = Span::styled(printer.print(instruction), style::of_width(operand_width(instruction)));
            lines.push(Line::from_iter([
                format!("{:>12}% {address:>12x}  ", of_all(usage.sampled_ns())).into(),
                text,
            ]));
        }
    }
    lines
}
