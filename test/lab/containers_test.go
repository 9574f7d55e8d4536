package lab

import (
	"os"
	"testing"
	"testing/fstest"
)

func TestContainerIsListedOnceItsStartIsComplete(t *testing.T) {
	for name, test := range map[string]struct {
		status string
		want   int
	}{
		"started":       {`{"Version": "v1", "CreatedAt": 1, "StartedAt": 2}`, 1},
		"being started": {`{"Version": "v1", "CreatedAt": 1, "StartedAt": 0}`, 0},
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			err := os.CopyFS(root, fstest.MapFS{
				statusDir[1:] + "/id/status": {Data: []byte(test.status)},
				taskDir[1:] + "/id/config.json": {
					Data: []byte(`{"annotations": {"io.kubernetes.cri.container-name": "main"}}`),
				},
				taskDir[1:] + "/id/init.pid": {Data: []byte("7")},
				"proc/7/cmdline":             {Data: []byte("/workload\x00")},
				"proc/7/environ":             {Data: []byte("HOME=/\x00")},
			})
			if err != nil {
				t.Fatal(err)
			}
			if got, err := listContainers("node", root); err != nil || len(got) != test.want {
				t.Errorf("got %+v and error %v, want %d containers", got, err, test.want)
			}
		})
	}
}
