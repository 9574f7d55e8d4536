// Command topo-scorer is kube-scheduler with gpupack's plugins.
package main

import (
	"os"

	"k8s.io/component-base/cli"
	_ "k8s.io/component-base/logs/json/register"
	_ "k8s.io/component-base/metrics/prometheus/clientgo"
	_ "k8s.io/component-base/metrics/prometheus/version"

	"github.com/gpupack/gpupack/cmd/topo-scorer/app"
)

func main() {
	os.Exit(cli.Run(app.NewCommand()))
}
