package deviceplugin

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/test/fakenode"
	"github.com/gpupack/gpupack/test/registrar"
)

const oneLost = fourT4s + "gpus: [{index: 1, lost: true}]\n"

// beside returns a bench for a second process on the same node.
func (b *bench) beside() *bench {
	other := *b
	return &other
}

// awaitOther waits for a registration that is not the given one.
func (b *bench) awaitOther(old *registrar.Plugin) *registrar.Plugin {
	b.t.Helper()
	var p *registrar.Plugin
	b.eventually(func() error {
		p = b.kubelet.Plugin(gpuResource)
		if p == old || len(p.Devices()) == 0 {
			return errors.New("there is no new registration")
		}
		return nil
	})
	return p
}

func TestOldProcessAnswersUntilItIsStoppedAndReturnsIfTheNewOneDies(t *testing.T) {
	t.Parallel()
	old := newBench(t, fourT4s)
	old.start()
	first := old.await(gpuResource, 4, 0)
	old.awaitHTTP("/readyz", http.StatusOK, "")

	successor := old.beside()
	successor.start()
	old.awaitOther(first)
	old.write("machine.yaml", oneLost)
	second := old.await(gpuResource, 3, 1)
	old.awaitHTTP("/readyz", http.StatusOK, "serving 4 of 4")
	if _, err := old.allocate(first, first.IDs(pluginapi.Healthy)[0]); err != nil {
		t.Errorf("the old process, after the new one has registered: %v", err)
	}

	_ = successor.stop(syscall.SIGKILL)
	old.awaitOther(second)
	old.await(gpuResource, 3, 1)

	// A killed process leaves its socket to the next one that starts.
	successor.start()
	successor.awaitHTTP("/readyz", http.StatusOK, "serving 3 of 4")
	old.must(old.stop(syscall.SIGTERM))
	if sockets, _ := filepath.Glob(old.path("device-plugins/gpupack-*")); len(sockets) != 1 {
		t.Errorf("the sockets are %v, want only the survivor's", sockets)
	}
}

func TestBrokenSuccessorLeavesTheKubeletAlone(t *testing.T) {
	t.Parallel()
	for reason, flags := range map[string]func(*bench) []string{
		"NoDriver": func(b *bench) []string {
			b.write("other.yaml", fourT4s+"driver: absent\n")
			return []string{"--simulate", b.path("other.yaml"), "--fail-on-init-error=false"}
		},
		"write CDI spec": func(b *bench) []string {
			return []string{"--device-list-strategy=cdi-cri", "--cdi-root", b.path("machine.yaml")}
		},
	} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			old := newBench(t, fourT4s)
			old.start()
			first := old.await(gpuResource, 4, 0)
			old.awaitHTTP("/readyz", http.StatusOK, "")
			broken := old.beside()
			broken.start(flags(old)...)
			broken.awaitHTTP("/readyz", http.StatusServiceUnavailable, "previous pod")
			broken.awaitHTTP("/readyz", http.StatusServiceUnavailable, reason)

			old.write("machine.yaml", oneLost)
			if old.await(gpuResource, 3, 1) != first {
				t.Error("the kubelet has had another registration")
			}
		})
	}
}

func TestSuspendedGuardPicksNeitherOfTwoPods(t *testing.T) {
	n := newGuardedNode(t)
	n.Run(podA, "")
	n.Allocate(fakenode.Entry(podA, "main", gpuResource, "GPU-0", "GPU-1"),
		fakenode.Entry(podB, "main", gpuResource, "GPU-1", "GPU-2"),
		fakenode.Entry(podB, "other", gpuResource, "GPU-3"))
	n.guard.suspend()
	n.want(nil, "a GPU with one holder", "GPU-3")
	n.want(errGivenTwice, "while suspended", "GPU-0", "GPU-1")
	n.guard.resume()
	n.want(errGivenTwice, "while the other process's choice may be starting", "GPU-0", "GPU-1")
	n.passStartLimit()
	n.want(nil, "later", "GPU-0", "GPU-1")
}

func TestRegistersAgainWithoutAReconcile(t *testing.T) {
	t.Parallel()
	b := newBench(t, fourT4s)
	b.newInProcessPlugin().serveOneGPU(t, false)
	first := b.await(gpuResource, 1, 0)
	first.HangUp()
	second := b.awaitOther(first)

	// A kubelet that starts removes every socket.
	b.kubelet.Stop()
	b.must(os.Remove(second.Socket))
	b.kubelet = registrar.Start(t, b.root)
	b.await(gpuResource, 1, 0)
}

func TestRestartsWithTheLastGoodConfig(t *testing.T) {
	t.Parallel()
	sliced := func(replicas string) string {
		return "sharing: {timeSlicing: {resources: [{name: gpu, replicas: " + replicas + "}]}}"
	}
	b := newBench(t, fourT4s)
	b.write("config.yaml", sliced("2"))
	b.start("--config-file", b.path("config.yaml"))
	b.await(gpuResource, 8, 0)
	b.eventually(func() error {
		_, err := os.Stat(b.path("gpupack/config.json"))
		return err
	})
	for _, bad := range []string{"migStrategy: mixed", sliced("30000")} {
		b.must(b.stop(syscall.SIGTERM))
		b.await(gpuResource, 0, 0)
		b.write("config.yaml", bad)
		b.start("--config-file", b.path("config.yaml"))
		b.await(gpuResource, 8, 0)
		b.awaitHTTP("/readyz", http.StatusOK, "keeping the last good config")
	}
}
