// Command push sends image archives to a registry as one multi-platform index,
// with no container engine. It logs in as `docker login` or `podman login` last did.
//
//	push NAME:TAG ARCHIVE...
package main

import (
	"fmt"
	"log"
	"os"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) < 3 {
		log.Fatal("usage: push NAME:TAG ARCHIVE [ARCHIVE]")
	}
	if err := push(os.Args[1], os.Args[2:]); err != nil {
		log.Fatal("push: ", err)
	}
}

func push(target string, archives []string) error {
	// Without strict validation, a name that lacks a registry would mean Docker Hub.
	tag, err := name.NewTag(target, name.StrictValidation)
	if err != nil {
		return err
	}
	// Images from archives have Docker's media types, so their index does too.
	index := mutate.IndexMediaType(empty.Index, types.DockerManifestList)
	var platforms []string
	for _, archive := range archives {
		image, err := tarball.ImageFromPath(archive, nil)
		if err != nil {
			return fmt.Errorf("read %s, which make dist builds: %w", archive, err)
		}
		config, err := image.ConfigFile()
		if err != nil {
			return fmt.Errorf("read %s: %w", archive, err)
		}
		platform := config.Platform()
		index = mutate.AppendManifests(index,
			mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: platform}})
		platforms = append(platforms, platform.String())
	}
	if err := remote.WriteIndex(tag, index, remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
		return err
	}
	digest, err := index.Digest()
	if err == nil {
		fmt.Printf("Pushed %s@%s for %v\n", tag, digest, platforms)
	}
	return err
}
