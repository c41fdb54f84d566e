//! Sends locally made packets to the clamp's tables. Each routing rule that leads to a copied table gets a copy too,
//! which has the same selectors and comes just before it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage, RulePortRange};
use netlink_packet_route::{AddressFamily, IpProtocol, RouteNetlinkMessage as Message};
use nix::errno::Errno;
use rtnetlink::packet_core::{NLM_F_CREATE, Nla};
use sluice_host::netlink::{MAIN_TABLE, Netlink};

use super::tables::{PROTOCOL, TableId, copy_of};

/// The kernel's own rule for the main table has this priority.
const MAIN_PRIORITY: u32 = 32766;

/// Rules are grouped by family and priority. Within a group they apply in the order in which they were added.
type Groups = BTreeMap<(u8, u32), Vec<RuleMessage>>;

pub fn is_ours(rule: &RuleMessage) -> bool {
    rule.attributes.contains(&RuleAttribute::Protocol(PROTOCOL))
}

fn grouped<'a>(rules: impl Iterator<Item = &'a RuleMessage>) -> Groups {
    let mut groups = Groups::new();
    for rule in rules {
        let priority = rule.attributes.iter().find_map(|attribute| match attribute {
            RuleAttribute::Priority(priority) => Some(*priority),
            _ => None,
        });
        groups.entry((rule.header.family.into(), priority.unwrap_or(0))).or_default().push(normalise(rule));
    }
    groups
}

/// Groups other owners' rules, leaving out those that only forwarded packets can match.
fn for_local_packets(rules: &[RuleMessage]) -> Groups {
    let is_for_another_link = |it: &RuleAttribute| matches!(it, RuleAttribute::Iifname(name) if name != "lo");
    grouped(
        rules
            .iter()
            .filter(|rule| !is_ours(rule))
            .filter(|rule| is_inverted(rule) || !rule.attributes.iter().any(is_for_another_link)),
    )
}

fn is_inverted(rule: &RuleMessage) -> bool {
    rule.header.flags.contains(RuleFlags::Invert)
}

fn is_for_vrfs(rule: &RuleMessage) -> bool {
    rule.attributes.contains(&RuleAttribute::L3MDev(true))
}

fn table_of(rule: &RuleMessage) -> Option<TableId> {
    let table = rule.attributes.iter().find_map(|attribute| match attribute {
        RuleAttribute::Table(table) => Some((rule.header.family.into(), *table)),
        _ => None,
    });
    table.filter(|_| rule.header.action == RuleAction::ToTable)
}

/// Splits a group into the rules that can be copied, and the rest. No priority comes before 0, and a copy of an
/// inverted rule would catch forwarded packets. A copy of a later rule would overtake such a rule.
fn split(priority: u32, group: &[RuleMessage]) -> (&[RuleMessage], &[RuleMessage]) {
    let first_fixed = group.iter().position(|rule| priority == 0 || is_inverted(rule) || is_for_vrfs(rule));
    group.split_at(first_fixed.unwrap_or(group.len()))
}

/// Returns the tables that a rule leads to which can be copied.
pub fn tables_to_copy(rules: &[RuleMessage]) -> BTreeSet<TableId> {
    let groups = for_local_packets(rules);
    let copied = groups.iter().flat_map(|((_, priority), group)| split(*priority, group).0);
    copied.filter_map(table_of).collect()
}

/// Says whether locally made packets can reach the table with no clamp.
pub fn bypasses_the_clamp(rules: &[RuleMessage], table: TableId) -> bool {
    let groups = for_local_packets(rules);
    let mut fixed = groups.iter().flat_map(|((_, priority), group)| split(*priority, group).1);
    // A VRF's table is named by its device, and by no rule.
    let is_named = groups.values().flatten().any(|rule| table_of(rule) == Some(table));
    fixed.any(|rule| table_of(rule) == Some(table) || (is_for_vrfs(rule) && !is_named))
}

/// Returns the rules that lead to the copies of the tables in `copied`.
fn wanted(rules: &[RuleMessage], copied: &BTreeSet<TableId>, exempt_ports: &BTreeSet<u16>) -> Groups {
    let mut wanted = Groups::new();
    for ((family, priority), group) in for_local_packets(rules) {
        let copy_for = |rule: &RuleMessage| copy_of(table_of(rule).filter(|it| copied.contains(it))?.1);
        let group = split(priority, &group).0;
        let Some(last) = group.iter().rposition(|rule| copy_for(rule).is_some()) else { continue };
        let exemptions = exempt_ports.iter().map(|port| exemption(family.into(), *port, priority));
        // Earlier rules of the same priority are copied whatever they do, so that they still come first.
        let copies = group[..=last].iter().map(|rule| {
            let mut copy = rule.clone();
            set(&mut copy, RuleAttribute::Iifname("lo".into()));
            copy_for(rule).into_iter().for_each(|table| set(&mut copy, RuleAttribute::Table(table)));
            copy
        });
        let own = exemptions.chain(copies).map(|mut rule| {
            set(&mut rule, RuleAttribute::Priority(priority - 1));
            set(&mut rule, RuleAttribute::Protocol(PROTOCOL));
            normalise(&rule)
        });
        wanted.insert((family, priority - 1), own.collect());
    }
    wanted
}

/// Builds the rule that takes a tunnel's packets past the copies, to the original rules at `priority`.
fn exemption(family: AddressFamily, port: u16, priority: u32) -> RuleMessage {
    let (action, target) = match priority {
        MAIN_PRIORITY => (RuleAction::ToTable, RuleAttribute::Table(MAIN_TABLE)),
        _ => (RuleAction::Goto, RuleAttribute::Goto(priority)),
    };
    let mut rule = RuleMessage::default();
    (rule.header.family, rule.header.action) = (family, action);
    let ports = RuleAttribute::DestinationPortRange(RulePortRange { start: port, end: port });
    rule.attributes = vec![RuleAttribute::IpProtocol(IpProtocol::Udp), ports, target];
    rule
}

fn set(rule: &mut RuleMessage, attribute: RuleAttribute) {
    rule.attributes.retain(|old| old.kind() != attribute.kind());
    rule.attributes.push(attribute);
}

/// Leaves out the state and the defaults that the kernel adds to a dumped rule.
fn normalise(rule: &RuleMessage) -> RuleMessage {
    let mut rule = rule.clone();
    rule.header.table = 0;
    rule.header.flags &= RuleFlags::Invert;
    rule.attributes
        .retain(|it| !matches!(it, RuleAttribute::Table(0) | RuleAttribute::SuppressPrefixLen(u32::MAX)));
    rule.attributes.sort_by_key(Nla::kind);
    rule
}

/// Newer kernels add attributes of their own, such as a port's mask, so unknown ones count only if they are wanted.
fn reads_as(present: &RuleMessage, wanted: &RuleMessage) -> bool {
    let counts = |it: &&RuleAttribute| {
        !matches!(it, RuleAttribute::Other(_)) || wanted.attributes.iter().any(|own| own.kind() == it.kind())
    };
    present.header == wanted.header && present.attributes.iter().filter(counts).eq(&wanted.attributes)
}

/// Makes Sluice's rules lead to the copies of the tables in `copied`, and says whether anything had to change.
pub async fn enforce(
    namespace: &Netlink,
    rules: &[RuleMessage],
    copied: &BTreeSet<TableId>,
    exempt_ports: &BTreeSet<u16>,
) -> Result<bool> {
    let mut wanted = wanted(rules, copied, exempt_ports);
    let mut present = grouped(rules.iter().filter(|rule| is_ours(rule)));
    let mut changed = false;
    for key in BTreeSet::from_iter(wanted.keys().chain(present.keys()).copied()) {
        let [new, old] = [&mut wanted, &mut present].map(|groups| groups.remove(&key).unwrap_or_default());
        if old.len() == new.len() && old.iter().zip(&new).all(|(old, new)| reads_as(old, new)) {
            continue;
        }
        changed = true;
        // A deletion takes the oldest match. So the new group goes in whole behind the old, and the old goes from its
        // end, which keeps an exemption before the clamp at every moment.
        for rule in new {
            let added = namespace.change(Message::NewRule(rule), NLM_F_CREATE).await;
            added.context("cannot add a routing rule")?;
        }
        for rule in old.into_iter().rev() {
            match namespace.change(Message::DelRule(rule), 0).await {
                // A rule also matches those with more selectors, so this one may have gone in place of another. The
                // next pass finds that other.
                Err(error) if error.raw_os_error() == Some(Errno::ENOENT as i32) => (),
                deleted => deleted.context("cannot delete a routing rule")?,
            }
        }
    }
    Ok(changed)
}
