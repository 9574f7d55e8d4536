// Command values generates a chart's values.schema.json, the index of values
// that its templates read, and the page on the values of NVIDIA's charts.
//
//	values CHART PAGE
//
// A value's type follows from its default in values.yaml. A map with keys takes
// no others. A comment at the end of the key's line can say more, as
// "# @enum a b c" or as "# @type NAME" with a name from types.yaml. The
// word null makes an enum optional, and "# @optional" a section.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: values CHART PAGE")
	}
	if err := run(os.Args[1], os.Args[2]); err != nil {
		log.Fatal("values: ", err)
	}
}

func run(chart, page string) error {
	valuesFile, nvidiaFile := filepath.Join(chart, "values.yaml"), filepath.Join(chart, "files", "nvidia-values.yaml")
	values, err := os.ReadFile(valuesFile)
	if err != nil {
		return err
	}
	root, err := schemaOf(values)
	if err != nil {
		return fmt.Errorf("%s: %w", valuesFile, err)
	}
	nvidia, err := readNVIDIAValues(nvidiaFile)
	if err == nil {
		err = nvidia.addTo(root)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", nvidiaFile, err)
	}
	index := root.finish()
	return errors.Join(
		writeJSON(filepath.Join(chart, "values.schema.json"), root),
		writeJSON(filepath.Join(chart, "files", "values-index.json"), index),
		os.MkdirAll(filepath.Dir(page), 0o755),
		os.WriteFile(page, nvidia.page(), 0o644),
	)
}

func writeJSON[T any](file string, content *T) error {
	text, err := json.MarshalIndent(content, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(file, append(text, '\n'), 0o644)
}
