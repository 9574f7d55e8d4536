#!/bin/sh
# Builds the virtual machine's disk, kernel and initial RAM disk into a folder, from Debian's packages.
set -eu

dir=$1 here=$(dirname "$0")
if ! command -v mmdebstrap >/dev/null || ! command -v genext2fs >/dev/null; then
	echo "Building the virtual machine takes the packages mmdebstrap and genext2fs." >&2
	exit 1
fi

mkdir -p "$dir"
# The demo compiles the stand-in driver, which takes gcc. INITRD=No leaves the RAM disk to configure.sh.
# shellcheck disable=SC2016 # mmdebstrap passes each hook the new root as $1.
INITRD=No mmdebstrap --variant=essential --architectures=amd64 --format=ext2 \
	--include=linux-image-amd64,initramfs-tools,systemd-sysv,udev,dbus,libpam-systemd,passwd,login,sudo,e2fsprogs \
	--include=runc,gcc,libc6-dev \
	--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
	--customize-hook="upload '$here/fstab' /etc/fstab" \
	--customize-hook="upload '$here/lab.service' /etc/systemd/system/lab.service" \
	--customize-hook="upload '$here/configure.sh' /tmp/configure.sh" \
	--customize-hook='chroot "$1" sh /tmp/configure.sh' \
	--customize-hook="download /vmlinuz '$dir/vmlinuz'" \
	--customize-hook="download /initrd.img '$dir/initrd.img'" \
	trixie "$dir/root.img"
