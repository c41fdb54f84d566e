//! `sluice apply` brings pools, kubelet configs and rollouts to what files say.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use serde_json::Value;
use sluice_api::admin::RolloutState;
use sluice_api::apply::{ApplyRequest, Effect, ItemOutcome, Kind, Manifest, VERSION};
use sluice_api::name::ApplysetName;
use sluice_client::Client;
use sluice_node::output::{confirm, note, table};
use sluice_node::{Exit, Global, StartFlags};
use sluice_os::{document, file};

use crate::progress;

const MAX_MIB: u64 = 4;

#[derive(Args)]
pub struct Apply {
    /// A .toml or .yaml file, a folder of them, or - for YAML on standard input; may be repeated
    #[arg(short, long, required = true)]
    file: Vec<PathBuf>,
    /// Also delete the pools and kubelet configs that an earlier apply made, and that these files do not list
    #[arg(long)]
    prune: bool,
    /// The set that these files are. Pipelines that prune need one each, or they would delete each other's items
    #[arg(long, default_value_t, value_name = "NAME")]
    applyset: ApplysetName,
    #[command(flatten)]
    start: StartFlags,
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|found| extensions.iter().any(|it| found.eq_ignore_ascii_case(it)))
}

/// Parses all of a file's documents.
fn parse(path: &Path, text: &str) -> Result<Vec<Manifest>> {
    fn documents<T: serde::de::DeserializeOwned>(path: &Path, text: &str) -> Result<Vec<T>> {
        match has_extension(path, &["toml"]) {
            true => document::parse_toml(path, text).map(|document| vec![document]),
            false => document::parse_yaml(text).with_context(|| path.display().to_string()),
        }
    }
    #[derive(serde::Deserialize)]
    struct Versioned {
        #[serde(default, deserialize_with = "sluice_api::number::optional")]
        version: Option<u32>,
    }
    for Versioned { version } in documents(path, text)? {
        document::check_version(path, version.unwrap_or(VERSION), VERSION)?;
    }
    documents(path, text)
}

/// A wrong or empty folder must not prune everything, so files that list nothing have to state their version.
fn read(paths: &[PathBuf], prune: bool) -> Result<Manifest> {
    let (mut all, mut has_version) = (Manifest::default(), false);
    for path in paths {
        let mut files = vec![path.clone()];
        if path.is_dir() {
            files = file::list(path)?;
            files.retain(|it| has_extension(it, &["toml", "yaml", "yml"]));
            files.retain(|it| it.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
        }
        for path in files {
            let text = match path == Path::new("-") {
                true => document::read_up_to(io::stdin().by_ref(), Path::new("standard input"), MAX_MIB)?,
                false => document::read_text_up_to(&path, MAX_MIB)?,
            };
            for Manifest { pools, kubeletconfigs, rollouts, version } in parse(&path, &text)? {
                has_version |= version.is_some();
                all.pools.extend(pools);
                all.kubeletconfigs.extend(kubeletconfigs);
                all.rollouts.extend(rollouts);
            }
        }
    }
    ensure!(
        all != Manifest::default() || (prune && has_version),
        "there is nothing to apply\n  List `pools`, `kubeletconfigs` or `rollouts`. To prune all, give a file that has only its `version`."
    );
    Ok(all)
}

impl Apply {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let Self { file, prune, applyset, start } = self;
        let (manifest, client, dry_run) =
            (read(&file, prune)?, global.client()?, start.dry_run || !start.yes || prune);
        let mut request = ApplyRequest { manifest, dry_run, applyset, prune, prune_only: None };
        let mut outcomes = client.apply(&request).await?;
        warn(&outcomes);
        if start.dry_run {
            return global.output.print(&outcomes, |all| diff(all)).map(|()| Exit::Done);
        }
        if request.dry_run {
            let is_weighty = |it: &ItemOutcome| {
                it.is_pruned()
                    || !start.yes && (it.starts_a_rollout() || (start.wait && it.effect == Effect::Waiting))
            };
            if outcomes.iter().any(is_weighty) {
                note(diff(&outcomes));
                if !start.yes {
                    confirm("Apply this?")?;
                }
            }
            // Nothing is deleted that the diff has not shown.
            (request.dry_run, request.prune_only) = (false, prune.then(|| pruned(outcomes.iter())));
            outcomes = client.apply(&request).await?;
        }
        let ended = match start.wait {
            true => follow_to_end(&client, &request, &mut outcomes).await,
            false => Ok(()),
        };
        global.output.print(&outcomes, |all| list(all))?;
        Ok(ended.map_or_else(
            |error| {
                note(format_args!("error: {error:#}"));
                Exit::Failed
            },
            |()| Exit::Done,
        ))
    }
}

fn warn(outcomes: &[ItemOutcome]) {
    for ItemOutcome { kind, name, warnings, .. } in outcomes {
        warnings.iter().for_each(|warning| note(format_args!("warning: {kind} {name}: {warning}")));
    }
}

/// Follows each rollout, and applies again for what was waiting, until all is done or one does not reach its end.
async fn follow_to_end(client: &Client, request: &ApplyRequest, outcomes: &mut [ItemOutcome]) -> Result<()> {
    loop {
        let mut has_moved = false;
        for rollout in outcomes.iter_mut().filter_map(|it| it.rollout.as_mut()) {
            let was = rollout.state;
            if matches!(was, RolloutState::Running | RolloutState::Undoing) {
                rollout.state = progress::follow(client, client.rollout(rollout.id).await?).await?.state;
                has_moved = true;
            }
        }
        let first = |is_bad: fn(RolloutState) -> bool| {
            let rollout = outcomes.iter().filter_map(|it| it.rollout.as_ref()).find(|it| is_bad(it.state))?;
            let (id, state) = (rollout.id, rollout.state.in_words());
            Some(anyhow!(
                "rollout {id} {state}\n  See `sluice rollout show {id}` and `sluice rollout report {id}`."
            ))
        };
        if let Some(stopped) = first(|state| !matches!(state, RolloutState::Succeeded | RolloutState::Failed))
        {
            return Err(stopped);
        }
        if !has_moved || outcomes.iter().all(|it| it.effect != Effect::Waiting) {
            let left = outcomes.iter().find(|it| matches!(it.effect, Effect::Undone | Effect::Waiting));
            let left = left.map(|it| anyhow!("{} {} is {}", it.kind, it.name, it.effect));
            return first(|state| state == RolloutState::Failed).or(left).map_or(Ok(()), Err);
        }
        let mut again = client.apply(&waiting(request, outcomes)).await?;
        warn(&again);
        for outcome in outcomes.iter_mut().filter(|it| it.effect == Effect::Waiting) {
            match again.iter().position(|it| (it.kind, &it.name) == (outcome.kind, &outcome.name)) {
                Some(at) => *outcome = again.swap_remove(at),
                // Someone else has deleted what was to be pruned.
                None => outcome.effect = Effect::Deleted,
            }
        }
    }
}

/// Only the items that wait are applied again, since an operator may have edited a pool in the hours since.
fn waiting(request: &ApplyRequest, outcomes: &[ItemOutcome]) -> ApplyRequest {
    let manifest = &request.manifest;
    let mut rest = Manifest { pools: Vec::new(), ..manifest.clone() };
    let mut waits = outcomes.iter().skip(manifest.pools.len()).map(|it| it.effect == Effect::Waiting);
    rest.kubeletconfigs.retain(|_| waits.next() == Some(true));
    rest.rollouts.retain(|_| waits.next() == Some(true));
    let left = pruned(outcomes.iter().filter(|it| it.effect == Effect::Waiting));
    ApplyRequest { manifest: rest, prune_only: request.prune.then_some(left), ..request.clone() }
}

fn pruned<'a>(outcomes: impl Iterator<Item = &'a ItemOutcome>) -> Vec<String> {
    outcomes.filter(|it| it.is_pruned()).map(|it| format!("{}/{}", it.kind, it.name)).collect()
}

fn list(outcomes: &[ItemOutcome]) -> String {
    let row = |it: &ItemOutcome| {
        let rollout =
            it.rollout.as_ref().map(|rollout| format!("{} ({})", rollout.id, rollout.state.in_words()));
        vec![it.kind.to_string(), it.name.clone(), it.effect.to_string(), rollout.unwrap_or_default()]
    };
    table(["kind", "name", "effect", "rollout"], outcomes.iter().map(row))
}

/// Makes one line for each field that has a value.
fn lines(prefix: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Object(fields) => {
            let fields = fields.iter().filter(|(key, _)| !(prefix.is_empty() && *key == "name"));
            fields.flat_map(|(key, it)| lines(&format!("{prefix}{key}."), it)).collect()
        }
        Value::Null | Value::Bool(false) => Vec::new(),
        Value::Array(items) if items.is_empty() => Vec::new(),
        _ => vec![format!("{}: {value}", prefix.trim_end_matches('.'))],
    }
}

fn diff(outcomes: &[ItemOutcome]) -> String {
    let mut text = String::new();
    for it in outcomes.iter().filter(|it| it.effect != Effect::Unchanged) {
        let what = match (it.effect, &it.rollout) {
            (Effect::Waiting, Some(rollout)) if it.is_pruned() => {
                format!("to be deleted once rollout {} has ended", rollout.id)
            }
            (Effect::Waiting, Some(rollout)) => format!("waiting for rollout {} to end", rollout.id),
            (Effect::Undone, _) => "undone, and not tried again".into(),
            (effect, Some(rollout)) => {
                format!("{effect}; starts \"{}\" on {} nodes", rollout.change, rollout.nodes)
            }
            (Effect::Created | Effect::Changed, None) if it.kind == Kind::Rollout => {
                "every node is there already".into()
            }
            (effect, None) => effect.to_string(),
        };
        text += &format!("{} {}: {what}\n", it.kind, it.name);
        let (before, after) =
            (it.before.as_ref().map(|it| lines("", it)).unwrap_or_default(), lines("", &it.after));
        let gone = before.iter().filter(|line| !after.contains(line)).map(|line| (line, '-'));
        let mut changes: Vec<_> =
            gone.chain(after.iter().filter(|it| !before.contains(it)).map(|it| (it, '+'))).collect();
        changes.sort_by_key(|(line, _)| line.split(':').next());
        text.extend(changes.into_iter().map(|(line, sign)| format!("{sign}   {line}\n")));
    }
    if text.is_empty() { "Nothing would change.".into() } else { text }
}

#[cfg(test)]
mod tests {
    use sluice_api::kinds::RolloutRequest;

    use super::*;

    #[test]
    fn toml_and_yaml_as_people_write_them_read_alike() {
        let toml = "[[pools]]\nname = 'a'\nselector = { wave = '1' }\nmax_unavailable = 5\ncanaries = '2'\n\
                    [[rollouts]]\nname = 'r'\nmtu = { machine = '9000' }";
        let yaml = "# waves\r\npools:\r\n- {name: a, selector: {wave: 1}, max_unavailable: '5', canaries: 2}\r\n\
                    rollouts:\r\n- name: r\r\n  mtu:\r\n    machine: 9000\r\n---\r\n";
        assert_eq!(parse(Path::new("a.toml"), toml).unwrap(), parse(Path::new("a.yml"), yaml).unwrap());
    }

    #[test]
    fn a_newer_format_and_a_misspelt_key_are_named() {
        let error = |text| format!("{:#}", parse(Path::new("a.yaml"), text).unwrap_err());
        assert!(error("version: 2\nfleets: []").contains("format 2"));
        assert!(error("pools:\n- name: a\n  canarys: 1").contains("canarys"));
    }

    #[test]
    fn an_mtu_rollout_can_pause_before_a_pool() {
        let text = "rollouts:\n- name: r\n  mtu: {cluster: lab, machine: 9000, pause_before: [c]}";
        let manifests = parse(Path::new("a.yaml"), text).unwrap();
        let Ok(RolloutRequest::Mtu(request)) = manifests[0].rollouts[0].request() else {
            panic!("it is not an MTU request")
        };
        assert_eq!(request.spec.pause_before, ["c".parse().unwrap()]);
    }

    #[test]
    fn the_examples_are_valid() {
        let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples");
        for name in ["mtu-five-pools.toml", "upgrade-fleet.yaml", "upgrade-finalize.yaml"] {
            let manifest = read(&[examples.join(name)], false).unwrap();
            assert!(!manifest.rollouts.is_empty() && manifest.rollouts.iter().all(|it| it.request().is_ok()));
        }
    }
}
