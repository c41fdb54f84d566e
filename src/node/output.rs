//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use comfy_table::{Table, presets};
use serde::Serialize;
use sluice_api::name::{ClusterName, NodeName};
pub use sluice_api::sheet::printable;
use sluice_client::NoAnswer;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Yaml,
    /// For `rollout report` and `audit`
    Csv,
}

pub const NO_CSV: &str = "only `rollout report` and `audit` print CSV\n  Use -o json.";

impl Format {
    /// Prints the value in this format. `for_people` makes the text of the table format.
    pub fn print<T: Serialize>(self, value: &T, for_people: impl FnOnce(&T) -> String) -> Result<()> {
        let text = match self {
            Self::Table => printable(&for_people(value)),
            Self::Json => serde_json::to_string_pretty(value)?,
            Self::Yaml => serde_saphyr::to_string(value)?,
            Self::Csv => bail!(NO_CSV),
        };
        match writeln!(io::stdout(), "{}", text.trim_end()) {
            // The reader, such as `head`, has seen enough.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            result => result.context("cannot write the result"),
        }
    }
}

/// An error that names no way out of its own gets the usual one for its cause.
pub(crate) fn with_way_out(error: &anyhow::Error) -> String {
    let text = format!("{error:#}");
    let way_out = match error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind)
    {
        _ if text.contains('\n') => return text,
        _ if error.is::<NoAnswer>() => {
            "Check that it runs, and that `coordinators` in the context has its address."
        }
        Some(ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::IsADirectory) => {
            "Check the path. The command's --help says what it is for, and how to give another."
        }
        Some(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => {
            "Run it as a user who may, or choose another place."
        }
        Some(ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable) => "Choose another address or port.",
        Some(ErrorKind::StorageFull) => "Make room, or write elsewhere.",
        Some(ErrorKind::InvalidData) if text.contains("UTF-8") => "Save it as UTF-8.",
        _ => return text,
    };
    format!("{text}\n  {way_out}")
}

pub fn note(message: impl Display) {
    // With standard error closed there is nowhere left to complain.
    drop(writeln!(io::stderr(), "{}", printable(&message.to_string())));
}

pub fn warn_of(warnings: &[String]) {
    warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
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

/// Makes one `Name: value` line for each field that has a value.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let given = fields.into_iter().filter(|(_, value)| !value.is_empty());
    given.map(|(name, value)| format!("{:<13}{value}\n", format!("{name}:"))).collect()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// A node is shown with its cluster in a table that has several clusters.
pub fn node_in(cluster: Option<&ClusterName>, node: &NodeName) -> String {
    cluster.map_or(node.to_string(), |cluster| format!("{cluster}/{node}"))
}

pub fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// Reads one line from a person at the terminal. `instead` says how a script gives the answer.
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

/// Returns an error unless a person at the terminal says yes.
pub fn confirm(question: &str) -> Result<()> {
    ensure!(is_yes(question)?, "not confirmed, so nothing was changed");
    Ok(())
}
