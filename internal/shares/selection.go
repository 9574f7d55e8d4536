package shares

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/schema"
)

// selectionAlphabet has the characters that the admission policy allows in a selection.
const selectionAlphabet = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_.,;/() \n"

var errSelectionChanged = errors.New("the annotations that choose its GPUs were changed: create the pod again")

// selection has HAMi's annotations that choose among GPUs.
type selection struct {
	useUUIDs, avoidUUIDs, useTypes, avoidTypes string
}

// findSelection returns the selection with this checksum. The annotations are too long for a template's name, so
// they are read from a pod that names the template.
func findSelection(checksum string, pods []*corev1.Pod) (selection, error) {
	if checksum == "" {
		return selection{}, nil
	}
	for _, pod := range pods {
		s := selection{
			useUUIDs: pod.Annotations[schema.AnnotationUseUUIDs], avoidUUIDs: pod.Annotations[schema.AnnotationAvoidUUIDs],
			useTypes: pod.Annotations[schema.AnnotationUseTypes], avoidTypes: pod.Annotations[schema.AnnotationAvoidTypes],
		}
		if s.checksum() == checksum {
			return s, nil
		}
	}
	return selection{}, errSelectionChanged
}

// checksum repeats the arithmetic of the admission policy, as CEL has no hash function. It need not resist
// forgery: a template serves only its own namespace.
func (s selection) checksum() string {
	var sum int64
	for i, character := range []rune(strings.Join([]string{s.useUUIDs, s.avoidUUIDs, s.useTypes, s.avoidTypes}, ";")) {
		mixed := int64(i*128+strings.IndexRune(selectionAlphabet, character)+2) * 2654435761 % 2147483647
		sum += mixed * mixed % 1000000000039
	}
	return strconv.FormatInt(sum, 10)
}

// selectors quotes the pod's text, so that none of it is read as CEL or as a pattern.
func (s selection) selectors() []resourceapi.DeviceSelector {
	var selectors []resourceapi.DeviceSelector
	add := func(negation, expression string) {
		if expression != "" {
			selectors = append(selectors, selector(negation+"("+expression+")"))
		}
	}
	add("", hasUUID(s.useUUIDs))
	add("!", hasUUID(s.avoidUUIDs))
	add("", hasType(s.useTypes))
	add("!", hasType(s.avoidTypes))
	return selectors
}

func hasUUID(list string) string {
	uuids := items(list, strconv.Quote)
	if len(uuids) == 0 {
		return ""
	}
	return fmt.Sprintf("%s in [%s]", attribute(schema.AttributeUUID), strings.Join(uuids, ", "))
}

// hasType matches any part of the product's name, in any case. HAMi has shown that name with "NVIDIA-" before it,
// so manifests may have that too.
func hasType(list string) string {
	patterns := items(list, regexp.QuoteMeta)
	if len(patterns) == 0 {
		return ""
	}
	return fmt.Sprintf(`("NVIDIA-" + %s).matches(%q)`, attribute(schema.AttributeProductName), "(?i)"+strings.Join(patterns, "|"))
}

func items(list string, quote func(string) string) []string {
	var quoted []string
	for item := range strings.SplitSeq(list, ",") {
		if item = strings.TrimSpace(item); item != "" {
			quoted = append(quoted, quote(item))
		}
	}
	return quoted
}

func attribute(name resourceapi.QualifiedName) string {
	return fmt.Sprintf("device.attributes[%q].%s", schema.DriverName, name)
}

func selector(expression string) resourceapi.DeviceSelector {
	return resourceapi.DeviceSelector{CEL: &resourceapi.CELDeviceSelector{Expression: expression}}
}
