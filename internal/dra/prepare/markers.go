package prepare

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// A marker records that the driver makes a MIG instance or, with no placement, puts
// a GPU into MIG mode. It is written first, and a change without one is never undone.
type marker struct {
	gpu       string
	profileID int
	placement gpu.Placement
}

func (m marker) isMode() bool { return m.placement == gpu.Placement{} }

// markerFilter selects markers.
type markerFilter func(marker) bool

func (g *Grant) marker() marker { return marker{g.GPU, g.ProfileID, g.placement()} }

func markerOf(gpuUUID string, instance *gpu.MIGInstance) marker {
	return marker{gpuUUID, instance.ProfileID, instance.Placement}
}

// markers lists the MIG changes that a claim needs.
func (c *Claim) markers() (needed []marker) {
	for i := range c.Grants {
		if grant := &c.Grants[i]; grant.Kind == catalog.OnDemandMIG && !grant.Admin {
			needed = append(needed, grant.marker(), marker{gpu: grant.GPU})
		}
	}
	return needed
}

// fileName has all of the marker, so that damage to the file's content loses nothing.
func (m marker) fileName() string {
	return fmt.Sprintf("v1_%s_%d_%d_%d", m.gpu, m.profileID, m.placement.Start, m.placement.Size)
}

func parseMarker(fileName string) (marker, bool) {
	var m marker
	_, err := fmt.Sscanf(strings.ReplaceAll(fileName, "_", " "), "v1 %s %d %d %d",
		&m.gpu, &m.profileID, &m.placement.Start, &m.placement.Size)
	return m, err == nil && m.fileName() == fileName
}

// markers stores each marker as a file, so that it survives a lost checkpoint. MIG instances
// do not outlive a boot, so each boot has its own directory and nothing is synced.
type markers struct {
	dir string
	// uuids has each marker, with the UUID of its instance once that is known.
	uuids map[marker]string
}

func loadMarkers(root, bootID string) (*markers, error) {
	m := &markers{dir: filepath.Join(root, bootID), uuids: map[marker]string{}}
	if err := os.MkdirAll(m.dir, 0o700); err != nil {
		return nil, err
	}
	boots, err := os.ReadDir(root)
	if err != nil {
		return nil, err
	}
	for _, boot := range boots {
		if boot.Name() != bootID {
			err = errors.Join(err, os.RemoveAll(filepath.Join(root, boot.Name())))
		}
	}
	entries, readErr := os.ReadDir(m.dir)
	for _, entry := range entries {
		if key, ok := parseMarker(entry.Name()); ok {
			m.uuids[key] = readUUID(filepath.Join(m.dir, entry.Name()))
		}
	}
	return m, errors.Join(err, readErr)
}

// readUUID returns "" unless the file holds one whole line with a MIG UUID.
func readUUID(path string) string {
	content, _ := os.ReadFile(path)
	if uuid, whole := strings.CutSuffix(string(content), "\n"); whole && strings.HasPrefix(uuid, "MIG-") {
		return uuid
	}
	return ""
}

// owns reports whether the driver made the instance.
func (m *markers) owns(gpuUUID string, instance *gpu.MIGInstance) bool {
	uuid, ok := m.uuids[markerOf(gpuUUID, instance)]
	return ok && (uuid == "" || uuid == instance.UUID)
}

func (m *markers) write(key marker, uuid string) error {
	var content []byte
	if uuid != "" {
		content = []byte(uuid + "\n")
	}
	if err := os.WriteFile(filepath.Join(m.dir, key.fileName()), content, 0o600); err != nil {
		return fmt.Errorf("write the MIG marker: %w", err)
	}
	m.uuids[key] = uuid
	return nil
}

func (m *markers) remove(key marker) error {
	if err := removeFile(filepath.Join(m.dir, key.fileName())); err != nil {
		return err
	}
	delete(m.uuids, key)
	return nil
}
