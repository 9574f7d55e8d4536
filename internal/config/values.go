package config

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/yamlfile"
)

// ResourceName is an extended resource, with or without "nvidia.com/".
type ResourceName string

// Qualified returns the name with its domain.
func (n ResourceName) Qualified() corev1.ResourceName {
	return corev1.ResourceName(schema.ResourcePrefix + strings.TrimPrefix(string(n), schema.ResourcePrefix))
}

// Pattern matches a whole product or profile name. A "*" stands for any text.
type Pattern string

// Matches reports whether text fits the pattern.
func (p Pattern) Matches(text string) bool {
	prefix, rest, hasStar := strings.Cut(string(p), "*")
	text, matches := strings.CutPrefix(text, prefix)
	if !hasStar {
		return matches && text == ""
	}
	for matches {
		var part string
		part, rest, hasStar = strings.Cut(rest, "*")
		if !hasStar {
			return strings.HasSuffix(text, part)
		}
		_, text, matches = strings.Cut(text, part)
	}
	return false
}

// DeviceRef names a GPU or a MIG device by UUID, or by index: "2" or "2:0".
type DeviceRef string

var (
	gpuRef = regexp.MustCompile(`^(?i:0|[1-9][0-9]*|GPU-[0-9a-f-]{36})$`)
	migRef = regexp.MustCompile(
		`^(?i:(0|[1-9][0-9]*):(0|[1-9][0-9]*)|MIG-[0-9a-f-]{36}|MIG-GPU-[0-9a-f-]{36}/[0-9]+/[0-9]+)$`)
)

// IndexRef returns the index form of a GPU, or of one of its MIG devices.
func IndexRef(g gpu.GPU, mig *gpu.MIGInstance) DeviceRef {
	if mig == nil {
		return DeviceRef(strconv.Itoa(g.Index))
	}
	return DeviceRef(fmt.Sprintf("%d:%d", g.Index, mig.Index))
}

// anyNames reports whether one of refs names the device. A GPU's name covers its
// MIG devices.
func anyNames(refs []DeviceRef, g gpu.GPU, mig *gpu.MIGInstance) bool {
	names := []string{string(IndexRef(g, nil)), g.UUID}
	if mig != nil {
		names = append(names, string(IndexRef(g, mig)), mig.UUID)
	}
	return slices.ContainsFunc(names, func(name string) bool {
		return slices.ContainsFunc(refs, func(ref DeviceRef) bool {
			return len(ref) == len(name) && strings.EqualFold(string(ref), name)
		})
	})
}

// UnmarshalYAML implements [yaml.Unmarshaler].
func (r *DeviceRef) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind != yaml.ScalarNode {
		return errors.New("want an index or a UUID")
	}
	*r = DeviceRef(strings.TrimSpace(node.Value))
	return nil
}

// DeviceSelector picks among the devices of a resource. It is written as "all",
// a count or a list. Its zero value picks all.
type DeviceSelector struct {
	Count int
	Refs  []DeviceRef
}

// All reports whether every device is picked.
func (s DeviceSelector) All() bool {
	return s.Count == 0 && len(s.Refs) == 0
}

// UnmarshalYAML implements [yaml.Unmarshaler].
func (s *DeviceSelector) UnmarshalYAML(node *yaml.Node) error {
	*s = DeviceSelector{}
	if strings.EqualFold(strings.TrimSpace(node.Value), "all") {
		return nil
	}
	if count, _ := yamlfile.Int(node); count > 0 { // It is zero for a node that is no number.
		s.Count = count
		return nil
	}
	if node.Kind == yaml.SequenceNode {
		if err := node.Decode(&s.Refs); err == nil && len(s.Refs) > 0 {
			return nil
		}
	}
	return errors.New(`want "all", a count above zero, or a list of indexes and UUIDs`)
}

// XIDSet is a list of XIDs, and of the words "xids" and "all".
type XIDSet []string

// The words of an XIDSet. Both stand for every XID.
const (
	everyXID   = "xids"
	everyCheck = "all"
)

// Has reports whether the set covers the XID.
func (s XIDSet) Has(xid int) bool {
	return slices.ContainsFunc(s, func(word string) bool {
		n, err := strconv.Atoi(word)
		return err == nil && n == xid || strings.EqualFold(word, everyXID) || strings.EqualFold(word, everyCheck)
	})
}

// HasVitals reports whether the set covers the polled readings too.
func (s XIDSet) HasVitals() bool {
	return slices.ContainsFunc(s, func(word string) bool { return strings.EqualFold(word, everyCheck) })
}

// UnmarshalYAML implements [yaml.Unmarshaler].
func (s *XIDSet) UnmarshalYAML(node *yaml.Node) error {
	words, err := unmarshalWords[string](node)
	*s = words
	return err
}

// unmarshalWords reads a list of words, or words joined by commas.
func unmarshalWords[T ~string](node *yaml.Node) ([]T, error) {
	var words []T
	for _, item := range yamlfile.Items(node) {
		if item.Kind != yaml.ScalarNode {
			return nil, errors.New("want a word or a number, or a list of them")
		}
		words = append(words, splitWords[T](item.Value)...)
	}
	return words, nil
}

func splitWords[T ~string](text string) []T {
	var words []T
	for word := range strings.SplitSeq(text, ",") {
		if word = strings.TrimSpace(word); word != "" {
			words = append(words, T(word))
		}
	}
	return words
}
