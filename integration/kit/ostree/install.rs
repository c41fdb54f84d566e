//! This module lays out the node's disk before its first boot.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::openshift::{self, SECRET};
use super::registry::HOST;
use super::{FAIL_POINTS, Machine, Sno, USER_CFG, sh};
use crate::cli::Cli;
use crate::lab::COORDINATOR;
use crate::paths::{cache, checkout, sluice_node, source};
use crate::rootfs::{AGENT, add_unit, put};
use crate::shell;

const ADMIN: &str =
    "etc/kubernetes/static-pod-resources/kube-apiserver-certs/secrets/node-kubeconfigs/lb-ext.kubeconfig";
const KUBELET: &str = "[Service]\nExecStart=/usr/local/bin/kubelet --config=/etc/kubernetes/kubelet.conf\n\
    [Install]\nWantedBy=multi-user.target\n";
const FSTAB: &str =
    "LABEL=boot /boot ext4 ro,nosuid 0 0\nLABEL=containers /var/lib/containers ext4 defaults 0 0\n";
/// The node boots with these kernel arguments. The last three only make emulation faster.
const ARGUMENTS: &str =
    "root=LABEL=root rw console=ttyS0 loglevel=4 psi=1 net.ifnames=0 mitigations=off norandmaps";

/// This unit copies each denial to the console, which outlives reboots and stateroots.
const DENIALS: &str = "[Unit]\nDefaultDependencies=no\nAfter=systemd-journal-flush.service\n[Service]\n\
    ExecStart=journalctl --boot --follow --lines=all --output=cat _TRANSPORT=audit + _TRANSPORT=kernel --grep=denied\n\
    StandardOutput=tty\nEnvironment=SYSTEMD_COLORS=0\n";

impl Sno {
    pub fn has_selinux(&self) -> bool {
        matches!(self.machine, Machine::Guest { is_uefi: true, .. })
    }

    /// Returns the folder of the prebuilt system that the node runs.
    pub fn system(&self) -> PathBuf {
        cache(if self.has_selinux() { "selinux" } else { "ostree" })
    }

    /// Returns the command that runs one of the node's own programs on the host.
    fn on_host(&self, program: &str) -> String {
        format!(
            "{} {} {program}",
            checkout("integration/kit/ostree/on-host").display(),
            self.system().display()
        )
    }

    /// Puts the node's skopeo in the folder, for a command on the host to find. It takes the lab's registry as it is.
    pub fn add_skopeo(&self, dir: &Path) {
        let script = format!("#!/bin/sh\nexec {} \"$@\" --tls-verify=false\n", self.on_host("bin/skopeo"));
        put(&dir.join("skopeo"), script, 0o755);
    }

    /// The script gives the files in a folder that stands for the root the labels that the policy has for them.
    pub fn label_script(&self) -> String {
        let (setfiles, contexts) =
            (self.on_host("sbin/setfiles"), self.system().join("contexts/file_contexts"));
        if self.has_selinux() {
            format!("{setfiles} -F -m -r $PWD {} $PWD", contexts.display())
        } else {
            String::new()
        }
    }

    /// Writes the files that both the node and the seeds have into the `etc` and `var` of `root`.
    pub fn write_common_files(&self, root: &Path, config_arguments: &[&str]) {
        let start_timeout = if self.is_guest() { 300 } else { 90 };
        let manager = format!(
            "[Manager]\nDefaultEnvironment=SLUICE_FAIL_POINTS={FAIL_POINTS}\nDefaultTimeoutStartSec={start_timeout}\n\
             DefaultDeviceTimeoutSec={start_timeout}\nDefaultTimeoutStopSec=15\n"
        );
        for (path, text) in [
            (ADMIN, self.api.kubectl("config view --flatten", "")),
            (
                "etc/machine-config-daemon/currentconfig",
                json!({"spec": {"kernelArguments": config_arguments}}).to_string(),
            ),
            (
                "etc/containers/registries.conf",
                format!("[[registry]]\nlocation = \"{HOST}\"\ninsecure = true\n"),
            ),
            ("etc/systemd/system.conf.d/rig.conf", manager),
            ("etc/systemd/journald.conf.d/rig.conf", "[Journal]\nStorage=persistent\n".into()),
            ("etc/systemd/network/all.network", "[Match]\nDriver=virtio_net\n[Network]\nDHCP=ipv4\n".into()),
            ("etc/kubernetes/kubelet.conf", "podPidsLimit: 4096\n".into()),
            ("etc/fstab", FSTAB.into()),
            ("etc/hostname", "n1\n".into()),
            ("var/usrlocal/bin/kubelet", "#!/bin/sh\nwhile sleep 600; do :; done\n".into()),
            ("var/lib/containers/.keep", String::new()),
        ] {
            put(&root.join(path), &text, if text.starts_with("#!") { 0o755 } else { 0o644 });
        }
        add_unit(root, "kubelet.service", KUBELET, None);
        if self.has_selinux() {
            sh(
                root,
                "mkdir -p etc/systemd/system/sockets.target.wants; ln -s /usr/lib/systemd/system/systemd-journald-audit.socket $_",
            );
            add_unit(root, "denials.service", DENIALS, Some("sysinit.target"));
        }
        shell::install(root);
    }

    /// Deploys the base commit and installs the agent. It uses the node's own ostree, since the host's older one names
    /// boot entries differently.
    pub(super) fn install(&self) {
        // Debian's kernel prefers AppArmor.
        let security = if self.has_selinux() { "security=selinux" } else { "" };
        let script = format!(
            "cache={}; ostree() {{ {} \"$@\"; }}
             mkdir -p sysroot/containers/fail-points sysroot/boot/grub2
             ostree admin init-fs --modern sysroot
             ostree --repo=sysroot/ostree/repo config set sysroot.bootloader none
             ostree --repo=sysroot/ostree/repo pull-local --disable-fsync $cache/repo base
             ostree admin --sysroot=sysroot os-init rhcos
             ostree admin --sysroot=sysroot deploy --os=rhcos $(printf -- '--karg=%s ' {ARGUMENTS} {security}) base
             ostree --repo=sysroot/ostree/repo config set sysroot.readonly true",
            self.system().display(),
            self.on_host("bin/ostree")
        );
        sh(&self.dir, &script);
        let config =
            if self.has_selinux() { include_str!("grub-uefi.cfg") } else { include_str!("grub-bios.cfg") };
        put(&self.dir.join("sysroot/boot/grub2/grub.cfg"), config, 0o644);
        put(
            &self.dir.join("sysroot/boot/grub2/grubenv"),
            format!("{:#<1024}", "# GRUB Environment Block\n"),
            0o644,
        );
        put(&self.dir.join("sysroot/boot/grub2/user.cfg"), USER_CFG, 0o600);

        let root = self.dir.join("own");
        self.write_common_files(&root, &["psi=1"]);
        self.ok("pool set a --selector pool=a");
        let config = format!(
            "coordinators = [\"https://{COORDINATOR}\"]\njoin_token_file = \"/etc/sluice/token\"\ncluster = \"lab\"\nnode = \"n1\"\nlabels.pool = \"a\"\n"
        );
        for (path, text) in [
            ("etc/sluice/agent.toml", config),
            ("etc/sluice/token", self.ok("token create --cluster lab --label pool=a")),
            ("etc/sluice/ca.crt", fs::read_to_string(self.lab.dir.join("coordinator/ca.crt")).unwrap()),
            ("etc/NetworkManager/system-connections/eth0.nmconnection", format!("psk={SECRET}")),
            ("etc/ssh/ssh_host_ed25519_key", format!("{SECRET} of the host")),
            ("etc/chrony.conf", "server 192.0.2.254".into()),
            ("var/home/core/.ssh/authorized_keys.d/ignition", "ssh-ed25519 AAAA".into()),
            (
                "var/lib/kubelet/pki/kubelet-client-current.pem",
                openshift::certificate("system:node:n1", 2100),
            ),
            (
                "var/lib/kubelet/pki/kubelet-server-current.pem",
                openshift::certificate("system:node:n1", 2090),
            ),
        ] {
            put(&root.join(path), text, 0o600);
        }
        put(&root.join("var/usrlocal/bin/sluice"), fs::read(sluice_node()).unwrap(), 0o755);
        for (unit, target) in
            [(AGENT, "multi-user"), ("sluice-agent.socket", "sockets"), ("sluice-boot.service", "multi-user")]
        {
            let text = String::from_utf8(source(&format!("systemd/{unit}")))
                .unwrap()
                .replace("/usr/bin/", "/usr/local/bin/");
            add_unit(&root, unit, text, Some(&format!("{target}.target")));
        }
        add_unit(&root, "kubelet.service", KUBELET, Some("multi-user.target"));
        sh(
            &self.dir,
            "cp -a own/etc sysroot/ostree/deploy/rhcos/deploy/*.0; cp -a own/var sysroot/ostree/deploy/rhcos; rm -r own",
        );
        if self.has_selinux() {
            // ostree has linked the kernel into /boot, and labelling it there would change the repository's object.
            sh(&self.dir, "cd sysroot; cp -a boot copy; rm -r boot; mv copy boot");
            let script = format!(
                "cd sysroot; label() {{ {} -F -m -r $(realpath $1) {}/contexts/file_contexts $(realpath $1)/$2; }}
                 label ostree/deploy/rhcos/deploy/*.0 etc; label ostree/deploy/rhcos var; label . boot
                 context() {{ setfattr -h -n security.selinux -v system_u:object_r:$1:s0 \"${{@:2}}\"; }}
                 context root_t .; context container_var_lib_t containers containers/*
                 context usr_t ostree ostree/{{repo,deploy,deploy/rhcos,deploy/rhcos/deploy,deploy/rhcos/deploy/*.origin}}
                 context usr_t $(find ostree/boot* ostree/repo ! -name '*.file')",
                self.on_host("sbin/setfiles"),
                self.system().display()
            );
            sh(&self.dir, &script);
        }
    }
}
