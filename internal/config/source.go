package config

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpupack/gpupack/pkg/yamlfile"
)

// maxFileBytes is the most that a ConfigMap holds.
const maxFileBytes = 1 << 20

// The ways of choosing a config for a node that names none.
const (
	fallbackNamed  = "named"
	fallbackSingle = "single"
	fallbackEmpty  = "empty"
)

// Source makes a node's Config from defaults, a file, environment variables and
// flags, each outranking those before it.
type Source struct {
	// Defaults may be changed until the first Load.
	Defaults *Config

	file        string
	directory   string
	defaultName string
	fallbacks   []string
	flags       *pflag.FlagSet

	// last and lastBad cache the latest valid and invalid file, since an agent calls Load in every reconcile.
	last, lastBad *outcome
}

// outcome is what a file's content makes: a config or an error.
type outcome struct {
	content []byte
	config  *Config
	err     error
}

// NewSource returns a Source whose flags are added to fs.
func NewSource(fs *pflag.FlagSet) *Source {
	s := &Source{Defaults: Default(), flags: fs}
	Default().addFlags(fs)
	fs.StringVar(&s.file, "config-file", "", "Config file. It is read again when it changes.")
	BindEnv(fs, "config-file", "CONFIG_FILE", "GFD_CONFIG_FILE")
	fs.StringVar(&s.directory, "config-dir", "",
		"Folder of config files, such as a ConfigMap, among which a node label chooses.")
	BindEnv(fs, "config-dir", "CONFIG_FILE_SRCDIR")
	fs.StringVar(&s.defaultName, "default-config", "", "File of --config-dir for a node without the label.")
	BindEnv(fs, "default-config", "DEFAULT_CONFIG")
	fs.StringSliceVar(&s.fallbacks, "fallback-strategies", []string{fallbackNamed, fallbackSingle},
		`What to try with no label and no default: the file named "default" (named), `+
			`the only file (single), no file (empty).`)
	BindEnv(fs, "fallback-strategies", "FALLBACK_STRATEGIES")
	fs.Var(newWords((*[]ListStrategy)(&s.Defaults.Flags.Plugin.ListStrategies)), "default-device-list-strategy",
		"Like --device-list-strategy, but a config file outranks it.")
	fs.BoolVar(&s.Defaults.Flags.FailOnInitError, "default-fail-on-init-error", s.Defaults.Flags.FailOnInitError,
		"Like --fail-on-init-error, but a config file outranks it.")
	fs.StringVar(&s.Defaults.HostRoot, "host-root", "",
		"Where the host's / is mounted in this container. "+
			"The driver's roots are then sought below it, and not at --driver-root-ctr-path.")
	return s
}

// FileError is an error in the file that --config-file names.
type FileError struct{ error }

func (e FileError) Unwrap() error { return e.error }

// Check reports the errors that do not depend on the node's label. A program should not
// start with any, unless it is a [FileError] and the program has an earlier config to use.
func (s *Source) Check() error {
	for _, fallback := range s.fallbacks {
		errs := oneOf(field.NewPath("--fallback-strategies"), fallback, fallbackNamed, fallbackSingle, fallbackEmpty)
		if errs != nil {
			return errs[0]
		}
	}
	switch {
	case s.file == "":
		_, err := s.WithoutFile()
		return err
	case s.directory != "":
		return errors.New("--config-file and --config-dir exclude each other")
	}
	if _, err := s.Load(""); err != nil {
		return FileError{err}
	}
	return nil
}

// WithoutFile returns the config that the flags and the environment make alone.
func (s *Source) WithoutFile() (*Config, error) { return s.build(nil) }

// Load returns the config of a node whose label names the given file, or none.
// It returns the same pointer while the file's content stays the same.
func (s *Source) Load(name string) (*Config, error) {
	file, err := s.choose(name)
	if err != nil {
		return nil, err
	}
	if file == "" {
		return s.WithoutFile()
	}
	content, err := yamlfile.Read(file, maxFileBytes)
	if err != nil {
		return nil, fmt.Errorf("read config %s: %w", file, err)
	}
	config, err := s.build(content)
	if err != nil {
		return nil, fmt.Errorf("config %s: %w", file, err)
	}
	return config, nil
}

// Content returns the file behind the config that Load last returned.
func (s *Source) Content() []byte { return s.last.content }

func (s *Source) build(content []byte) (*Config, error) {
	for _, known := range []*outcome{s.last, s.lastBad} {
		if known != nil && bytes.Equal(content, known.content) {
			return known.config, known.err
		}
	}
	config, err := s.Parse(content)
	if err != nil {
		s.lastBad = &outcome{content: content, err: err}
		return nil, err
	}
	s.last = &outcome{content: content, config: config}
	return config, nil
}

// Parse returns the config that a file with this content would make.
func (s *Source) Parse(content []byte) (*Config, error) {
	text, err := yamlfile.Text(content)
	if err != nil {
		return nil, err
	}
	config := *s.Defaults
	if err := yamlfile.Decode(text, &config); err != nil && !errors.Is(err, yamlfile.ErrEmpty) {
		return nil, err
	}
	if err := s.override(&config); err != nil {
		return nil, err
	}
	config.lowerKeywords()
	return &config, yamlfile.Join(config.validate())
}

// override applies the flags that were given to config, so that they outrank the file.
func (s *Source) override(config *Config) error {
	target := pflag.NewFlagSet("", pflag.ContinueOnError)
	config.addFlags(target)
	var errs []error
	target.VisitAll(func(flag *pflag.Flag) {
		if _, isAlias := flag.Value.(alias); !isAlias && s.flags.Changed(flag.Name) {
			errs = append(errs, flag.Value.Set(s.flags.Lookup(flag.Name).Value.String()))
		}
	})
	return errors.Join(errs...)
}

// choose returns the path of the node's config file, which is empty for none.
func (s *Source) choose(name string) (string, error) {
	if s.directory == "" {
		return s.file, nil
	}
	names, err := listConfigs(s.directory)
	if err != nil {
		return "", err
	}
	if name == "" {
		name = s.defaultName
	}
	for _, fallback := range s.fallbacks {
		switch {
		case name != "":
		case fallback == fallbackNamed && slices.Contains(names, "default"):
			name = "default"
		case fallback == fallbackSingle && len(names) == 1:
			name = names[0]
		case fallback == fallbackEmpty:
			return "", nil
		}
	}
	if name == "" {
		return "", fmt.Errorf("the node names no config and there is no default; %s has %s", s.directory, someOf(names))
	}
	// Looking the name up, and not opening it, keeps a label from being a path.
	if !slices.Contains(names, name) {
		return "", fmt.Errorf("there is no config %q; %s has %s", name, s.directory, someOf(names))
	}
	return filepath.Join(s.directory, name), nil
}

func listConfigs(directory string) ([]string, error) {
	entries, err := os.ReadDir(directory)
	if err != nil {
		return nil, fmt.Errorf("list configs: %w", err)
	}
	var names []string
	for _, entry := range entries {
		// The kubelet's own entries in a ConfigMap volume start with two dots.
		if !entry.IsDir() && !strings.HasPrefix(entry.Name(), "..") {
			names = append(names, entry.Name())
		}
	}
	return names, nil
}

// someOf lists the first few names, since a ConfigMap may have a file for each node.
func someOf(names []string) string {
	const most = 10
	if len(names) <= most {
		return fmt.Sprintf("%q", names)
	}
	return fmt.Sprintf("%q and %d more", names[:most], len(names)-most)
}
