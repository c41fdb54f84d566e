//! Names Sluice's own files and units on a node.

/// The units in `systemd/` expect the binary here.
pub const PACKAGED_BINARY: &str = "/usr/bin/sluice";
/// On RHCOS /usr is read-only. This folder is not, and systemd may run what is in it.
pub const BINARY: &str = "/usr/local/bin/sluice";
pub const STATE_DIR: &str = "/var/lib/sluice-install";
/// `systemd/sluice-install` makes these paths. The state folder is last, as it marks the binary as the installer's.
pub const CREATED: [&str; 5] = [
    BINARY,
    "/usr/local/bin/.sluice.new",
    "/usr/local/bin/.sluice.previous",
    "/run/sluice-install",
    STATE_DIR,
];

pub const CONFIG: &str = "/etc/sluice/agent.toml";
/// Making a seed rewrites each MachineConfig file that ends in .crt or .pem, but not its copy on the disk, and the
/// node is then degraded. So this name has no such suffix.
pub const CA: &str = "/etc/sluice/coordinator-ca";
pub const JOIN_TOKEN: &str = "/etc/sluice/join-token";
pub const SETTINGS: &str = "/etc/sluice/install.env";
pub const SCRIPT: &str = "/usr/local/bin/sluice-install";
pub const INSTALLER: &str = include_str!("../../systemd/sluice-install");

pub const INSTALL_UNIT: &str = "sluice-install.service";
/// The units must be stopped in this order, since each can start those after it.
pub const UNITS: [(&str, &str); 4] = [
    (INSTALL_UNIT, include_str!("../../systemd/sluice-install.service")),
    ("sluice-agent.socket", include_str!("../../systemd/sluice-agent.socket")),
    ("sluice-agent.service", include_str!("../../systemd/sluice-agent.service")),
    ("sluice-boot.service", include_str!("../../systemd/sluice-boot.service")),
];
