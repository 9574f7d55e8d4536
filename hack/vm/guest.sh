#!/bin/sh
# Runs run.sh's command inside the virtual machine, and hands back its status and the lab's logs.
set -u

export PATH="/mnt/goroot/bin:$PATH" GPUPACK_LAB_TOOLS=/mnt/tools GPUPACK_LAB_DIR=/var/lib/lab/lab
# A lab that cannot start is a failure here, not a reason to skip.
export CI=true
sudo /mnt/goroot/bin/go env -w GOCACHE=/var/lib/lab/go GOMODCACHE=/mnt/modules GOPROXY=off GOTOOLCHAIN=local

echo "Linux $(uname -r), $(stat --file-system --format=%T /sys/fs/cgroup), in $(cat /proc/self/cgroup)"
sh /mnt/exchange/command
status=$?

[ ! -d "$GPUPACK_LAB_DIR/logs" ] || sudo cp -r "$GPUPACK_LAB_DIR/logs" /mnt/exchange
echo "$status" | sudo tee /mnt/exchange/status >/dev/null
