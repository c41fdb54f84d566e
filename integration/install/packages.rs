//! These tests run the RPM build and the packaging scripts on debug binaries. `packaging/release` checks the packaged
//! ones.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use sluice_test_kit::paths::{checkout, sluice, sluice_node, source};
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::AGENT;
use sluice_test_kit::systemd::{NSPAWN, SystemdCluster};

pub fn all() -> Vec<Test> {
    tests![NSPAWN; the_rpms_install_a_working_agent_and_take_it_away, the_scripts_pass_shellcheck]
        .into_iter()
        .chain(tests![&["cc", "objdump"]; the_binary_check_refuses_what_rhel_8_cannot_run])
        .collect()
}

/// Boots a node whose /src holds the parts of the repository that packaging needs.
fn builder() -> SystemdCluster {
    let mut cluster = SystemdCluster::without_agent();
    for page in ["README.md", "CHANGELOG.md"] {
        cluster.node.write(&format!("/src/{page}"), source(page), 0o644);
    }
    for folder in ["packaging", "systemd", "docs", "examples"] {
        let entries = fs::read_dir(checkout(folder)).unwrap();
        for file in entries.map(Result::unwrap).filter(|entry| entry.path().is_file()) {
            let path = format!("{folder}/{}", file.file_name().display());
            cluster.node.write(
                &format!("/src/{path}"),
                source(&path),
                file.metadata().unwrap().permissions().mode(),
            );
        }
    }
    cluster.node.boot();
    cluster
}

fn the_rpms_install_a_working_agent_and_take_it_away() {
    let cluster = builder();
    let node = &cluster.node;
    node.write("/src/sluice", fs::read(sluice()).unwrap(), 0o755);
    node.write("/src/sluice-node", fs::read(sluice_node()).unwrap(), 0o755);
    node.run("/src/packaging/build-rpm /src/sluice /src/sluice-node /srv/dist");
    // Debian's RPM database is empty, so rpm must not check dependencies.
    node.run("rpm --install --nodeps /srv/dist/sluice-[0-9]*.rpm");
    node.run("cmp /src/sluice /usr/bin/sluice");
    assert_says(&node.run("zcat -f /usr/share/man/man1/sluice-mtu-set.1*"), r"\-\-overlay");
    let completed = node.run(
        ". /usr/share/bash-completion/completions/sluice
         COMP_WORDS=(sluice unin) COMP_CWORD=1
         _sluice sluice unin sluice
         echo ${COMPREPLY[@]}",
    );
    assert_eq!(completed, "uninstall");
    node.run("test -f /usr/lib/systemd/system/sluice-coordinator.service");
    node.run("rpm --erase sluice");

    node.run("rpm --install --nodeps /srv/dist/sluice-node-*.rpm");
    node.run("cmp /src/sluice-node /usr/bin/sluice");
    node.run("test ! -e /usr/lib/systemd/system/sluice-coordinator.service");
    assert_says(&node.run("zcat -f /usr/share/man/man1/sluice-upgrade-prep.1*"), r"\-\-local");
    for command in ["node list", "upgrade abort --failed"] {
        let refusal = node.run(&format!("sluice {command} 2>&1 || echo status $?"));
        assert_says(&refusal, "this is the node's program");
        assert_says(&refusal, "status 2");
    }

    node.write("/etc/sluice/ca.crt", fs::read(cluster.lab.dir.join("coordinator/ca.crt")).unwrap(), 0o644);
    node.write("/etc/sluice/agent.toml", "coordinators = [\"https://192.0.2.254:7443\"]", 0o644);
    node.run("systemctl enable --now sluice-agent.service");
    cluster.approve();
    assert_eq!(node.run("systemctl is-enabled sluice-boot.service"), "enabled");

    node.run("rpm --erase sluice-node");
    assert_eq!(node.property(AGENT, "MainPID"), "0");
    assert_eq!(node.run("find /usr /etc/systemd -name '*sluice*'"), "");
}

fn the_scripts_pass_shellcheck() {
    assert_eq!(builder().node.run("cd /src; shellcheck $(find packaging systemd -type f -executable)"), "");
}

fn the_binary_check_refuses_what_rhel_8_cannot_run() {
    let dir = tempfile::tempdir().unwrap();
    let check = |function: &str, padding: u64| {
        let (code, library) = (dir.path().join("a.c"), dir.path().join("a.so"));
        fs::write(&code, format!("int {function}(void); int call(void) {{ return {function}(); }}")).unwrap();
        assert!(
            Command::new("cc")
                .args(["-shared", "-fPIC", "-o"])
                .args([&library, &code])
                .status()
                .unwrap()
                .success()
        );
        let file = fs::File::options().append(true).open(&library).unwrap();
        file.set_len(file.metadata().unwrap().len() + padding).unwrap();
        let script = checkout("packaging/check-binary");
        let output = Command::new(script).arg(library).output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    assert_eq!(check("statx", 0), (true, String::new()));
    for (function, padding, says) in
        [("gettid", 0, "needs glibc 2.30"), ("statx", 30_000_000, "above the limit")]
    {
        let (passes, error) = check(function, padding);
        assert!(!passes);
        assert_says(&error, says);
    }
}
