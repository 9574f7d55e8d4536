package replay

import (
	"testing"

	"github.com/gpupack/gpupack/pkg/gpu"
)

func FuzzReadNodesAndJobs(f *testing.F) {
	f.Add(nodeHeader + "a,64000,262144,8,V100\nb,1e3,1024.0,0,\n")
	f.Add("\xff\xfes\x00n\x00")
	f.Add("submission_time;duration;num_gpu\r\n0;3600;16\r\n")
	f.Fuzz(func(t *testing.T, text string) {
		path := writeFile(t, text)
		nodes, _ := ReadNodes(path)
		for _, n := range nodes {
			if n.Name == "" || n.CPU < 0 || n.Memory < 0 || n.GPUs < 0 || n.GPUs > gpu.MaxGPUs {
				t.Errorf("accepted %+v", n)
			}
		}
		jobs, _ := ReadJobs(path)
		for _, j := range jobs {
			if min(j.Submitted, j.Duration) < 0 || max(j.Submitted, j.Duration) > maxSeconds ||
				j.GPUs < 0 || j.GPUs > maxJobGPUs {
				t.Errorf("accepted %+v", j)
			}
		}
	})
}
