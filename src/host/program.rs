//! Runs the host's own programs by argument list, never through a shell.

use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use regex::Regex;

/// Returns the program's output. An error quotes the last lines that it printed, and none of its arguments.
pub fn run(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    result_of(command, &output)
}

pub(crate) fn result_of(command: &Command, output: &Output) -> Result<String> {
    let name = command.get_program().display();
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(anyhow!("{name}: {}", failure_message(output))),
    }
}

/// Returns the last lines printed. URLs lose their user and query, where proxies and signed redirects put credentials.
pub fn failure_message(output: &Output) -> String {
    static CREDENTIALS: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r#"(://)(?:[^/ ]+@)?([^ ?"]*)(?:\?[^ "]*)?"#).ok());
    let said = if output.stderr.is_empty() { &output.stdout } else { &output.stderr };
    let said = String::from_utf8_lossy(said);
    let lines: Vec<&str> = said.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let last = lines[lines.len().saturating_sub(2)..].join("; ");
    match CREDENTIALS.as_ref().filter(|_| !last.is_empty()) {
        Some(pattern) => pattern.replace_all(&last, "$1$2").chars().take(800).collect(),
        None => output.status.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_keeps_the_cause_and_loses_credentials() {
        let script = r#"echo 'Get "https://me:word@r.test/blob?Signature=abc": refused' >&2; exit 1"#;
        let error = run(Command::new("sh").args(["-c", script])).unwrap_err();
        assert_eq!(error.to_string(), r#"sh: Get "https://r.test/blob": refused"#);
    }
}
