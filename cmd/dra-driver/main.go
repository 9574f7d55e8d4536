// The dra-driver command publishes a node's NVIDIA GPUs as ResourceSlices, and
// prepares the ResourceClaims that are allocated them.
package main

import (
	"os"

	"k8s.io/component-base/cli"
	_ "k8s.io/component-base/logs/json/register" // For --logging-format=json.

	"github.com/gpupack/gpupack/internal/dra"
)

func main() {
	os.Exit(cli.Run(dra.NewCommand()))
}
