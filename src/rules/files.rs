//! Loads and checks the rule files, which `docs/how-to/skew.md` describes.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use serde::Deserialize;

use crate::parts::{Expression, Reason, Scope};
use crate::path::{Glob, Pattern};
use crate::risk::{Condition, Risk};
use crate::versioned;

const FORMAT: u32 = 1;
const BUILT_IN: [&str; 5] = [
    include_str!("cluster.toml"),
    include_str!("noise.toml"),
    include_str!("follows.toml"),
    include_str!("masks.toml"),
    include_str!("risks.toml"),
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    #[serde(rename = "version", deserialize_with = "sluice_api::number::lenient")]
    _version: u32,
    #[serde(rename = "trait")]
    pub traits: Vec<Trait>,
    pub identity: Vec<IdentityRule>,
    pub skip: Vec<RuleSelection>,
    pub complete: Vec<RuleSelection>,
    pub revision: Vec<RuleSelection>,
    pub superseded: Vec<Superseded>,
    pub field: Vec<FieldRule>,
    pub rewrite: Vec<Rewrite>,
    pub list_key: Vec<ListKey>,
    pub follows: Vec<Follows>,
    pub mask: Vec<Mask>,
    pub risk: Vec<Risk>,
    pub kernel_argument: Vec<KernelArgument>,
    /// These are the reasons of the user's rules that hide differences.
    #[serde(skip)]
    pub added: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RuleSelection {
    pub on: Scope,
    pub reason: Reason,
}

/// Two clusters must share a trait to be comparable.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trait {
    pub name: String,
    pub on: Scope,
    /// The first path that has a value decides.
    pub paths: Vec<Pattern>,
    pub default: Option<String>,
    pub reason: Reason,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IdentityRule {
    pub on: Scope,
    pub paths: Vec<Pattern>,
    /// Only values that match this pattern are identities.
    pub pattern: Option<Expression>,
    /// `{role}` stands for the object's role.
    #[serde(rename = "as")]
    pub placeholder: String,
    pub reason: Reason,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Superseded {
    pub on: Scope,
    pub unless_named_by: Scope,
    pub at: Pattern,
    pub reason: Reason,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FieldRule {
    #[serde(default)]
    pub on: Scope,
    pub paths: Vec<Pattern>,
    pub treat: Treatment,
    pub reason: Reason,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Treatment {
    Ignore,
    Presence,
    Keep,
    KeepEmpty,
    Ordered,
    Distinct,
    Quantity,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rewrite {
    #[serde(default)]
    pub on: Scope,
    /// A rewrite with no paths applies to every name, key and value.
    #[serde(default)]
    pub paths: Vec<Pattern>,
    pub pattern: Expression,
    pub to: String,
    pub reason: Reason,
}

impl Rewrite {
    /// Finds a group that `to` uses and the pattern lacks. The regex crate would silently put nothing in its place.
    fn unknown_group(&self) -> Option<&str> {
        let is_known = |name: &str| {
            self.pattern
                .0
                .capture_names()
                .enumerate()
                .any(|(at, it)| it == Some(name) || at.to_string() == name)
        };
        let names = self.to.split('$').skip(1).map(|it| it.trim_start_matches('{'));
        let mut names = names.filter_map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_').next());
        names.find(|name| !name.is_empty() && !is_known(name))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListKey {
    pub fields: Vec<String>,
    #[serde(rename = "reason")]
    _reason: Reason,
}

/// This rule picks out differences that follow from a trait that the clusters do not share. Every condition that is
/// given must hold.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Follows {
    pub from: String,
    /// One of the clusters has this value of the trait.
    pub when: Option<String>,
    #[serde(default)]
    pub on: Scope,
    #[serde(default)]
    pub paths: Vec<Pattern>,
    pub mentions: Option<Expression>,
    pub same_without: Option<Expression>,
    pub reason: Reason,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mask {
    pub key: Option<Expression>,
    pub text: Option<Expression>,
    #[serde(default)]
    pub if_random: bool,
    #[serde(rename = "reason")]
    _reason: Reason,
}

/// These kernel arguments differ from node to node.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KernelArgument {
    pub names: Vec<Glob>,
    #[serde(rename = "reason")]
    _reason: Reason,
}

impl Rules {
    /// Loads the built-in rules, and then those of the files.
    pub fn load(files: &[PathBuf]) -> Result<Self> {
        let mut rules = Self::default();
        // Compiling the rules' patterns takes long enough to be worth doing in parallel.
        for more in BUILT_IN.par_iter().map(|text| toml::from_str(text)).collect::<Vec<_>>() {
            rules.add(more?).context("a built-in rule is wrong")?;
        }
        for path in files {
            let more: Self = versioned::read(path, FORMAT)?;
            let reasons =
                more.skip.iter().map(|it| &it.reason).chain(more.rewrite.iter().map(|it| &it.reason));
            let hiding =
                more.field.iter().filter(|it| matches!(it.treat, Treatment::Ignore | Treatment::Presence));
            rules.added.extend(reasons.chain(hiding.map(|it| &it.reason)).map(|reason| reason.0.clone()));
            rules.add(more).with_context(|| path.display().to_string())?;
        }
        Ok(rules)
    }

    fn add(&mut self, more: Self) -> Result<()> {
        let wrong = |reason: &Reason, fault: &str| bail!("the rule \"{}\" {fault}", reason.0);
        if let Some(rule) = more.skip.iter().find(|rule| rule.on.is_everything()) {
            wrong(&rule.reason, "would skip every object\n  Give it kinds, namespaces, names or labels.")?;
        }
        if let Some(rule) = more.field.iter().find(|rule| rule.paths.is_empty()) {
            wrong(&rule.reason, "has no paths\n  Name the fields that it is about.")?;
        }
        for rule in &more.rewrite {
            if let Some(group) = rule.unknown_group() {
                wrong(
                    &rule.reason,
                    &format!("uses ${group}, which its pattern lacks\n  Write a group as ${{1}}."),
                )?;
            }
        }
        if let Some(rule) = more.rewrite.iter().find(|it| it.paths.is_empty() && !it.on.is_everything()) {
            wrong(&rule.reason, "has `on` but no paths\n  Add paths = [\"*\"] for the whole object.")?;
        }
        if let Some(rule) = more.risk.iter().find(|rule| rule.has_no_condition()) {
            wrong(&rule.reason, "has no condition\n  Give it `when`, `host` or both.")?;
        }
        ensure!(
            more.mask.iter().all(|it| it.key.is_some() || it.text.is_some()),
            "a mask has no key or text"
        );
        macro_rules! append {
            ($($table:ident),*) => { $(self.$table.extend(more.$table);)* };
        }
        append!(
            traits,
            identity,
            skip,
            complete,
            revision,
            superseded,
            field,
            rewrite,
            list_key,
            follows,
            mask,
            risk,
            kernel_argument
        );
        let named = self.risk.iter().flat_map(|risk| &risk.when).flat_map(Condition::traits);
        for name in named.chain(self.follows.iter().map(|rule| rule.from.as_str())) {
            let known: Vec<&str> = self.traits.iter().map(|it| it.name.as_str()).collect();
            ensure!(known.contains(&name), "there is no trait `{name}`\n  Use one of: {}.", known.join(", "));
        }
        Ok(())
    }
}
