//! Agents report what their hosts keep from their installation, and `skew fleet` groups them.

use serde_json::{Value, json};
use sluice_test_kit::cluster::Cluster;
use sluice_test_kit::lab::SMALL;
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::put;

pub fn all() -> Vec<Test> {
    tests![&["ip"]; skew_fleet_shows_the_outlier_and_its_risks]
}

fn install(cluster: &Cluster, node: usize, is_old: bool) {
    let pick = |old, new| if is_old { old } else { new };
    let aleph = pick(r#"{"build": "42.80.20191002.0"}"#, r#"{"version": "418.94.202410090804-0"}"#);
    let grub = pick("grub2-2.02", "grub2-2.06");
    let own = format!("root=UUID={node} netroot=iscsi:user:swordfish@192.0.2.9::::target");
    for (path, content) in [
        ("sysroot/.coreos-aleph-version.json", aleph.into()),
        ("sysroot/ostree/repo/config", pick("[core]\n", "[sysroot]\nbootloader=none\n").into()),
        ("boot/bootupd-state.json", json!({"installed": {"EFI": {"meta": {"version": grub}}}}).to_string()),
        (pick("sys/fs/cgroup/pids/tasks", "sys/fs/cgroup/cgroup.controllers"), String::new()),
        ("proc/cmdline", format!("{own} ignition.platform.id=aws {}\n", pick("nosmt", ""))),
    ] {
        let path = cluster.dir.join(&cluster.nodes[node].name).join("root").join(path);
        put(&path, content, 0o644);
    }
}

fn skew_fleet_shows_the_outlier_and_its_risks() {
    let mut cluster = Cluster::build(4, SMALL, "");
    (0..3).for_each(|node| install(&cluster, node, node == 2));
    cluster.start().unwrap();
    let printed = |arguments: &str| cluster.exits(1, arguments, &[]);

    let fleet: Value = serde_json::from_str(&printed("skew fleet -o json")).unwrap();
    let id = |node: usize| format!("lab/{}", cluster.nodes[node].name);
    let (usual, outlier) = (&fleet["groups"][0], &fleet["groups"][1]);
    assert_eq!(usual["nodes"], json!([id(0), id(1)]));
    assert_eq!(outlier["nodes"], json!([id(2)]));
    assert_eq!(fleet["unreported"], json!([id(3)]));
    assert_eq!(usual["risks"], json!([]));
    assert!(usual["facts"]["boot_size"].as_str().unwrap().ends_with(" MiB"));
    assert_eq!(
        outlier["differences"],
        json!([
            "boot config is generated, not static",
            "boot image is 42.80.20191002.0, not 418.94.202410090804-0",
            "bootloader is grub2-2.02, not grub2-2.06",
            "cgroup mode is v1, not v2",
            "the kernel has nosmt",
        ])
    );
    let risks: Value = outlier["risks"].as_array().unwrap().iter().map(|it| it["name"].clone()).collect();
    assert_eq!(
        risks,
        json!([
            "AWSOldBootImages",
            "ClusterOnCgroupV1",
            "OldBootImagesComposeFSvsGrubProbe",
            "OldBootImagesMissingOSReleaseRHELVersion",
        ])
    );

    let text = printed("skew fleet");
    assert!(text.contains(&format!("Outlier: {}", id(2))), "{text}");
    assert!(!(text + &cluster.ok("node list -o json")).contains("swordfish"));
    assert!(!cluster.ok(&format!("skew fleet --pool {}", cluster.nodes[0].pool)).contains("Outlier"));
}
