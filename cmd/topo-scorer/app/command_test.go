package app

import (
	"bytes"
	"testing"
)

func TestVersionFlagNeedsNoCluster(t *testing.T) {
	var out bytes.Buffer
	cmd := NewCommand()
	cmd.SetOut(&out)
	cmd.SetArgs([]string{"--version"})
	if err := cmd.Execute(); err != nil || out.String() != "topo-scorer version (devel) (Kubernetes 1.37)\n" {
		t.Errorf("printed %q with error %v", &out, err)
	}
}
