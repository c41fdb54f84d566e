//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use comfy_table::{Table, presets};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Yaml,
}

impl Format {
    /// `for_people` makes the text of the table format.
    pub fn print<T: Serialize>(self, value: &T, for_people: impl FnOnce(&T) -> String) -> Result<()> {
        let text = match self {
            Self::Table => inert(&for_people(value)),
            Self::Json => serde_json::to_string_pretty(value)?,
            Self::Yaml => serde_saphyr::to_string(value)?,
        };
        match writeln!(io::stdout(), "{}", text.trim_end()) {
            // The reader, such as `head`, has seen enough.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            result => result.context("cannot write the result"),
        }
    }
}

/// Text from nodes and colleagues must not drive the terminal.
pub fn inert(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

pub fn note(message: impl Display) {
    // With standard error closed there is nowhere left to complain.
    drop(writeln!(io::stderr(), "{}", inert(&message.to_string())));
}

pub fn table(
    header: impl IntoIterator<Item = impl Display>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(header.into_iter().map(|title| title.to_string().to_uppercase()).collect::<Vec<_>>());
    table.add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// One `Name: value` line for each field that has a value.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let given = fields.into_iter().filter(|(_, value)| !value.is_empty());
    given.map(|(name, value)| format!("{:<13}{value}\n", format!("{name}:"))).collect()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// One line from a person at the terminal. `instead` says how a script gives the answer.
pub fn ask(question: &str, instead: &str) -> Result<String> {
    ensure!(io::stdin().is_terminal(), "there is no terminal to ask on, so nothing was changed\n  {instead}");
    write!(io::stderr(), "{question} ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(answer.trim().to_owned())
}

pub fn is_yes(question: &str) -> Result<bool> {
    Ok(matches!(ask(&format!("{question} [y/N]"), "Add --yes.")?.to_lowercase().as_str(), "y" | "yes"))
}

/// An error unless a person at the terminal says yes.
pub fn confirm(question: &str) -> Result<()> {
    ensure!(is_yes(question)?, "not confirmed, so nothing was changed");
    Ok(())
}
