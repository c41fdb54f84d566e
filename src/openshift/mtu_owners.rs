//! This module finds the kernel arguments, and the files and units of MachineConfigs, that give links their
//! MTU at boot.

use std::path::Path;

use anyhow::Result;
use regex::Regex;
use sluice_api::encoded::decode;
use sluice_api::kinds::mtu::Owner;

use crate::resources::machine_config::MachineConfig;

pub const SIZE: &str = r"(?i)mtu(?:bytes|_request)?[^0-9a-z\n]{1,4}([0-9]{3,5})\b";
const PROFILES: &str = "/etc/NetworkManager/system-connections";
pub const NMSTATE_SCRIPT: &str = "/usr/local/bin/sluice-nmstate-mtu";
/// These scripts own no MTU. They follow the one that they find, a migration, or another file.
const PLATFORM: [&str; 5] = [
    "configure-ovs.sh",
    "nmstate-configuration.sh",
    "mtu-migration.sh",
    "mtu-migration.service",
    "sluice-nmstate-mtu",
];

/// Finds the owners for a node that has no agent, in its pool's rendered MachineConfig. NetworkManager's profiles
/// are left out, because a pod reads those on the node.
pub fn in_rendered(
    rendered: &MachineConfig,
    except: &str,
    arguments: &[String],
    links: &[String],
) -> Result<Vec<Owner>> {
    let size = Regex::new(SIZE)?;
    let files =
        rendered.files().iter().filter(|file| file.path != except && !file.path.starts_with(PROFILES));
    let files = files.filter_map(|file| Some((&file.path, decode(file.contents.source.as_ref()?)?)));
    let units = rendered.units().iter().flat_map(|unit| unit.dropins.iter().chain([unit]));
    let units = units.map(|unit| (&unit.name, unit.contents.clone()));
    let in_files =
        files.chain(units).filter_map(|(path, text)| in_file(Path::new(path), &text, links, &size));
    Ok(arguments.iter().filter_map(|it| in_argument(it, links)).chain(in_files).collect())
}

/// dracut's `ip=` has the MTU two fields after the interface, and `bond=` three.
pub fn in_argument(argument: &str, links: &[String]) -> Option<Owner> {
    let (key, value) = argument.split_once('=').filter(|(key, _)| ["ip", "bond"].contains(key))?;
    let mut fields = value.split(':');
    let link = fields.find(|field| links.iter().any(|link| link == field))?;
    let mtu = fields.nth(if key == "ip" { 1 } else { 2 })?.parse().ok().filter(|mtu| *mtu > 255)?;
    Some(Owner { what: format!("the kernel argument {argument}"), link: link.into(), mtu: Some(mtu) })
}

/// A file counts if it names a link and an MTU. A link's own profile counts even with no MTU, since Sluice may not
/// add one to it.
pub fn in_file(path: &Path, text: &str, links: &[String], size: &Regex) -> Option<Owner> {
    if PLATFORM.iter().any(|own| path.ends_with(own)) {
        return None;
    }
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let text = lines.collect::<Vec<_>>().join("\n");
    let is_profile = path.starts_with(PROFILES);
    let words = || text.split(|c: char| !c.is_alphanumeric() && !"-._".contains(c));
    let names = |link: &&String| match is_profile {
        true => text.lines().any(|line| line.replace(' ', "") == format!("interface-name={link}")),
        false => words().any(|word| word == *link),
    };
    let is_default_for_all = text.contains("ethernet.mtu") && !text.contains("match-device");
    let link = links.iter().rfind(|link| is_default_for_all || names(link))?;
    // A file for several links may state several sizes. The first after the link's name is the likeliest.
    let rest = text.find(link.as_str()).map_or("", |at| &text[at..]);
    let mtu = size.captures(rest).or(size.captures(&text)).and_then(|found| found[1].parse().ok());
    let is_bond_member = is_profile && text.contains("-type=bond");
    let counts =
        mtu.is_some() || (is_profile && !is_bond_member) || words().any(|it| it.eq_ignore_ascii_case("mtu"));
    counts.then(|| Owner { what: format!("a MachineConfig's {}", path.display()), link: link.clone(), mtu })
}
