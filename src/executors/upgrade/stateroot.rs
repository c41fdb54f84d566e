//! This module builds the new stateroot from a mounted seed. It unpacks /var while the ostree commit is imported.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use sluice_api::kinds::upgrade::Target;
use sluice_host::grub::TRIAL_VARIABLE;
use sluice_host::install_domain::InstallDomain;
use sluice_host::machine_config::MachineConfig;
use sluice_host::{archive, mounts};
use sluice_os::{document, file};

use super::fallback;
use super::seed::contents::{Seed, is_checksum};
use super::session::UpgradeSession;
use super::tree::Tree;

/// This folder is beside the journal, and so on the repository's file system, where an import only makes links.
pub const WORK: &str = "work";

pub fn build(session: &mut UpgradeSession, seed: &Seed, target: &Target) -> Result<()> {
    let (root, name, work) = (session.root, target.stateroot(), session.journal.dir().join(WORK));
    session.record.made.stateroot = Some(name.clone());
    session.begin("unpacking the seed")?;
    let domain = InstallDomain::open(root)?;
    let unpack = |part: &str, into: &Path| {
        let is_inside = |path: &Path| {
            ensure!(
                path.starts_with(part) || path.as_os_str().is_empty(),
                "the path {path:?} is not in /{part}"
            );
            Ok(path.starts_with(part))
        };
        archive::unpack(&|tar| domain.output(tar), &seed.dir.join(format!("{part}.tgz")), into, is_inside)
    };
    mounts::writable(root, || {
        fs::create_dir_all(work.join("repo")).with_context(|| format!("cannot make {}", work.display()))?;
        stage(&session.ostree.repo(), seed, &domain, &work.join("repo"))?;
        // Unpacking keeps two cores busy and the import only one, so /var waits for the import.
        // It is unpacked outside the stateroot, since deploying may relabel the stateroot's own.
        std::thread::scope(|scope| {
            let var = scope.spawn(|| unpack("var", &work));
            let deployed = import(session, seed, &domain, &work.join("repo"))
                .and_then(|()| deploy(session, seed, &domain, target, &work));
            var.join().map_err(|_| anyhow!("a thread panicked"))?.and(deployed)
        })?;

        session.begin("filling the stateroot")?;
        let tree = Tree::of(&session.ostree, &session.ostree.first_in(&name)?.deployment);
        unpack("etc", &tree.deployment)?;
        seed.deletions.iter().try_for_each(|path| tree.remove(path))?;
        let var = tree.stateroot.join("var");
        fill_gaps(&work.join("var"), &var)
            .and_then(|()| fs::remove_dir_all(&var))
            .and_then(|()| fs::rename(work.join("var"), &var))
            .context("cannot move the seed's /var into place")?;
        file::remove(&work)?;
        mounts::flush(&var)
    })
}

/// Unpacks the seed's repository, less the files that the node has already.
fn stage(repo: &Path, seed: &Seed, domain: &InstallDomain, staged: &Path) -> Result<()> {
    let is_new = |path: &Path| {
        Ok(path.extension().is_none_or(|it| it != "file") || repo.join(path).symlink_metadata().is_err())
    };
    archive::unpack(&|tar| domain.output(tar), &seed.dir.join("ostree.tgz"), staged, is_new)
}

fn import(session: &mut UpgradeSession, seed: &Seed, domain: &InstallDomain, staged: &Path) -> Result<()> {
    let repo = session.ostree.repo();
    // rpm-ostree needs the seed's base commit, packages and image layers too. No ref that the running system has, or
    // that ostree and rpm-ostree number by themselves, is ever written: that would let its own commits be pruned.
    let (mut wanted, heads) = (vec![seed.commit.clone()], staged.join("refs/heads"));
    for found in walkdir::WalkDir::new(&heads).into_iter().flatten().filter(|it| it.file_type().is_file()) {
        let name = found.path().strip_prefix(&heads)?.to_string_lossy().into_owned();
        if name.starts_with("ostree/container/") || name.starts_with("rpmostree/") {
            if name.starts_with("rpmostree/base/") || repo.join("refs/heads").join(&name).exists() {
                wanted.extend(
                    Some(document::read_text(found.path())?.trim().to_owned()).filter(|it| is_checksum(it)),
                );
            } else {
                session.record.made.refs.push(name.clone());
                wanted.push(name);
            }
        }
    }
    session.begin("importing the commit")?;
    // The source is marked untrusted, so that every object is checked against its name.
    let mut pull = session.ostree.repo_command();
    pull.args(["pull-local", "--untrusted", "--disable-verify-bindings"]).arg(staged).args(wanted);
    domain.run(&pull).context("the seed's ostree commit cannot be imported")
}

fn deploy(
    session: &mut UpgradeSession,
    seed: &Seed,
    domain: &InstallDomain,
    target: &Target,
    work: &Path,
) -> Result<()> {
    session.begin("deploying the commit")?;
    let (origin, overlay) = (work.join("origin"), work.join("overlay.img"));
    // A pin on the seed would keep this deployment from ever being cleaned up.
    let unpinned: String =
        seed.origin.split_inclusive('\n').filter(|line| !line.starts_with("pinned")).collect();
    file::replace(&origin, unpinned.as_bytes(), file::PUBLIC)?;
    file::replace(&overlay, &fallback::initrd_overlay()?, file::PUBLIC)?;
    let own = session.ostree.booted()?.arguments;
    let arguments = kernel_arguments(
        &own,
        &MachineConfig::current(session.root)?.kernel_arguments(),
        &seed.config.kernel_arguments(),
        target,
    );

    let name = target.stateroot();
    let options = [
        format!("--os={name}"),
        format!("--origin-file={}", origin.display()),
        format!("--overlay-initrd={}", overlay.display()),
    ];
    let arguments = arguments.iter().map(|it| format!("--karg-append={it}"));
    let deploy = ["deploy", "--no-prune", "--not-as-default", "--retain", &seed.commit];
    domain.run(session.ostree.admin_command().args(["os-init", &name]))?;
    domain.run(session.ostree.admin_command().args(deploy).args(options).args(arguments))?;
    session.ostree.refresh_base_refs()
}

/// The node keeps its own arguments, such as its root disk and console, and the seed's MachineConfig takes the place of
/// the old one's. `ibu=` keeps older ostrees from taking two entries with one kernel for the same.
fn kernel_arguments(
    own: &[String],
    old_config: &[&str],
    new_config: &[&str],
    target: &Target,
) -> Vec<String> {
    let is_own = |it: &&str| {
        !(it.starts_with("ostree=")
            || it.starts_with("ibu=")
            || *it == TRIAL_VARIABLE
            || old_config.contains(it)
            || new_config.contains(it))
    };
    let kept = own.iter().map(String::as_str).filter(is_own).chain(new_config.iter().copied());
    kept.map(String::from).chain([format!("ibu={}", target.version), TRIAL_VARIABLE.into()]).collect()
}

/// Moves over what ostree has put in a new /var and the seed lacks.
fn fill_gaps(seeds: &Path, skeleton: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(skeleton)? {
        let entry = entry?;
        let place = seeds.join(entry.file_name());
        match place.symlink_metadata() {
            Ok(found) if found.is_dir() && entry.file_type()?.is_dir() => fill_gaps(&place, &entry.path())?,
            Ok(_) => (),
            Err(_) => fs::rename(entry.path(), place)?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_own_arguments_stay_and_its_old_machineconfigs_go() {
        let own =
            "root=UUID=1 isolcpus=2-9 ostree=/x ibu=4.18.0 psi=0 $sluice_trial".split(' ').map(String::from);
        let target = serde_json::from_str(r#"{"image": "r.test/seed", "version": "4.19.0"}"#).unwrap();
        let new = ["psi=0", "hugepagesz=1G", "hugepages=4", "hugepagesz=2M", "hugepages=4"];
        let found = kernel_arguments(&own.collect::<Vec<_>>(), &["isolcpus=2-9"], &new, &target).join(" ");
        assert_eq!(found, format!("root=UUID=1 {} ibu=4.19.0 $sluice_trial", new.join(" ")));
    }
}
