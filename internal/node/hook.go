package node

import (
	"io"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// hookInstaller puts the image's CDI hook on the node.
type hookInstaller struct{ installed bool }

// install copies the hook once per leadership, since the image may be new, and again if the file disappears.
func (h *hookInstaller) install(opts *options) *Problem {
	if _, err := os.Stat(opts.installedHook()); opts.bundledHook == "" || h.installed && err == nil {
		return nil
	}
	problem := copyHook(opts, opts.installedHook())
	h.installed = problem == nil
	return problem
}

func copyHook(opts *options, to string) *Problem {
	if err := CopyProgram(opts.bundledHook, to); err != nil {
		return problemf(v1alpha1.ReasonCDIHookMissing, "install the CDI hook as %s: %v", to, err)
	}
	return nil
}

// withProgram returns the hooks with one program in place of another.
func withProgram(hooks []*specs.Hook, old, program string) []*specs.Hook {
	changed := make([]*specs.Hook, len(hooks))
	for i, hook := range hooks {
		changed[i] = new(*hook)
		if hook.Path == old {
			changed[i].Path = program
		}
	}
	return changed
}

// CopyProgram is atomic: a container that starts meanwhile runs the old program
// or the new, whole.
func CopyProgram(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer func() { _ = source.Close() }()
	if err := os.MkdirAll(filepath.Dir(to), 0o755); err != nil {
		return err
	}
	target, err := renameio.NewPendingFile(to,
		renameio.WithTempDir(filepath.Dir(to)), renameio.WithStaticPermissions(0o755))
	if err != nil {
		return err
	}
	defer func() { _ = target.Cleanup() }()
	if _, err := io.Copy(target, source); err != nil {
		return err
	}
	return target.CloseAtomicallyReplace()
}
