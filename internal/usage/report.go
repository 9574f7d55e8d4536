// Package usage is the format in which a node agent tells what its GPUs are doing.
// The agent serves it over HTTP, and kubectl gpu reads it through the API server's pod proxy.
//
// A reading that failed, or that the GPU does not support, is nil and never 0.
package usage

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// Path is where an agent serves its Report, on the port of its metrics.
const Path = "/usage"

// Report is an agent's latest sample.
type Report struct {
	Time metav1.Time `json:"time"`
	// ProcessesHidden says why the agent cannot see processes. No GPU has Pods then.
	ProcessesHidden string `json:"processesHidden,omitempty"`
	GPUs            []GPU  `json:"gpus"`
}

// GPU is the use of one physical GPU.
type GPU struct {
	UUID string `json:"uuid"`
	// Utilization is the part of the time in which a kernel ran, from 0 to 1.
	Utilization        *float64 `json:"utilization,omitempty"`
	MemoryUsedBytes    *int64   `json:"memoryUsedBytes,omitempty"`
	PowerWatts         *float64 `json:"powerWatts,omitempty"`
	TemperatureCelsius *float64 `json:"temperatureCelsius,omitempty"`
	// ThrottledBy lists what slows the GPU's clocks at present, such as "power" or "heat".
	ThrottledBy []string `json:"throttledBy,omitempty"`
	// OutsideMemoryBytes is what the processes that are in no pod use.
	OutsideMemoryBytes *int64 `json:"outsideMemoryBytes,omitempty"`
	// Pods lists the pods that hold the GPU or a part of it.
	Pods []Pod `json:"pods,omitempty"`
}

// Pod is one pod's use of one GPU.
type Pod struct {
	Namespace       string    `json:"namespace"`
	Name            string    `json:"name"`
	UID             types.UID `json:"uid,omitempty"`
	Utilization     *float64  `json:"utilization,omitempty"`
	MemoryUsedBytes *int64    `json:"memoryUsedBytes,omitempty"`
}
