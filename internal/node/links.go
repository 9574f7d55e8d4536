package node

import (
	"errors"
	"maps"
	"path/filepath"
	"slices"

	"github.com/gpupack/gpupack/internal/node/record"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// linkStore keeps the GPUs' NVLinks across restarts. They take seconds to read,
// and cannot be read at all of a GPU in MIG mode or beside a hung one.
type linkStore struct {
	file   record.File[nvml.Links]
	stored nvml.Links
	// loadErr is kept for the next save to report.
	loadErr error
}

func newLinkStore(stateDir string) *linkStore {
	return &linkStore{file: record.File[nvml.Links]{Path: filepath.Join(stateDir, "links.json"), Version: 1}}
}

// load returns no links if the record cannot be read.
func (s *linkStore) load() nvml.Links {
	s.stored, s.loadErr = s.file.Load()
	return s.stored
}

func (s *linkStore) save(links nvml.Links) error {
	var err error
	if !maps.EqualFunc(links, s.stored, slices.Equal) {
		if err = s.file.Save(links); err == nil {
			s.stored = links
		}
	}
	err, s.loadErr = errors.Join(s.loadErr, err), nil
	return err
}
