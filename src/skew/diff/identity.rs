//! Replaces a cluster's own ids, domains, node names and addresses with placeholders.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use ipnet::IpNet;
use regex::{Captures, Regex};
use sluice_rules::Rules;

use crate::gather::{Gather, Object};

/// Both clusters' identities are replaced on both sides, so that equal text always stays equal.
pub struct Identities<'a> {
    finder: AhoCorasick,
    /// Each of the finder's patterns has a placeholder, and its rule's reason.
    placeholders: Vec<(String, &'a str)>,
    networks: BTreeSet<IpNet>,
    address: Regex,
    /// These placeholders stand for any number of nodes.
    pub roles: BTreeSet<String>,
}

impl<'a> Identities<'a> {
    pub fn of(gathers: [&Gather; 2], rules: &'a Rules) -> Result<Self> {
        let (mut names, mut networks, mut roles) = (BTreeMap::new(), BTreeSet::new(), BTreeSet::new());
        for rule in &rules.identity {
            for object in gathers.iter().flat_map(|gather| gather.within(&rule.on)) {
                let placeholder = rule.placeholder.replace("{role}", role(object));
                roles.extend((placeholder != rule.placeholder).then(|| placeholder.clone()));
                let texts = rule.paths.iter().flat_map(|path| path.select(&object.body));
                for text in texts.filter(|text| rule.pattern.iter().all(|it| it.0.is_match(text))) {
                    if let Ok(address) = text.parse::<IpAddr>() {
                        // The bootstrap machine, gateways and load balancers are nodes' neighbours.
                        networks
                            .insert(IpNet::new(address, if address.is_ipv4() { 16 } else { 64 })?.trunc());
                    } else if let Ok(network) = text.parse() {
                        networks.insert(network);
                    } else if text.len() > 1 && text.contains(char::is_alphabetic) {
                        // A number or a letter would be found everywhere.
                        // The second form is how etcd's environment variables spell a name.
                        for name in [text.replace(['-', '.'], "_").into(), text] {
                            names.entry(name).or_insert((placeholder.clone(), rule.reason.0.as_str()));
                        }
                    }
                }
            }
        }
        Ok(Self {
            finder: AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(names.keys())?,
            placeholders: names.into_values().collect(),
            networks,
            address: Regex::new(
                r"(?-u)\b(\d{1,3}(?:\.\d{1,3}){3}|[0-9a-f]{4}(?::[0-9a-f]{0,4}){2,7})\b(/\d{1,3}\b)?",
            )?,
            roles,
        })
    }

    /// `used` is told the reason of each replacement.
    pub fn replace<'t>(&self, text: &'t str, used: &mut impl FnMut(&'a str)) -> Cow<'t, str> {
        let (mut replaced, mut done) = (String::new(), 0);
        let is_word = |index: usize| text.as_bytes().get(index).is_some_and(u8::is_ascii_alphanumeric);
        for found in self.finder.find_iter(text) {
            if !is_word(found.start().wrapping_sub(1)) && !is_word(found.end()) {
                let (placeholder, reason) = &self.placeholders[found.pattern()];
                replaced.extend([&text[done..found.start()], placeholder]);
                done = found.end();
                used(reason);
            }
        }
        let text = if done == 0 { Cow::Borrowed(text) } else { Cow::Owned(replaced + &text[done..]) };
        if !self.address.is_match(&text) {
            return text;
        }
        let fold = |found: &Captures| match (found.get(2), self.address(&found[1])) {
            (None, Some(placeholder)) => {
                used("The address is in one of the cluster's own networks.");
                placeholder.to_owned()
            }
            _ => found[0].to_owned(),
        };
        self.address.replace_all(&text, fold).into_owned().into()
    }

    /// The keys of etcd's endpoint list are addresses in base64.
    pub fn encoded_address(&self, key: &str) -> Option<&'static str> {
        let mut buffer = [0; 48];
        let length = BASE64_STANDARD_NO_PAD.decode_slice(key.trim_end_matches('='), &mut buffer).ok()?;
        self.address(str::from_utf8(&buffer[..length]).ok()?)
    }

    fn address(&self, text: &str) -> Option<&'static str> {
        let address: IpAddr = text.parse().ok()?;
        let is_own = self.networks.iter().any(|network| network.contains(&address));
        is_own.then_some(if address.is_ipv4() { "<ipv4>" } else { "<ipv6>" })
    }
}

/// There are only two roles, so that a node and its Machine always agree.
fn role(object: &Object) -> &'static str {
    let is_master = object.body.at(&["metadata", "labels"]).entries().iter().any(|(key, value)| {
        let role = match key.as_str() {
            "machine.openshift.io/cluster-api-machine-role" => Some(value.as_str()),
            key => key.strip_prefix("node-role.kubernetes.io/"),
        };
        matches!(role, Some("master" | "control-plane"))
    });
    if is_master { "master" } else { "worker" }
}
