package release

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"
)

const module = "github.com/gpupack/gpupack"

var programs = []string{"device-plugin", "dra-driver", "topo-scorer", "kubectl-gpu"}

func TestChecksums(t *testing.T) {
	download(t)
	checked := shell(t, built+"/dist", "sha256sum --check --strict SHA256SUMS")
	files, err := os.ReadDir(built + "/dist")
	must(t, err)
	for _, file := range files {
		if file.Name() != "SHA256SUMS" {
			wantIn(t, checked, file.Name()+": OK")
		}
	}
}

func TestVersions(t *testing.T) {
	download(t)
	for _, program := range programs {
		wantIn(t, shell(t, built+"/bin/linux-"+runtime.GOARCH, "./"+program+" --version"), version)
	}
}

func TestKubectlPlugin(t *testing.T) {
	home := download(t)
	must(t, os.MkdirAll(home+"/.local/bin", 0o755))
	script := replace(t, documented(t, "Install the kubectl plugin")[0], "amd64", runtime.GOARCH)
	search := strings.Join([]string{home + "/.local/bin", os.Getenv("GPUPACK_LAB_TOOLS"), os.Getenv("PATH")}, ":")
	wantIn(t, shell(t, home, script, "HOME="+home, "PATH="+search), version)
}

func TestKrewManifest(t *testing.T) {
	dist := download(t) + "/dist"
	var plugin struct {
		Spec struct {
			Version   string
			Platforms []struct {
				Selector         struct{ MatchLabels struct{ OS, Arch string } }
				URI, SHA256, Bin string
			}
		}
	}
	must(t, yaml.Unmarshal([]byte(read(t, dist+"/gpu.yaml")), &plugin))
	if plugin.Spec.Version != version || len(plugin.Spec.Platforms) != 1 {
		t.Fatalf("the manifest has %+v, want %s for one platform", plugin.Spec, version)
	}
	platform := plugin.Spec.Platforms[0]
	if got := platform.Selector.MatchLabels; got.OS != runtime.GOOS || got.Arch != runtime.GOARCH {
		t.Errorf("the platform is %+v", got)
	}
	archive := path.Base(platform.URI)
	wantIn(t, platform.SHA256, fmt.Sprintf("%x", sha256.Sum256([]byte(read(t, filepath.Join(dist, archive))))))
	wantIn(t, shell(t, dist, "tar --list --file "+archive), "LICENSE\n"+platform.Bin+"\n")
}

// TestGoInstall has git answer for the module's address with a copy of the checkout.
func TestGoInstall(t *testing.T) {
	dir := download(t)
	tag := "v0.0.0-install-" + strings.ToLower(rand.Text())
	env := []string{
		"GOBIN=" + dir, "GONOPROXY=" + module, "GONOSUMDB=" + module,
		"GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_GLOBAL=" + dir + "/gitconfig",
	}
	write(t, dir+"/gitconfig",
		fmt.Sprintf("[user]\nname = test\nemail = test@example.com\n[url \"file://%s/repository\"]\n"+
			"insteadOf = https://%s\n", dir, module))
	must(t, os.Mkdir(dir+"/repository", 0o755))
	shell(t, checkout, "cp -R api cmd internal pkg go.mod go.sum LICENSE "+dir+"/repository")
	shell(t, dir+"/repository",
		"git init --quiet && git add . && git commit --quiet --message=Copy && git tag "+tag, env...)

	// The usual module cache keeps the dependencies from being compiled again.
	forgetModule(t, strings.TrimSpace(shell(t, dir, "go env GOMODCACHE")), tag)
	script := replace(t, documented(t, "Install the kubectl plugin")[1], "@latest", "@"+tag)
	shell(t, dir, replace(t, script, "kubectl-gpu", "..."), env...)
	for _, program := range programs {
		wantIn(t, shell(t, dir, "./"+program+" --version"), tag)
	}
}

// forgetModule removes, when the test ends, what Go has cached of the copy.
func forgetModule(t *testing.T, cache, tag string) {
	t.Helper()
	clone := fmt.Sprintf("%s/cache/vcs/%x", cache, sha256.Sum256([]byte("git3:https://"+module)))
	source := cache + "/" + module + "@" + tag
	t.Cleanup(func() {
		// Go makes the source read-only. It is missing if the test failed early.
		_ = filepath.WalkDir(source, func(path string, _ os.DirEntry, _ error) error { return os.Chmod(path, 0o755) })
		downloads, _ := filepath.Glob(cache + "/cache/download/" + module + "/@v/" + tag + ".*")
		for _, path := range append(downloads, cache+"/cache/download/"+module+"/@v/list",
			source, clone, clone+".info", clone+".lock") {
			must(t, os.RemoveAll(path))
		}
	})
}
