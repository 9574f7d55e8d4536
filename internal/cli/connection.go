package cli

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/metadata"

	"github.com/gpupack/gpupack/internal/cli/repair"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
)

// completionTimeout keeps a cluster that does not answer from hanging the shell.
const completionTimeout = 5 * time.Second

var nodesResource = corev1.SchemeGroupVersion.WithResource("nodes")

// connection is kubectl's flags for reaching a cluster.
type connection struct {
	KubeFlags
	flags *pflag.FlagSet
}

// newConnection adds the flags to a command. Its help shows only the common ones.
func newConnection(cmd *cobra.Command, kube KubeFlags) connection {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	c := connection{kube, flags}
	c.AddFlags(flags)
	common := map[string]string{
		"kubeconfig": "kubeconfig `file` to use",
		"context":    "`name` of the kubeconfig context to use",
		"namespace":  "`name` of the namespace",
	}
	flags.VisitAll(func(flag *pflag.Flag) {
		if usage, shown := common[flag.Name]; shown {
			flag.Usage = usage
		} else {
			flag.Hidden = true
		}
	})
	cmd.Flags().AddFlagSet(flags)
	cmd.Long += "\n\nThe other flags that `kubectl options` lists for reaching a cluster work too."

	completeFlag(cmd, "namespace", func(cmd *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		return completions(c.names(cmd.Context(), corev1.SchemeGroupVersion.WithResource("namespaces"), ""), typed)
	})
	completeFlag(cmd, "context", func(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		config, _ := c.ToRawKubeConfigLoader().RawConfig() // Then there is nothing to offer.
		return completions(slices.Sorted(maps.Keys(config.Contexts)), typed)
	})
	return c
}

func (c connection) client() (*snapshot.Client, error) {
	config, err := c.ToRawKubeConfigLoader().ClientConfig()
	if err != nil {
		return nil, err
	}
	return snapshot.NewClient(config)
}

// given returns a flag's value from the command line.
func (c connection) given(name string) string { return c.flags.Lookup(name).Value.String() }

// kubectl returns the flags without which a printed command would reach another
// cluster. Credentials are never among them.
func (c connection) kubectl() repair.Kubectl {
	var flags repair.Kubectl
	for _, name := range []string{"kubeconfig", "context", "cluster", "server"} {
		if value := c.given(name); value != "" {
			flags = append(flags, "--"+name, value)
		}
	}
	return flags
}

// names lists objects for completion, which has no place for an error.
func (c connection) names(ctx context.Context, resource schema.GroupVersionResource, namespace string) []string {
	ctx, cancel := context.WithTimeout(ctx, completionTimeout)
	defer cancel()
	config, err := c.ToRawKubeConfigLoader().ClientConfig()
	if err != nil {
		return nil
	}
	client, err := metadata.NewForConfig(config)
	if err != nil {
		return nil
	}
	list, err := client.Resource(resource).Namespace(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil
	}
	names := make([]string, len(list.Items))
	for i := range list.Items {
		names[i] = list.Items[i].Name
	}
	return names
}

func completions(names []string, typed string) ([]string, cobra.ShellCompDirective) {
	return slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, typed) }),
		cobra.ShellCompDirectiveNoFileComp
}

func completeFlag(cmd *cobra.Command, name string, complete cobra.CompletionFunc) {
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc(name, complete))
}
