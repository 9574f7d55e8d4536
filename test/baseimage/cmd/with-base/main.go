// Command with-base serves the stand-in base on loopback while a command runs,
// and names it to that command in BASE_REPOSITORY and BASE_DIGEST.
//
//	with-base make dist
package main

import (
	"context"
	"log"
	"os"
	"os/exec"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/gpupack/gpupack/test/baseimage"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) < 2 {
		log.Fatal("usage: with-base COMMAND [ARGUMENT]")
	}
	if err := run(context.Background(), os.Args[1], os.Args[2:]); err != nil {
		log.Fatal("with-base: ", err)
	}
}

func run(ctx context.Context, program string, args []string) error {
	var images []v1.Image
	for _, arch := range baseimage.Architectures {
		image, err := arch.StandIn(ctx)
		if err != nil {
			return err
		}
		images = append(images, image)
	}
	registry := baseimage.NewRegistry()
	defer registry.Close()
	base, err := registry.Serve(ctx, images...)
	if err != nil {
		return err
	}
	command := exec.CommandContext(ctx, program, args...)
	command.Env = append(os.Environ(), "BASE_REPOSITORY="+base.Context().Name(), "BASE_DIGEST="+base.DigestStr())
	command.Stdout, command.Stderr = os.Stdout, os.Stderr
	return command.Run()
}
