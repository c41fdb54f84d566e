//! Reads the kubelet's flags from its unit's command, and adds Sluice's flag to that command.
//!
//! The telco RAN profile replaces the command with `bash -c "nsenter --mount=... ${ORIG_EXECSTART} ..."`, and fills the
//! variable from the unit's own file before each start. The flags are then in that file, and more go in the script.

use anyhow::{Result, ensure};
use sluice_api::kinds::pids::PidLimit;
use sluice_host::systemd::ExecStart;

pub const FLAG: &str = "--pod-max-pids";

/// Returns the value of the last `--name=value` or `--name value`.
pub fn flag<'a>(arguments: &'a [String], name: &str) -> Option<&'a str> {
    arguments.iter().enumerate().rev().find_map(|(at, argument)| match argument.strip_prefix(name)? {
        "" => arguments.get(at + 1).map(String::as_str),
        rest => rest.strip_prefix('='),
    })
}

/// Returns the script, if the command is `SHELL -c SCRIPT`.
fn script(arguments: &mut [String]) -> Option<&mut String> {
    match arguments {
        [_, option, script] if option == "-c" => Some(script),
        _ => None,
    }
}

pub fn with_limit(command: &ExecStart, limit: PidLimit) -> ExecStart {
    let (mut command, flag) = (command.clone(), format!("{FLAG}={limit}"));
    match script(&mut command.arguments) {
        Some(script) => script.push_str(&format!(" {flag}")),
        None => command.arguments.push(flag),
    }
    command
}

/// This is the reverse of [`with_limit`].
pub fn without_limit(command: &ExecStart) -> ExecStart {
    let mut command = command.clone();
    match script(&mut command.arguments) {
        Some(script) => {
            if let Some((own, _)) = script.rsplit_once(' ').filter(|(_, last)| last.starts_with(FLAG)) {
                script.truncate(own.len());
            }
        }
        None => drop(command.arguments.pop_if(|last| last.starts_with(FLAG))),
    }
    command
}

/// Returns the words that the kubelet is started with. `unit_file` gives the unit's text without its drop-ins.
/// No process is needed, because the limit has to be in place before the first kubelet of a boot.
pub fn kubelet_arguments(
    command: &ExecStart,
    unit_file: impl FnOnce() -> Result<String>,
) -> Result<Vec<String>> {
    let mut arguments = command.arguments.clone();
    let Some(script) = script(&mut arguments) else { return Ok(arguments) };
    ensure!(
        !script.contains([';', '&', '|', '#', '\n']),
        "its script is more than one command, so a flag at the end might not reach the kubelet"
    );
    let words = |text: &str| Vec::from_iter(text.split_whitespace().map(String::from));
    let own = words(script);
    if flag(&own, "--config").is_some() || !script.contains('$') {
        return Ok(own);
    }
    let joined = unit_file()?.replace("\\\n", " ");
    let original = joined.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap_or_default();
    Ok([words(original), own].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIT: &str = "[Service]\nExecStartPre=/bin/true\nExecStart=/usr/bin/kubelet \\\n  --config=/a \\\n  --v=2\n\nRestart=always\n";

    fn command(arguments: &[&str]) -> ExecStart {
        let arguments = Vec::from_iter(arguments.iter().map(|it| it.to_string()));
        ExecStart { program: arguments[0].clone(), arguments, ignores_failure: false }
    }

    #[test]
    fn the_flag_reaches_the_kubelet_and_comes_off_again_however_it_is_wrapped() {
        for arguments in [
            &["kubelet", "--config", "/a"][..],
            &["sh", "-c", "exec kubelet --config /a"],
            &["bash", "-c", "nsenter --mount=/run/mnt   ${ORIG_EXECSTART} --housekeeping-interval=30s"],
        ] {
            let limited = with_limit(&command(arguments), 8192.try_into().unwrap());
            let found = kubelet_arguments(&limited, || Ok(UNIT.into())).unwrap();
            assert_eq!([flag(&found, "--config"), flag(&found, FLAG)], [Some("/a"), Some("8192")]);
            assert_eq!(without_limit(&limited).arguments, arguments);
            assert_eq!(without_limit(&command(arguments)).arguments, arguments);
        }
    }

    #[test]
    fn a_script_that_would_lose_the_flag_is_refused() {
        for script in ["$ORIG | tee log", "$ORIG; sleep 1", "$ORIG # note", "$ORIG &"] {
            assert!(kubelet_arguments(&command(&["sh", "-c", script]), || Ok(UNIT.into())).is_err());
        }
    }
}
