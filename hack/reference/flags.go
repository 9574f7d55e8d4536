package main

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	_ "k8s.io/component-base/logs/json/register" // As the agents do.

	"github.com/gpupack/gpupack/internal/cli"
	"github.com/gpupack/gpupack/internal/deviceplugin"
	"github.com/gpupack/gpupack/internal/dra"
)

func writeFlags(p *page) error { //nolint:unparam // The other pages can fail.
	p.paragraph("# Flags")
	p.paragraph("Every program also takes `--help` and `--version`. The chart sets the flags from its [values](values.md).")

	agents := []*cobra.Command{deviceplugin.NewCommand(), dra.NewCommand()}
	shared := func(f *pflag.Flag) bool {
		return !slices.ContainsFunc(agents, func(agent *cobra.Command) bool {
			return agent.LocalFlags().Lookup(f.Name) == nil
		})
	}
	p.paragraph("## Both node agents")
	p.paragraph("A flag outranks its environment variables, of which the first that is set counts, " +
		"and those outrank the config file.")
	p.flagTable(agents[0], shared)
	for _, agent := range agents {
		p.command(agent, func(f *pflag.Flag) bool { return !shared(f) })
	}

	p.paragraph("## topo-scorer")
	p.paragraph("It has the [flags of kube-scheduler]" +
		"(https://kubernetes.io/docs/reference/command-line-tools-reference/kube-scheduler/) " +
		"and [those of recovery](../recovery.md#settings). `--cluster-check-interval` is how often it looks for " +
		"[an upgrade of the cluster](../install.md#upgrading-kubernetes): `1m` by default, and `0` for never. " +
		"[Scheduling](../scheduling.md) describes its part of the config file.")

	p.command(cli.NewCommand(), func(*pflag.Flag) bool { return true })
	return nil
}

func (p *page) command(cmd *cobra.Command, include func(*pflag.Flag) bool) {
	heading := "## "
	if cmd.HasParent() {
		heading = "### "
	}
	p.paragraph(heading + cmd.CommandPath())
	p.paragraph(prose(cmd.Short) + ".")
	p.flagTable(cmd, include)
	for _, sub := range cmd.Commands() {
		if sub.IsAvailableCommand() {
			p.command(sub, include)
		}
	}
}

func (p *page) flagTable(cmd *cobra.Command, include func(*pflag.Flag) bool) {
	var rows [][]string
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		if !f.Hidden && include(f) {
			rows = append(rows, flagRow(f))
		}
	})
	p.table([]string{"Flag", "Default", "Meaning"}, rows)
}

// variables matches what config.BindEnv adds to a flag's usage.
var variables = regexp.MustCompile(` \[(\$\w+(?:, \$\w+)*)\]$`)

func flagRow(f *pflag.Flag) []string {
	argument, usage := pflag.UnquoteUsage(f)
	names := []string{strings.TrimSpace("--" + f.Name + " " + argument)}
	if f.Shorthand != "" {
		names = append([]string{"-" + f.Shorthand}, names...)
	}
	if found := variables.FindStringSubmatch(usage); found != nil {
		usage = strings.TrimSuffix(usage, found[0])
		names = append(names, strings.Split(found[1], ", ")...)
	}
	return []string{code(names...), code(defaultOf(f)), prose(usage)}
}

// defaultOf returns a flag's default without the home folder, so that the page is the same on every machine.
func defaultOf(f *pflag.Flag) string {
	if f.DefValue == "[]" {
		return ""
	}
	if home, err := os.UserHomeDir(); err == nil {
		return strings.Replace(f.DefValue, filepath.Join(home, ".kube"), "~/.kube", 1)
	}
	return f.DefValue
}
