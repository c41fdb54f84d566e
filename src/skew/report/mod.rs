//! Holds the one result that every format of the report is made from.

pub mod html;
pub mod junit;
pub mod text;

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;
use jiff::civil::Date;
use serde::Serialize;
use sluice_rules::layout::ObjectId;

use crate::cluster::Cluster;
use crate::finding::{self, Difference, DifferenceKind, Exception, Finding};
use crate::gather::Damage;

#[derive(Default, Serialize)]
pub struct SkewReport {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fresh: Option<Cluster>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub updated: Option<Cluster>,
    /// `skew check` looks at only this one cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<Cluster>,
    pub mismatches: Vec<Mismatch>,
    /// These findings fail the run.
    pub findings: Vec<Finding>,
    pub excepted: Vec<Finding>,
    pub set_apart: Vec<Finding>,
    pub risks: Vec<Assessment>,
    pub not_collected: Vec<NotCollected>,
    pub expired_exceptions: Vec<Exception>,
    pub unused_exceptions: Vec<Exception>,
    pub warnings: Vec<String>,
    pub ignored: Vec<Ignored>,
}

#[derive(Serialize)]
pub struct Mismatch {
    pub name: String,
    pub fresh: String,
    pub updated: String,
    pub reason: String,
}

#[derive(Serialize)]
pub struct NotCollected {
    #[serde(flatten)]
    pub object: ObjectId,
    pub from: &'static str,
}

#[derive(Serialize)]
pub struct Ignored {
    pub reason: String,
    pub places: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Exposed,
    Unknown,
    Clear,
}

#[derive(Serialize)]
pub struct Assessment {
    pub name: String,
    pub status: Status,
    pub evidence: Vec<String>,
    pub reason: String,
    pub updates: String,
    pub link: String,
}

/// A section is a titled part of the report, as people read it.
pub struct Section {
    pub title: String,
    pub severity: Severity,
    /// Each entry has a heading, and the lines under it.
    pub entries: Vec<(String, Vec<String>)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Severity {
    Fails,
    Notice,
    /// A terminal shows only how many there are, unless it is asked to explain.
    Background,
}

impl SkewReport {
    /// Groups the differences, and sorts them into those that fail the run and those that do not.
    pub fn review(
        &mut self,
        differences: Vec<Difference>,
        exceptions: &[Exception],
        today: Date,
    ) -> Result<()> {
        let is_expired = |it: &Exception| it.expires.is_some_and(|last| last < today);
        let by_id: HashMap<_, _> = exceptions.iter().map(|it| (it.id.as_str(), it)).collect();
        let mut used = HashSet::new();
        let findings = finding::group(differences, |ids| {
            let found = ids.map(|id| by_id.get(id).copied());
            used.extend(found.iter().flatten().map(|it| &it.id));
            found.into_iter().flatten().min_by_key(|it| is_expired(it))
        })?;
        for finding in findings {
            match &finding.exception {
                _ if finding.follows_from.is_some() => self.set_apart.push(finding),
                Some(exception) if !is_expired(exception) => self.excepted.push(finding),
                _ => self.findings.push(finding),
            }
        }
        let ambiguous = self.clusters().flat_map(|(_, Cluster { source, ambiguous, .. })| {
            ambiguous.iter().map(move |id| {
                format!("{source}: two files disagree on one version of {id}, and the first by name was used")
            })
        });
        let ambiguous: Vec<_> = ambiguous.collect();
        self.warnings.extend(ambiguous);
        self.expired_exceptions = exceptions.iter().filter(|it| is_expired(it)).cloned().collect();
        self.unused_exceptions = exceptions.iter().filter(|it| !used.contains(&it.id)).cloned().collect();
        Ok(())
    }

    pub fn fails(&self) -> bool {
        !self.findings.is_empty() || !self.expired_exceptions.is_empty()
    }

    fn clusters(&self) -> impl Iterator<Item = (&'static str, &Cluster)> {
        let all = [("Fresh", &self.fresh), ("Updated", &self.updated), ("Cluster", &self.cluster)];
        all.into_iter().filter_map(|(label, cluster)| Some((label, cluster.as_ref()?)))
    }

    /// Returns each damaged file, with a line that names it.
    pub fn damage(&self) -> impl Iterator<Item = (String, &Damage)> {
        self.clusters().flat_map(|(_, cluster)| {
            cluster.damaged.iter().map(|it| (format!("{}: {}: {}", cluster.source, it.file, it.problem), it))
        })
    }

    fn header(&self) -> Vec<String> {
        let clusters = self.clusters().map(|(label, cluster)| format!("{label} {}", cluster.describe()));
        let mismatches = self.mismatches.iter().map(|Mismatch { name, fresh, updated, reason }| {
            format!("The {name} differs: {fresh} and {updated}. {reason}")
        });
        clusters.chain(mismatches).collect()
    }

    fn summary(&self) -> String {
        let (found, excepted, apart) = (self.findings.len(), self.excepted.len(), self.set_apart.len());
        format!(
            "{found} finding{}, {excepted} excepted, {apart} set apart",
            if found == 1 { "" } else { "s" }
        )
    }

    fn entry(&self, finding: &Finding) -> (String, Vec<String>) {
        let mut lines = Vec::new();
        for (label, value) in [("fresh:  ", &finding.fresh), ("updated:", &finding.updated)] {
            let values = if value.items().is_empty() { std::slice::from_ref(value) } else { value.items() };
            lines.extend(
                values.iter().filter(|it| !it.is_null()).map(|it| format!("{label} {}", it.to_line())),
            );
        }
        if finding.objects.len() > 1 {
            lines
                .extend(finding.objects.iter().map(|member| format!("in {} ({})", member.object, member.id)));
        }
        for risk in self
            .risks
            .iter()
            .filter(|it| finding.change == DifferenceKind::Exposed && it.name == finding.object.name)
        {
            lines.extend([risk.reason.clone(), format!("breaks updates {}: {}", risk.updates, risk.link)]);
            lines.extend(risk.evidence.iter().map(|evidence| format!("evidence: {evidence}")));
        }
        lines.extend(finding.reason.clone());
        lines.extend(finding.exception.as_ref().map(terms));
        (format!("{} {}", finding.id, finding.title()), lines)
    }

    fn sections(&self) -> Vec<Section> {
        use Severity::{Background, Fails, Notice};
        let section = |title: &str, severity, entries| Section { title: title.into(), severity, entries };
        let findings = |all: &[Finding]| all.iter().map(|it| self.entry(it)).collect();
        let exceptions = |all: &[Exception]| {
            all.iter().map(|it| (format!("{} {}", it.id, it.finding), vec![terms(it)])).collect()
        };
        let risks = |status| {
            let chosen = self.risks.iter().filter(|risk| risk.status == status);
            chosen.map(|risk| (risk.name.clone(), risk.evidence.clone())).collect()
        };
        let gaps = self
            .not_collected
            .iter()
            .map(|it| (format!("{}, from the {} cluster", it.object, it.from), vec![]));
        let ignored = self.ignored.iter().map(|it| (it.reason.clone(), it.places.iter().cloned().collect()));
        let mut sections = vec![
            section("Findings", Fails, findings(&self.findings)),
            section("Expired exceptions", Fails, exceptions(&self.expired_exceptions)),
            section("Unused exceptions", Notice, exceptions(&self.unused_exceptions)),
            section("Risks that are unknown", Notice, risks(Status::Unknown)),
            section("Risks that are clear", Background, risks(Status::Clear)),
            section("Excepted", Background, findings(&self.excepted)),
        ];
        for Mismatch { name, .. } in &self.mismatches {
            let following = self.set_apart.iter().filter(|it| it.follows_from.as_ref() == Some(name));
            let entries = following.map(|it| self.entry(it)).collect();
            sections.push(section(&format!("Put down to the {name}"), Background, entries));
        }
        sections.push(section("Not collected", Background, gaps.collect()));
        sections.push(section("Ignored", Background, ignored.collect()));
        sections.retain(|section| !section.entries.is_empty());
        sections
    }
}

fn terms(Exception { owner, reason, link, expires, .. }: &Exception) -> String {
    let until = expires.map(|date| format!(" until {date}")).unwrap_or_default();
    format!("excepted by {owner}{until}: {reason} ({link})")
}

/// Control characters are not allowed in XML, and would let a value forge lines of a report.
fn printable(text: &str) -> String {
    text.replace(|c: char| (c.is_control() && c != '\t') || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}
