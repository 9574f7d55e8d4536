package node

import (
	"bytes"
	"context"
	"fmt"
	"path/filepath"

	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node/record"
)

// storedConfig is the last config file that was good. It is a stored format.
type storedConfig struct {
	// Content is the file as it was, in whatever encoding, and empty if there was none.
	Content []byte `json:"content"`
}

// configStore keeps the last good config, in memory and on the node.
type configStore struct {
	source *config.Source
	file   record.File[*storedConfig]

	// current is the config to serve with. err is why the configured file is not that one.
	current *config.Config
	err     error
	// good is the last config that was found to fit the machine.
	good *config.Config
}

func newConfigStore(source *config.Source, stateDir string) *configStore {
	file := record.File[*storedConfig]{Path: filepath.Join(stateDir, "config.json"), Version: 1}
	return &configStore{source: source, file: file}
}

// load reads the config that the node's label names, and falls back to the last good one if that is invalid. check
// is nil until the hardware is known. The returned error is about the stored copy; s.err is about the config.
func (s *configStore) load(label string, check func(*config.Config) error) (storeErr error) {
	var loaded *config.Config
	loaded, s.err = s.source.Load(label)
	if s.err == nil && loaded != s.good && check != nil {
		s.err = check(loaded)
		if s.err == nil {
			s.good, storeErr = loaded, s.save(s.source.Content())
		}
	}
	if s.err == nil {
		s.current = loaded
		return storeErr
	}
	if s.good == nil {
		s.good, storeErr = s.restore()
	}
	if s.good != nil {
		s.current = s.good
	}
	return storeErr
}

func (s *configStore) save(content []byte) error {
	// A record that cannot be loaded is overwritten.
	if stored, _ := s.file.Load(); stored != nil && bytes.Equal(stored.Content, content) {
		return nil
	}
	if err := s.file.Save(&storedConfig{Content: content}); err != nil {
		return fmt.Errorf("store the last good config: %w", err)
	}
	return nil
}

// restore parses the stored file under this process's flags. It returns nil if none is stored.
func (s *configStore) restore() (*config.Config, error) {
	stored, err := s.file.Load()
	if stored == nil {
		return nil, err
	}
	cfg, err := s.source.Parse(stored.Content)
	if err != nil {
		return nil, fmt.Errorf("the last good config, in %s: %w", s.file.Path, err)
	}
	return cfg, nil
}

func (a *agent) loadConfig(ctx context.Context) {
	var check func(*config.Config) error
	if machine := a.inventory.evaluation.Machine; machine != nil {
		check = func(cfg *config.Config) error { return a.service.CheckConfig(cfg, machine) }
	}
	before, label := a.configs.current, a.instructions.current.Config
	a.events.warn(ctx, "ConfigRecordFailed", a.configs.load(label, check))
	a.events.warn(ctx, "InvalidConfig", a.configs.err)
	if a.configs.current != before {
		klog.FromContext(ctx).Info("Config loaded", "label", label, "lastGood", a.configs.err != nil)
	}
}
