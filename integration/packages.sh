# The scripts that run tests and benchmarks source this file to install what those need.

# This folder holds programs and images that are too large for the checkout. Tests find it through the same variable.
export SLUICE_RIGS=${SLUICE_RIGS:-${XDG_CACHE_HOME:-$HOME/.cache}/sluice-rigs}
# The paths are set here, and not where each program is installed, so that installing can happen in a background job.
export PATH=$SLUICE_RIGS/ovs/bin:$SLUICE_RIGS/debian:$PATH:/usr/sbin:/sbin:$SLUICE_RIGS/kubernetes/bin:$SLUICE_RIGS/clients/bin
export OVS_SCHEMA=$SLUICE_RIGS/ovs/usr/share/openvswitch/vswitch.ovsschema

# `need PROGRAM DEBIAN-PACKAGE` installs the package if the program, or the file of that full path, is missing.
need() {
  if command -v "$1" >/dev/null || [[ $1 == /* && -e $1 ]]; then return; fi
  if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "$1 is missing, so what needs it cannot run. On Debian it is in the package $2." >&2
    return
  fi
  local apt=(apt-get -qq -o DPkg::Lock::Timeout=600)
  [ -n "${apt_is_updated:-}" ] || "${apt[@]}" update >&2
  apt_is_updated=1
  DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-install-recommends "$2" >&2
}

# `from_conda_forge NAME PACKAGE...` installs the packages into a folder of that name.
from_conda_forge() {
  local env=$SLUICE_RIGS/$1
  shift
  [ -e "$env/complete" ] && return
  if ! command -v micromamba >/dev/null; then
    echo "micromamba is missing, so the tests that need $* cannot run." >&2
    return
  fi
  rm -rf "$env"
  micromamba create -q -y -p "$env" -c conda-forge "$@" >&2
  touch "$env/complete"
}

need_kubernetes() { from_conda_forge kubernetes kubernetes-{server,node,client}=1.34 etcd; }

need_deny() { from_conda_forge deny cargo-deny=0.19; }

need_aarch64() {
  need qemu-aarch64 qemu-user
  need aarch64-linux-gnu-gcc gcc-aarch64-linux-gnu
  need /usr/aarch64-linux-gnu/include/stdio.h libc6-dev-arm64-cross
  rustup target add aarch64-unknown-linux-gnu
}

# Argo CD runs health checks in Lua 5.1.
need_clients() {
  from_conda_forge clients openshift-cli opentofu
  need lua5.1 lua5.1
}

# `unpack PROGRAM DEBIAN-PACKAGE` takes one program out of its package, since installing the package would start a daemon.
unpack() {
  local bin=$SLUICE_RIGS/debian scratch
  [ ! -x "$bin/$1" ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || return 0
  [ -n "${apt_is_updated:-}" ] || apt-get -qq -o DPkg::Lock::Timeout=600 update >&2
  apt_is_updated=1
  scratch=$(mktemp -d)
  (cd "$scratch" && apt-get -qq -o APT::Sandbox::User=root download "$2" && dpkg -x ./*.deb .) >&2
  install -D "$scratch/usr/bin/$1" "$bin/$1"
  rm -rf "$scratch"
}

need_fleet() {
  need ip iproute2
  need curl curl
  unpack etcd etcd-server
  unpack promtool prometheus
  unpack tinyproxy tinyproxy-bin
}

need_browser() {
  need curl curl
  need chromedriver chromium-driver
}

# `build_system NAME PACKAGES [MMDEBSTRAP OPTION]...` builds a root file system of the Debian release in $suite.
# The default is Debian 12, which has systemd 252 as RHEL 9 does.
# Daemons that tests need are installed in there, so that none is ever enabled on this machine.
build_system() {
  local tree=$SLUICE_RIGS/$1 packages=systemd,systemd-sysv,dbus,iproute2,$2 check_dates=true
  shift 2
  need mmdebstrap mmdebstrap
  [ "$(cat "$tree/complete" 2>/dev/null)" != "$packages" ] || return 0
  [ "$(id -u)" = 0 ] && command -v mmdebstrap >/dev/null || return 0
  rm -rf --one-file-system "$tree"
  mkdir -p "$tree"
  # mmdebstrap does not read this machine's apt.conf.
  eval "$(apt-config shell check_dates Acquire::Check-Valid-Until)"
  mmdebstrap --quiet --variant=apt --include="$packages" --aptopt="Acquire::Check-Valid-Until \"$check_dates\"" \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook='rm -f "$1"/etc/systemd/system/*.wants/*' "$@" "${suite:-bookworm}" "$tree/root" >&2
  echo "$packages" >"$tree/complete"
}

need_nspawn() {
  need systemd-nspawn systemd-container
  # Ignition is only unpacked, since installing it would bring in an initramfs builder.
  build_system nspawn podman,crun,curl,docker-registry,rpm,shellcheck \
    --customize-hook='chroot "$1" sh -ec "cd /tmp; apt-get -qq download ignition; dpkg -x ignition_*.deb .
      mv usr/bin/ignition-validate /usr/bin"'
}

# `build_guest NAME PACKAGES [MMDEBSTRAP OPTION]...` builds a system, and puts a kernel for QEMU beside it.
# The cloud kernel has NVMe and ext4 built in, so it is only unpacked, and boots with no initramfs.
build_guest() {
  need qemu-system-x86_64 qemu-system-x86
  need mkfs.ext4 e2fsprogs
  need_kubernetes
  build_system "$1" "udev,kmod,$2" \
    --customize-hook='chroot "$1" sh -ec "cd /tmp
      image=\$(apt-cache depends linux-image-cloud-amd64 | grep -m1 -o linux-image-[0-9].*)
      apt-get -qq download \$image \$(apt-cache depends \$image | grep -E -o linux-\(base\|binary\|modules\)-[0-9].* || :)
      for package in *.deb; do dpkg -x \$package .; done
      mv \$(find . -path \*lib/modules -prune) /usr/lib; depmod \$(ls /usr/lib/modules)"' \
    --customize-hook='mv "$(find "$1"/tmp "$1"/usr/lib/modules -type f -name vmlinuz\* | head -n1)" "$1"/../kernel' "${@:3}"
}

need_guest() {
  build_guest guest containerd,runc \
    --customize-hook='chroot "$1" systemctl enable systemd-networkd' \
    --customize-hook='cp "$SLUICE_RIGS/kubernetes/bin/kubelet" "$1"/usr/bin'
}

# Debian 13 has the releases of OVN and Open vSwitch that OpenShift 4.20 has.
need_ovn() {
  need python3 python3
  suite=trixie build_guest ovn ovn-central,ovn-host,nftables,iptables,ethtool,mount,curl,jq,containerd,runc \
    --customize-hook='chroot "$1" systemctl enable systemd-networkd' \
    --customize-hook='cp "$SLUICE_RIGS/kubernetes/bin/kubelet" "$1"/usr/bin'
}

# This guest is Debian 14, the first release whose NetworkManager can own an Open vSwitch bridge. It has no OVN, and
# borrows Debian 13's.
need_network_guest() {
  need_ovn
  suite=forky build_guest network network-manager,network-manager-ovs,openvswitch-switch,ethtool,mount,jq,python3-minimal,libpython3-stdlib
}

# Open vSwitch is only unpacked, since installing it would start its daemons.
need_ovs() {
  local tree=$SLUICE_RIGS/ovs
  need python3 python3
  need ethtool ethtool
  [ ! -e "$tree/complete" ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || return 0
  [ -n "${apt_is_updated:-}" ] || apt-get -qq -o DPkg::Lock::Timeout=600 update >&2
  apt_is_updated=1
  rm -rf "$tree"
  mkdir -p "$tree/bin"
  (
    cd "$tree"
    apt-get -qq -o APT::Sandbox::User=root download openvswitch-switch openvswitch-common \
      libxdp1 libbpf1 libunbound8 libevent-2.1-7 libnuma1
    for package in ./*.deb; do dpkg -x "$package" .; done
    for program in usr/bin/ovs{-vsctl,-ofctl,-appctl,db-tool} usr/sbin/ovsdb-server usr/lib/openvswitch-switch/ovs-vswitchd; do
      printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$(echo "$tree"/usr/lib/*-gnu)" "$tree/$program" |
        install /dev/stdin "bin/${program##*/}"
    done
  ) >&2
  touch "$tree/complete"
}

# `build_ostree NAME PACKAGES` builds Debian 13 as an ostree commit, and the commits that seed images carry.
# Debian 12's ostree has no `set-default`.
build_ostree() {
  local tree=$SLUICE_RIGS/$1 kit=$PWD/integration/kit/ostree
  need ostree ostree
  need systemd-nspawn systemd-container
  need qemu-system-x86_64 qemu-system-x86
  need mkfs.ext4 e2fsprogs
  need sfdisk fdisk
  need cpio cpio
  need setfacl acl
  need setfattr attr
  need_kubernetes
  suite=trixie INITRD=No build_system "$1" \
    "udev,kmod,zstd,acl,attr,linux-image-cloud-amd64,dracut,ostree,ostree-boot,$2,podman,crun,skopeo,docker-registry"
  # The commits are made again whenever their sources have changed, other than in comments.
  sources() { grep -hv '^#' "$kit"/{commit,policy/*}; }
  [ -e "$tree/complete" ] && ! sources | cmp -s - "$tree/committed" || return 0
  unshare --mount --net "$kit/commit" "$tree" >&2
  sources >"$tree/committed"
}

need_ostree() { build_ostree ostree grub-pc-bin,grub2-common; }

# This system boots as RHCOS does on a server. Its GRUB is Debian 14's, the first that reads BLS entries.
need_uefi_ostree() {
  need mcopy mtools
  suite=forky build_system uefi grub-efi-amd64-bin,grub2-common,ovmf
  build_ostree selinux selinux-policy-default,selinux-policy-dev,policycoreutils,make,kexec-tools
}

# Installs everything that the suites need, except for the virtual-machine scenarios' own guests.
need_suites() {
  need ip iproute2
  need nft nftables
  need_kubernetes
  need_clients
  need_fleet
  need_browser
  need_ovs
  need objdump binutils
  need_nspawn
  need_ostree
}
