// The dra-driver command publishes a node's NVIDIA GPUs as ResourceSlices, and
// prepares the ResourceClaims that are allocated them.
package main

import (
	"os"
	"runtime/debug"

	"k8s.io/component-base/cli"
	_ "k8s.io/component-base/logs/json/register" // For --logging-format=json.

	"github.com/gpupack/gpupack/internal/dra"
)

// gcPercent trades a little CPU for memory on every node. The heap is mostly
// ResourceSlices, which last, and Go's default would let garbage double it.
const gcPercent = 50

func main() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	os.Exit(cli.Run(dra.NewCommand()))
}
