// Package recovery replaces the GPU pods that can never work.
package recovery

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/rest"
)

// Controller runs in the scheduler's leader.
type Controller struct{}

// NewController must be called before the factory is started.
func NewController(*Options, *rest.Config, informers.SharedInformerFactory, prometheus.Registerer) (*Controller, error) {
	return &Controller{}, nil
}

// Run works until the context ends.
func (*Controller) Run(context.Context) {}
