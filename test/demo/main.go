// Command demo starts the lab, shows the cases of package scenario on it, and
// cleans up. `make demo` runs it.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/scenario"
)

func main() {
	log.SetFlags(0)
	log.SetOutput(os.Stdout)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	began := time.Now()
	l, err := lab.Start(ctx, lab.Options{Logf: log.Printf})
	if err != nil {
		return err
	}
	if err := errors.Join(show(ctx, l), l.Stop(context.WithoutCancel(ctx))); err != nil {
		return err
	}
	log.Printf("\nAll cases passed in %s. For a cluster to try things on: make lab-up",
		time.Since(began).Round(time.Second))
	return nil
}

func show(ctx context.Context, l *lab.Lab) error {
	if err := l.WaitReady(ctx); err != nil {
		return err
	}
	nodes, err := l.Kubectl(ctx, "get", "gpunodes")
	if err != nil {
		return err
	}
	log.Printf("\nKubernetes and its containers are real; the GPUs are simulated.\n\n$ kubectl get gpunodes\n%s", nodes)
	log.Print("Each line below is a pod, its node, and the GPUs in its container's /dev.")

	var failures []error
	for _, c := range scenario.All() {
		log.Printf("\n%s", c.Title)
		if !play(ctx, c.Name, func(t lab.T) { c.Run(l.Env(t, c.Need)) }) {
			failures = append(failures, fmt.Errorf("case %s failed", c.Name))
		}
		if ctx.Err() != nil {
			return errors.New("interrupted")
		}
	}
	return errors.Join(failures...)
}
