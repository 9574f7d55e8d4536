#!/bin/sh
# Runs inside the new root, once build.sh has installed its packages.
set -eu

echo vm >/etc/hostname
echo '127.0.0.1 localhost vm' >/etc/hosts
useradd --create-home user
echo 'user ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
systemctl enable lab.service
systemctl mask getty.target
# The root has little room, so the journal stays in memory.
rm -r /var/log/journal

# Left to itself, it would take hundreds of drivers.
printf 'MODULES=list\nRESUME=none\n' >/etc/initramfs-tools/conf.d/vm
printf '%s\n' virtio_pci virtio_blk ext4 9p 9pnet_virtio >>/etc/initramfs-tools/modules
kernel=$(ls /usr/lib/modules)
mkinitramfs -o "/boot/initrd.img-$kernel" "$kernel"
ln -sf "boot/initrd.img-$kernel" /initrd.img
