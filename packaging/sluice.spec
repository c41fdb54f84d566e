# packaging/build-rpm builds this twice: as sluice, and with `--with node` as sluice-node.
# Each package has its own program at /usr/bin/sluice, so a host has one or the other.
%bcond_with node

# The programs are stripped already, and must stay the same bytes as those in the image.
%global debug_package %{nil}
%global __strip /bin/true
%global _build_id_links none
# RHEL 8.0 cannot unpack zstd.
%global _binary_payload w6.gzdio
%global agent_units sluice-agent.socket sluice-agent.service sluice-boot.service

%if %{with node}
Name:     sluice-node
Conflicts: sluice
%global units %{agent_units}
%global services sluice-agent.service
%global contents The Sluice agent, with the commands that are run on a node.
%else
Name:     sluice
%global units %{agent_units} sluice-coordinator.service
%global services sluice-agent.service sluice-coordinator.service
%global contents The Sluice agent, coordinator and command line.
%endif
Version:  %{sluice_version}
Release:  1
Summary:  Changes running OpenShift nodes one pool at a time, with no reboot
License:  NOASSERTION
Requires: systemd >= 239

%description
%{contents} No unit is enabled by installing it.

%install
cd %{_sourcedir}
install -D -m 0755 %{name} %{buildroot}/usr/bin/sluice
for unit in %{units}; do
  install -D -m 0644 -t %{buildroot}/usr/lib/systemd/system systemd/$unit
done
install -d %{buildroot}/etc/sluice/agent.toml.d %{buildroot}/usr/share/doc/sluice
cp -r README.md CHANGELOG.md docs examples %{buildroot}/usr/share/doc/sluice
%if %{with node}
./native man pages
for command in agent status uninstall early-boot trial upgrade; do
  install -D -m 0644 -t %{buildroot}/usr/share/man/man1 pages/sluice-$command*.1
done
%else
./native man %{buildroot}/usr/share/man/man1
completions() { ./native completions $1 >$1.txt && install -D -m 0644 $1.txt %{buildroot}/usr/share/$2; }
completions bash bash-completion/completions/sluice
completions zsh zsh/site-functions/_sluice
completions fish fish/vendor_completions.d/sluice.fish
%endif

# These scripts avoid systemd's macros, so that the package builds on any distribution.
%preun
if [ $1 -eq 0 ]; then
  systemctl --no-reload disable %{units} || :
  if [ -d /run/systemd/system ]; then systemctl stop %{units} || :; fi
fi

%postun
if [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi

%posttrans
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  systemctl try-restart %{services} || :
fi

%files
/usr/bin/sluice
/usr/lib/systemd/system/sluice-*
%dir /etc/sluice
%dir /etc/sluice/agent.toml.d
%doc /usr/share/doc/sluice
/usr/share/man/man1/sluice*
%if %{without node}
/usr/share/bash-completion/completions/sluice
/usr/share/zsh/site-functions/_sluice
/usr/share/fish/vendor_completions.d/sluice.fish
%endif
