//! Judges one must-gather against the known born-in risks.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use md5::{Digest, Md5};
use regex::Regex;
use sluice_rules::layout::{Collection, ObjectId};
use sluice_rules::parts::{Expression, Scope};
use sluice_rules::path::{Glob, Pattern};
use sluice_rules::release::Release;
use sluice_rules::risk::{Condition, Probe};
use sluice_rules::value::Value;
use sluice_rules::{Masks, Rules};

use crate::cluster::{Cluster, history, is_pruned};
use crate::finding::{Difference, DifferenceKind};
use crate::gather::{Blocks, Gather, Object, ReadFilter};
use crate::report::{Assessment, SkewReport, Status};

pub fn check(source: &Path, rules: &Rules) -> Result<(SkewReport, Vec<Difference>)> {
    let scopes: Vec<_> = rules.risk.iter().flat_map(|risk| &risk.when).flat_map(Condition::scopes).collect();
    let is_read = |collection: &Collection| {
        scopes.iter().any(|scope| scope.touches(collection))
            || !rules.skip.iter().any(|rule| rule.on.covers(collection))
    };
    let mut gather = Gather::load(
        source,
        &ReadFilter { collection: &is_read, object: &|_| true, daemon_logs: true },
        &Blocks::default(),
    )?;
    gather.note_complete_kinds(rules);
    let cluster = Cluster::of(source.display().to_string(), &gather, rules);
    // Older daemons log `build=`, and newer ones the file's JSON.
    let build = Regex::new(r#"(?:build=|"build": "|"version": ")([0-9]+\.[0-9a-z.-]+)"#)?;
    let boot_images = gather
        .daemon_logs
        .values()
        .filter_map(|log| Some(build.captures(log.split_once("CoreOS aleph version:")?.1)?.get(1)?.as_str()));
    let evaluator = Evaluator {
        gather: &gather,
        cluster: &cluster,
        masks: Masks::new(rules),
        boot_images: boot_images.collect(),
    };

    let assess = rules.risk.iter().filter_map(|risk| {
        let (status, evidence) = evaluator.evaluate(risk.when.as_ref()?);
        let (name, link, updates) = (risk.name.clone(), risk.link.clone(), risk.updates.clone());
        Some(Assessment { name, status, evidence, reason: risk.reason.0.clone(), updates, link })
    });
    let risks: Vec<_> = assess.collect();
    let exposures = risks.iter().filter(|risk| risk.status == Status::Exposed).map(|risk| Difference {
        object: ObjectId {
            group: "".into(),
            kind: "Risk".into(),
            namespace: "".into(),
            name: (&risk.name).into(),
        },
        path: String::new(),
        change: DifferenceKind::Exposed,
        fresh: Value::Null,
        updated: Value::Null,
        follows: None,
    });
    let exposures = exposures.collect();
    Ok((SkewReport { cluster: Some(cluster), risks, ..SkewReport::default() }, exposures))
}

/// A verdict is a status with its evidence.
type Verdict = (Status, Vec<String>);

fn known(holds: bool, evidence: String) -> Verdict {
    (if holds { Status::Exposed } else { Status::Clear }, vec![evidence])
}

fn not_collected(what: impl std::fmt::Display) -> Verdict {
    (Status::Unknown, vec![format!("not collected: {what}")])
}

struct Evaluator<'a> {
    gather: &'a Gather,
    cluster: &'a Cluster,
    masks: Masks<'a>,
    boot_images: Vec<&'a str>,
}

impl Evaluator<'_> {
    fn evaluate(&self, condition: &Condition) -> Verdict {
        use Status::{Clear, Exposed, Unknown};
        match condition {
            Condition::All(parts) => self.strongest(parts, [Clear, Unknown, Exposed]),
            Condition::Any(parts) => self.strongest(parts, [Exposed, Unknown, Clear]),
            Condition::First(parts) => {
                // What could not be told stays in the evidence, since it would have been the better proof.
                let mut verdict = (Unknown, Vec::new());
                for (status, evidence) in parts.iter().map(|part| self.evaluate(part)) {
                    verdict.0 = status;
                    verdict.1.extend(evidence);
                    if status != Unknown {
                        break;
                    }
                }
                verdict
            }
            Condition::Needs(part) => match self.evaluate(part) {
                (Exposed, evidence) => (Unknown, evidence),
                other => other,
            },
            Condition::Trait { name, is } => match self.cluster.traits.get(name) {
                Some(value) => known(value == is, format!("the {name} is {value}")),
                None => not_collected(format_args!("the {name}")),
            },
            Condition::BornBefore(release) => self.born_before(*release),
            Condition::BootImageBefore(release) => self.boot_image_before(*release),
            Condition::Has(probe) => self.probe(probe, true),
            Condition::Lacks(probe) => self.probe(probe, false),
            Condition::Absent(scope) => match self.gather.within(scope).next() {
                Some(object) => known(false, format!("{} exists", object.id)),
                None => self.none_of(scope, true),
            },
            Condition::PayloadFolder(name) => self.payload_folder(&name.0),
        }
    }

    fn strongest(&self, parts: &[Condition], order: [Status; 3]) -> Verdict {
        let verdicts: Vec<_> = parts.iter().map(|part| self.evaluate(part)).collect();
        let status = order.into_iter().find(|status| verdicts.iter().any(|it| it.0 == *status));
        let evidence = verdicts.into_iter().filter(|it| Some(it.0) == status).flat_map(|it| it.1);
        (status.unwrap_or(Status::Unknown), evidence.collect())
    }

    fn born_before(&self, release: Release) -> Verdict {
        let (Some((earliest, latest)), Some(name)) = (self.cluster.birth, &self.cluster.born_in) else {
            return not_collected("the ClusterVersion's history");
        };
        let (status, evidence) = known(latest < release, format!("born in {name}"));
        (if earliest < release && release <= latest { Status::Unknown } else { status }, evidence)
    }

    fn boot_image_before(&self, release: Release) -> Verdict {
        let images =
            self.boot_images.iter().filter_map(|build| Some((Release::of_boot_image(build)?, build)));
        match images.clone().min() {
            Some((oldest, build))
                if oldest < release
                    || images.count()
                        >= self.gather.all("Node").filter(|it| it.id.group.is_empty()).count() =>
            {
                known(oldest < release, format!("the oldest boot image of a node is {build}, from {oldest}"))
            }
            _ => not_collected("every node's boot image, in the machine-config daemons' logs"),
        }
    }

    fn probe(&self, probe: &Probe, wants_match: bool) -> Verdict {
        if probe.path.text.starts_with("metadata.managedFields") && !self.gather.has_managed_fields {
            let has_own = |it: &Object| !it.body.at(&["metadata", "managedFields"]).is_null();
            if !self.gather.within(&probe.on).any(has_own) {
                return not_collected("managedFields");
            }
        }
        let is_chosen = |object: &&Object| {
            let has = |(path, value): &(Pattern, Expression)| {
                path.select(&object.body).iter().any(|it| value.0.is_match(it))
            };
            probe.only.iter().all(has) && !probe.unless.iter().any(has)
        };
        let (mut evidence, mut is_any_chosen) = (Vec::new(), false);
        for object in self.gather.within(&probe.on).filter(is_chosen) {
            is_any_chosen = true;
            let (mut masked, mut has_match) = (Vec::new(), false);
            probe.path.visit(&object.body, &mut |path, text| {
                has_match |= probe.value.0.is_match(text);
                masked.push(self.masks.value(&object.id.kind, path, &Value::Text(text.clone())).to_line());
            });
            if has_match == wants_match {
                evidence.push(match masked.join(", ") {
                    shown if shown.is_empty() => format!("{} has no {}", object.id, probe.path.text),
                    shown => format!("{} has {} = {shown}", object.id, probe.path.text),
                });
            }
        }
        let has_gaps = self.has_gaps(&probe.on);
        match evidence.is_empty() {
            false => (Status::Exposed, evidence),
            true if has_gaps => not_collected(describe(&probe.on)),
            true if is_any_chosen => {
                known(false, format!("{} is as it should be in {}", probe.path.text, describe(&probe.on)))
            }
            true if probe.only.is_some() || probe.unless.is_some() => {
                not_collected(format_args!("a {} that would show it", describe(&probe.on)))
            }
            true => self.none_of(&probe.on, false),
        }
    }

    fn has_gaps(&self, scope: &Scope) -> bool {
        self.gather.with_gaps.iter().any(|collection| scope.touches(collection))
    }

    fn none_of(&self, scope: &Scope, holds: bool) -> Verdict {
        match !self.has_gaps(scope) && self.gather.complete.iter().any(|collection| scope.touches(collection))
        {
            true => known(holds, format!("there is no {}", describe(scope))),
            false => not_collected(describe(scope)),
        }
    }

    fn payload_folder(&self, name: &Regex) -> Verdict {
        let entries = history(self.gather);
        // The release that a cluster was installed with is not downloaded.
        let updates = &entries[..entries.len().saturating_sub(usize::from(!is_pruned(self.gather)))];
        let folders = updates.iter().filter_map(|entry| {
            let folder = BASE64_URL_SAFE_NO_PAD.encode(Md5::digest(entry.get("image").as_str()));
            let version = entry.get("version").as_str();
            name.is_match(&folder)
                .then(|| format!("the update to {version} made /etc/cvo/updatepayloads/{folder}"))
        });
        match folders.collect::<BTreeSet<_>>() {
            found if !found.is_empty() => (Status::Exposed, found.into_iter().collect()),
            _ if entries.is_empty() || is_pruned(self.gather) => not_collected("the whole update history"),
            _ => known(false, format!("none of {} updates made such a folder", updates.len())),
        }
    }
}

fn describe(scope: &Scope) -> String {
    let either = |globs: &[Glob]| globs.iter().map(Glob::to_string).collect::<Vec<_>>().join(" or ");
    let kinds: Vec<_> = scope.kinds.iter().map(|it| it.text.as_str()).collect();
    let within = if scope.namespaces.is_empty() { "" } else { " in " };
    let named = format!("{} {}", kinds.join(" or "), either(&scope.names));
    format!("{}{within}{}", named.trim(), either(&scope.namespaces))
}
