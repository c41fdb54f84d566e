//! These tests make the manual's page of commands, and hold the other pages to the code.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use clap::{Arg, Command, CommandFactory, Parser};

use crate::Cli;

const INTRODUCTION: &str = "# Commands

This page is generated from the program, whose `--help` also has examples. An option that several commands share is
described once, where it first appears.

Results go to standard output, and progress and errors to standard error. The exit status is 0 when a command has done its
work, 1 when it ran and failed, rolled back or found skew, and 2 when it was refused or could not run, and nothing changed.
";

fn usage(arg: &Arg) -> String {
    let value = arg.get_value_names().and_then(<[_]>::first).filter(|_| arg.get_action().takes_values());
    let words = [arg.get_long().map(|long| format!("--{long}")), value.map(ToString::to_string)];
    format!("`{}`", Vec::from_iter(words.into_iter().flatten()).join(" "))
}

fn help(arg: &Arg) -> String {
    let mut help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    if arg.get_action().takes_values() {
        let choices =
            Vec::from_iter(arg.get_possible_values().iter().map(|it| format!("`{}`", it.get_name())));
        help.extend((!choices.is_empty()).then(|| format!(" ({})", choices.join(", "))));
        help.extend(arg.get_default_values().first().map(|it| format!(" [default: {}]", it.display())));
    }
    help.extend(arg.get_env().map(|name| format!(" [env: {}]", name.display())));
    help.trim().into()
}

fn describe(command: &Command, path: &str, described: &mut BTreeSet<(String, String)>, page: &mut String) {
    let level = "#".repeat(path.split(' ').count().clamp(2, 3));
    writeln!(page, "\n{level} {path}\n\n{}.", command.get_about().unwrap()).unwrap();
    let args = command.get_arguments().filter(|arg| !arg.is_hide_set());
    let (new, known): (Vec<&Arg>, Vec<_>) =
        args.partition(|arg| !help(arg).is_empty() && described.insert((usage(arg), help(arg))));
    if !known.is_empty() {
        writeln!(page, "It takes {}.", Vec::from_iter(known.into_iter().map(usage)).join(", ")).unwrap();
    }
    page.extend((!new.is_empty()).then_some('\n'));
    new.iter().for_each(|arg| writeln!(page, "- {}: {}", usage(arg), help(arg)).unwrap());
    for inner in command.get_subcommands().filter(|it| !it.is_hide_set()) {
        describe(inner, &format!("{path} {}", inner.get_name()), described, page);
    }
}

#[test]
fn the_committed_reference_is_current() {
    let mut page = INTRODUCTION.to_owned();
    describe(&Cli::command(), "sluice", &mut BTreeSet::new(), &mut page);
    sluice_formats::assert_is_committed("docs/reference/commands.md", &page);
}

#[track_caller]
fn assert_parses(line: &str) {
    let words = line.split('\'').enumerate().flat_map(|(at, part)| match at % 2 {
        0 => part.split_whitespace().collect(),
        _ => vec![part],
    });
    let words = words.take_while(|word| !["|", ">", ">>", "&", "#"].contains(word));
    assert_eq!(Cli::try_parse_from(words).err().map(|error| error.to_string()), None, "{line}");
}

#[test]
fn every_command_shows_an_example_that_parses() {
    let mut commands = vec![Cli::command()];
    while let Some(command) = commands.pop() {
        let help = command.get_after_help().unwrap_or_else(|| panic!("{command} has no example")).to_string();
        help.lines().filter(|line| line.starts_with("  sluice ")).for_each(assert_parses);
        commands.extend(command.get_subcommands().cloned());
    }
}

fn pages() -> Vec<(PathBuf, String)> {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let folders = ["", "docs", "docs/how-to", "docs/concepts", "docs/reference"];
    let files = folders.iter().flat_map(|folder| sluice_os::file::list(&checkout.join(folder)).unwrap());
    let pages = files.filter(|file| file.extension().is_some_and(|it| it == "md"));
    pages.map(|page| (page.clone(), std::fs::read_to_string(page).unwrap())).collect()
}

#[test]
fn every_command_in_the_manual_parses() {
    let digest = format!("sha256:{:064}", 0);
    for (_, text) in pages() {
        let text = text.replace("\\\n", "").replace("sha256:...", &digest).replace("sha256:DIGEST", &digest);
        let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
        blocks.flat_map(str::lines).filter(|line| line.starts_with("sluice ")).for_each(assert_parses);
    }
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let anchor = |heading: &str| {
        let kept = heading
            .trim_start_matches('#')
            .trim()
            .chars()
            .filter(|c| c.is_alphanumeric() || " -_".contains(*c));
        String::from_iter(kept).to_lowercase().replace(' ', "-")
    };
    let mut broken = Vec::new();
    for (page, text) in pages() {
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading =
                |text: String| text.lines().any(|it| it.starts_with('#') && anchor(it) == fragment);
            if !file.exists()
                || !(fragment.is_empty() || std::fs::read_to_string(file).is_ok_and(has_heading))
            {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
