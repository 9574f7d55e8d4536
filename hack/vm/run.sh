#!/bin/sh
# Usage: run.sh IMAGE WORK TOOLS COMMAND
# Runs a shell command in a virtual machine that build.sh has put in the folder IMAGE, and exits as the command does.
# The machine sees this checkout, the folder TOOLS and Go read-only, and leaves the lab's logs in the folder WORK.
set -eu

image=$1 work=$2 tools=$3 command=$4
if ! command -v qemu-system-x86_64 >/dev/null; then
	echo "Running the virtual machine takes the package qemu-system-x86." >&2
	exit 1
fi

rm -rf "$work"
mkdir -p "$work"
printf '%s\n' "$command" >"$work/command"
truncate --size=16G "$work/scratch.img"
trap 'rm -f "$work/scratch.img"' EXIT

# QEMU takes a doubled comma for a comma.
quote() { printf %s "$1" | sed 's/,/,,/g'; }
share() { printf 'local,security_model=none,multidevs=remap,mount_tag=%s,path=%s' "$1" "$(quote "$2")"; }

# These leave out work that costs much under emulation and has no bearing on the lab.
faster='mitigations=off nokaslr norandmaps init_on_alloc=0'

# With -icount the guest's clock counts instructions, one a nanosecond. That stretches every timeout, probe and period
# in the guest by just as much as emulation and a busy host slow it down.
qemu-system-x86_64 -nodefaults -no-reboot -display none -serial stdio \
	-machine q35 -accel tcg,tb-size=2048 -icount shift=0 -cpu Westmere -smp 2 -m 6G \
	-kernel "$image/vmlinuz" -initrd "$image/initrd.img" \
	-append "root=/dev/vda console=ttyS0 quiet loglevel=3 panic=-1 $faster" \
	-drive "if=virtio,format=raw,snapshot=on,file=$(quote "$image/root.img")" \
	-drive "if=virtio,format=raw,cache=unsafe,file=$(quote "$work/scratch.img")" \
	-virtfs "$(share checkout "$PWD"),readonly=on" \
	-virtfs "$(share tools "$tools"),readonly=on" \
	-virtfs "$(share goroot "$(go env GOROOT)"),readonly=on" \
	-virtfs "$(share modules "$(go env GOMODCACHE)"),readonly=on" \
	-virtfs "$(share exchange "$work")" </dev/null

if [ ! -s "$work/status" ]; then
	echo "The virtual machine stopped before the command had ended." >&2
	exit 1
fi
[ ! -d "$work/logs" ] || echo "The lab's logs have been copied to $work/logs."
exit "$(cat "$work/status")"
