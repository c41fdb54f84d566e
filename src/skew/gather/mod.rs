//! Loads one must-gather into memory, and notes which collections it holds whole.

mod abridge;
mod blocks;
mod source;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};

use anyhow::{Context, Result, anyhow, ensure};
use rayon::prelude::*;
use serde::Serialize;
use sluice_rules::layout::{self, Collection, FileRole, ObjectId};
use sluice_rules::parts::Scope;
use sluice_rules::value::{Text, Value};
use sluice_rules::{Rules, yaml};

pub use self::blocks::Blocks;
use self::source::Content;

const MAX_FILE: u64 = 256 << 20;
const MAX_TOTAL: u64 = 4 << 30;
/// The daemon names the boot image as it starts.
const LOG_HEAD: u64 = 1 << 20;

pub struct Object {
    pub id: ObjectId,
    pub collection: Collection,
    pub body: Value,
    /// The object came from a file that is named after something else, such as somebody's copy.
    is_misnamed: bool,
}

#[derive(Debug, Clone, Serialize)]
pub struct Damage {
    pub file: String,
    pub problem: String,
    /// Damage leaves no gap if the same objects are in another file, or would have been skipped.
    pub leaves_gap: bool,
}

#[derive(Default)]
pub struct Gather {
    /// The objects are sorted by id.
    pub objects: Vec<Object>,
    pub damage: Vec<Damage>,
    /// Two files hold the same version of each of these objects, with different content.
    pub ambiguous: BTreeSet<ObjectId>,
    /// These collections were collected whole, so an object that is not there did not exist.
    pub complete: HashSet<Collection>,
    /// Each of these collections has an object that could not be read.
    pub with_gaps: HashSet<Collection>,
    /// The files of these collections were not opened.
    pub unread: BTreeSet<Collection>,
    /// This holds the start of each machine-config daemon's log, by pod.
    pub daemon_logs: BTreeMap<Text, String>,
    pub has_managed_fields: bool,
}

/// A filter says which files are worth opening.
pub struct ReadFilter<'a> {
    pub collection: &'a (dyn Fn(&Collection) -> bool + Sync),
    /// This says whether more than an object's metadata is needed.
    pub object: &'a (dyn Fn(&Object) -> bool + Sync),
    pub daemon_logs: bool,
}

struct File<T> {
    name: String,
    role: FileRole,
    content: Result<T>,
}

impl Gather {
    pub fn load(path: &Path, filter: &ReadFilter, blocks: &Blocks) -> Result<Self> {
        let load = || {
            // Only an archive's files take up memory while they wait.
            let (sender, receiver) = sync_channel(if path.is_dir() { 4096 } else { 16 });
            let (gather, files) = std::thread::scope(|scope| {
                let reader = scope.spawn(move || read(path, filter, &sender));
                let parse = |File { name, role, content }: File<Content>| {
                    let content = match content {
                        Ok(it) => parse_wanted(
                            &it.into_bytes().with_context(|| name.clone())?,
                            &role,
                            filter,
                            blocks,
                        ),
                        Err(error) => Err(error),
                    };
                    Ok(File { name, role, content })
                };
                let files: Result<Vec<_>> = receiver.into_iter().par_bridge().map(parse).collect();
                (reader.join(), files)
            });
            // A file that cannot be opened stops the reader too, and is the cause to give.
            let files = files?;
            gather.map_err(|_| anyhow!("the reading thread panicked"))??.fill(files, filter)
        };
        load().with_context(|| format!("cannot read {}", path.display()))
    }

    fn fill(mut self, mut files: Vec<File<Parsed>>, filter: &ReadFilter) -> Result<Self> {
        files.sort_by(|a, b| a.name.cmp(&b.name));
        let mut damaged = Vec::new();
        for File { name, role, content } in files {
            match (content, role) {
                (Ok(Parsed { objects, is_list }), role) => {
                    self.objects.extend(objects);
                    if let (true, FileRole::List(collection)) = (is_list, role) {
                        self.complete.insert(collection);
                    }
                }
                (Err(error), FileRole::List(collection) | FileRole::Single(collection, _)) => {
                    damaged.push((name, error, collection));
                }
                (Err(_), FileRole::DaemonLog(_)) => {}
            }
        }
        for (file, error, collection) in damaged {
            let leaves_gap = (filter.collection)(&collection) && !self.complete.contains(&collection);
            self.damage.push(Damage { file, problem: error.to_string(), leaves_gap });
            self.with_gaps.extend(leaves_gap.then_some(collection));
        }
        ensure!(
            !self.objects.is_empty() || !self.with_gaps.is_empty(),
            "it is not a must-gather: no object was found under a namespaces or cluster-scoped-resources folder\n  \
             Give the folder that `oc adm must-gather` wrote, or an archive of it."
        );
        let clusters: HashSet<_> =
            self.all("ClusterVersion").map(|it| it.body.at(&["spec", "clusterID"])).collect();
        ensure!(
            clusters.len() <= 1,
            "it holds must-gathers of {} clusters\n  Give one of them.",
            clusters.len()
        );

        // Many objects are collected twice, minutes apart.
        let version = |it: &Object| it.body.at(&["metadata", "resourceVersion"]).as_str().parse::<u64>().ok();
        let rank = |it: &Object| (it.is_misnamed, Reverse(version(it)));
        self.objects.sort_by(|a, b| a.id.cmp(&b.id).then_with(|| rank(a).cmp(&rank(b))));
        self.objects.dedup_by(|other, kept| {
            if other.id == kept.id && rank(other) == rank(kept) && other.body != kept.body {
                self.ambiguous.insert(kept.id.clone());
            }
            other.id == kept.id
        });
        let managed = self.objects.iter().filter(|it| !it.body.at(&["metadata", "managedFields"]).is_null());
        self.has_managed_fields = 2 * managed.count() > self.objects.len();
        Ok(self)
    }

    pub fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Object> {
        self.objects.iter().filter(move |object| object.id.kind == kind)
    }

    pub fn within<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = &'a Object> {
        self.objects.iter().filter(|object| scope.matches(&object.id, Some(&object.body)))
    }

    /// A List file proves that a collection is whole. So does any object of a kind that is always collected
    /// whole, for each namespace that was collected.
    pub fn note_complete_kinds(&mut self, rules: &Rules) {
        let seen: HashSet<_> = self.objects.iter().map(|object| &object.collection).collect();
        let mut whole: HashSet<_> = seen
            .into_iter()
            .filter(|it| rules.complete.iter().any(|rule| rule.on.covers(it)))
            .cloned()
            .collect();
        let kinds: HashSet<_> = whole
            .iter()
            .filter(|it| !it.namespace.is_empty())
            .map(|it| (it.group.clone(), it.resource.clone()))
            .collect();
        for namespace in self.all("Namespace") {
            whole.extend(
                kinds.iter().map(|(group, resource)| Collection::new(&namespace.id.name, group, resource)),
            );
        }
        whole.retain(|it| !self.with_gaps.contains(it));
        self.complete.extend(whole);
    }
}

/// Sends the object files on to be parsed, and returns the logs and the collections that it passed over.
fn read(path: &Path, filter: &ReadFilter, files: &SyncSender<File<Content>>) -> Result<Gather> {
    let (mut gather, mut total) = (Gather::default(), 0);
    source::visit(path, &mut |name, size, entry| {
        let Some(role) = layout::classify(name) else { return Ok(()) };
        match &role {
            FileRole::DaemonLog(pod) => {
                if filter.daemon_logs {
                    let bytes = entry.take(size.min(LOG_HEAD))?.into_bytes()?;
                    total += bytes.len() as u64;
                    gather.daemon_logs.insert(pod.clone(), String::from_utf8_lossy(&bytes).into_owned());
                }
            }
            FileRole::List(collection) | FileRole::Single(collection, _)
                if size > 0 && !(filter.collection)(collection) =>
            {
                gather.unread.insert(collection.clone());
            }
            _ => {
                let content = if size <= MAX_FILE {
                    total += size;
                    Ok(entry.take(size)?)
                } else {
                    Err(anyhow!("it is larger than the limit of {} MiB", MAX_FILE >> 20))
                };
                files
                    .send(File { name: name.into(), role, content })
                    .map_err(|_| anyhow!("parsing stopped"))?;
            }
        }
        ensure!(total <= MAX_TOTAL, "its objects take more than the limit of {} GiB", MAX_TOTAL >> 30);
        Ok(())
    })?;
    Ok(gather)
}

#[derive(Default)]
struct Parsed {
    objects: Vec<Object>,
    is_list: bool,
}

/// `oc` writes an object's metadata before its spec, so the start of a large file tells whether the rest matters.
fn parse_wanted(bytes: &[u8], role: &FileRole, filter: &ReadFilter, blocks: &Blocks) -> Result<Parsed> {
    const HEAD: usize = 4096;
    if let (FileRole::Single(..), Some(head)) = (role, bytes.get(..HEAD))
        && let Some(end) = memchr::memmem::find(head, b"\nspec:\n")
        && let Some(Ok(start)) = bytes.get(..=end).map(|start| parse(start, role, blocks))
        && matches!(&start.objects[..], [only] if !(filter.object)(only))
    {
        return Ok(start);
    }
    parse(bytes, role, blocks)
}

fn parse(bytes: &[u8], role: &FileRole, blocks: &Blocks) -> Result<Parsed> {
    let mut parsed = Parsed::default();
    let (FileRole::List(collection) | FileRole::Single(collection, _)) = role else { return Ok(parsed) };
    let text = str::from_utf8(bytes).ok().context("it is not UTF-8 text")?;
    let abridged = abridge::abridge(text, collection);
    let shared = blocks.parse(&abridged, matches!(role, FileRole::List(_)));
    let mut documents = shared.map_or_else(|| yaml::documents(&abridged), Ok)?;
    documents.retain(|document| !document.is_null());
    ensure!(!documents.is_empty(), "it is empty");
    // Most cuts leave valid YAML. But `oc` ends every line, and writes a List's kind after its items.
    let ends_cleanly = text.ends_with('\n') || text.trim_start().starts_with('{');
    let is_foreign = |it: &Value| ["apiVersion", "kind", "items"].iter().all(|key| it.get(key).is_null());
    if documents.iter().all(is_foreign) && (ends_cleanly || !text.starts_with("---")) {
        return Ok(parsed);
    }
    ensure!(ends_cleanly, "it is cut short: its last line has no end");
    for document in documents {
        let is_list =
            document.get("kind").as_str().ends_with("List") && document.at(&["metadata", "name"]).is_null();
        parsed.is_list |= is_list;
        let bodies = match is_list.then(|| document.get("items")) {
            Some(Value::List(items)) => items,
            Some(_) => &[][..],
            None => std::slice::from_ref(&document),
        };
        for body in bodies.iter().cloned() {
            let id = identify(&body).context("it is cut short: an object lacks its kind or name")?;
            let is_misnamed = matches!(role, FileRole::Single(_, name) if *name != id.name);
            parsed.objects.push(Object { id, collection: collection.clone(), body, is_misnamed });
        }
    }
    Ok(parsed)
}

fn identify(body: &Value) -> Option<ObjectId> {
    let id = ObjectId {
        group: body.get("apiVersion").as_str().split_once('/').map_or("", |(group, _)| group).into(),
        kind: body.get("kind").as_str().into(),
        namespace: body.at(&["metadata", "namespace"]).as_str().into(),
        name: body.at(&["metadata", "name"]).as_str().into(),
    };
    (!id.kind.is_empty() && !id.name.is_empty()).then_some(id)
}

/// Splits as `split_inclusive` does, several times as fast on the long lines of Secrets.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    let ends = memchr::memchr_iter(b'\n', text.as_bytes()).map(|at| at + 1).chain([text.len()]);
    ends.scan(0, |start, end| Some(&text[std::mem::replace(start, end)..end])).filter(|line| !line.is_empty())
}
