package node

import (
	"errors"
	"os"
	"testing"

	"github.com/spf13/pflag"

	"github.com/gpupack/gpupack/internal/config"
)

func TestReleasedConfigRecordStandsInForABadConfig(t *testing.T) {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	store := newConfigStore(config.NewSource(flags), t.TempDir())
	fixture, err := os.ReadFile("testdata/config-v1.json")
	err = errors.Join(err, os.WriteFile(store.file.Path, fixture, 0o600),
		flags.Parse([]string{"--config-dir", t.TempDir(), "--gds-enabled"}), store.load("absent", nil))
	if err != nil || store.err == nil {
		t.Fatalf("got the errors %v and %v, want only one about the absent config", err, store.err)
	}
	if got := store.current.Flags; got.MIGStrategy != config.MIGMixed || !got.GDS {
		t.Errorf("the flags are %+v, want the stored file's under those of this process", got)
	}
}
