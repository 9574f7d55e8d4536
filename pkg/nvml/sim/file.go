package sim

import (
	"errors"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/gpupack/gpupack/pkg/yamlfile"
)

// maxFileBytes is several times what the largest machine takes.
const maxFileBytes = 256 << 10

// machineFile is the format that docs/simulation.md describes.
type machineFile struct {
	Model           string      `yaml:"model,omitempty"`
	Count           *whole      `yaml:"count,omitempty"`
	Driver          string      `yaml:"driver,omitempty"`
	DriverVersion   string      `yaml:"driverVersion,omitempty"`
	CUDAVersion     string      `yaml:"cudaVersion,omitempty"`
	BootID          string      `yaml:"bootID,omitempty"`
	MachineType     string      `yaml:"machineType,omitempty"`
	Clique          string      `yaml:"clique,omitempty"`
	PersistenceMode *bool       `yaml:"persistenceMode,omitempty"`
	Latency         latencySpec `yaml:"latency,omitempty"`
	NVSwitch        *bool       `yaml:"nvswitch,omitempty"`
	Topology        string      `yaml:"topology,omitempty"`
	PCIe            string      `yaml:"pcie,omitempty"`
	GPUs            []gpuSpec   `yaml:"gpus,omitempty"`
	Models          []model     `yaml:"models,omitempty"`
}

type gpuSpec struct {
	Index       *whole   `yaml:"index"`
	Model       string   `yaml:"model,omitempty"`
	UUID        string   `yaml:"uuid,omitempty"`
	Minor       *whole   `yaml:"minor,omitempty"`
	PCIAddress  string   `yaml:"pciAddress,omitempty"`
	PCIeRoot    *string  `yaml:"pcieRoot,omitempty"`
	NUMANode    *whole   `yaml:"numaNode,omitempty"`
	Unsupported []string `yaml:"unsupported,omitempty,flow"`
	Removed     bool     `yaml:"removed,omitempty"`
	VGPU        bool     `yaml:"vgpu,omitempty"`

	MIG       *[]string `yaml:"mig,omitempty,flow"`
	Condition condition `yaml:",inline"`
}

// condition is what can change in a GPU while the driver stays loaded.
type condition struct {
	Lost                  bool      `yaml:"lost,omitempty"`
	Hung                  bool      `yaml:"hung,omitempty"`
	Latency               *duration `yaml:"latency,omitempty"`
	Busy                  bool      `yaml:"busy,omitempty"`
	XIDs                  []xid     `yaml:"xids,omitempty,flow"`
	UncorrectableECC      whole     `yaml:"uncorrectableECC,omitempty"`
	RowRemapFailed        bool      `yaml:"rowRemapFailed,omitempty"`
	SRAMThresholdExceeded bool      `yaml:"sramThresholdExceeded,omitempty"`
	Recovery              string    `yaml:"recovery,omitempty"`
	DeadLinks             []whole   `yaml:"deadLinks,omitempty,flow"`
	Processes             []process `yaml:"processes,omitempty"`
	ProcessListFails      bool      `yaml:"processListFails,omitempty"`
	Load                  load      `yaml:",inline"`
}

// whole is an int that refuses a fraction, which the decoder would cut off.
type whole int

func (w *whole) UnmarshalYAML(node *yaml.Node) error {
	n, err := yamlfile.Int(node)
	*w = whole(n)
	return err
}

// wholeGPU is the instance of an XID that is not confined to one.
const wholeGPU = -1

// xid is written as a number, or as {xid: N, instance: I}.
type xid struct {
	Code     int `json:"code"`
	Instance int `json:"instance"`
}

func (x *xid) UnmarshalYAML(node *yaml.Node) error {
	var code whole
	if node.Kind != yaml.MappingNode {
		err := node.Decode(&code)
		*x = xid{Code: int(code), Instance: wholeGPU}
		return err
	}
	var fields map[string]whole
	err := node.Decode(&fields)
	code, hasCode := fields["xid"]
	instance, hasInstance := fields["instance"]
	if err != nil || !hasCode || !hasInstance || len(fields) != 2 || instance < 0 {
		return errors.New("want an XID, or {xid: N, instance: I}")
	}
	*x = xid{Code: int(code), Instance: int(instance)}
	return nil
}

func decodeMachineFile(data []byte) (*machineFile, error) {
	text, err := yamlfile.Text(data)
	if err != nil {
		return nil, err
	}
	// A matrix from a web page is indented with no-break spaces.
	lines := tidyMatrices(strings.Split(strings.ReplaceAll(text, "\u00a0", " "), "\n"))
	file := &machineFile{}
	return file, yamlfile.Decode(strings.Join(lines, "\n"), file)
}

var matrixKey = regexp.MustCompile(`^(?i)(topology|pcie): *[|>][-+0-9]*\s*(#.*)?$`)

// tidyMatrices makes valid YAML of a pasted matrix, whose header begins with a
// tab or more spaces than its rows and has terminal codes in it.
func tidyMatrices(lines []string) []string {
	inMatrix := false
	for i, line := range lines {
		content := strings.TrimSpace(line)
		if key := matrixKey.FindStringSubmatch(line); key != nil {
			lines[i], inMatrix = key[1]+": |", true
		} else if inMatrix && (content == "" || !strings.HasPrefix(line, content)) {
			lines[i] = "  " + strings.ReplaceAll(content, "\x1b", "")
		} else {
			inMatrix = false
		}
	}
	return lines
}
