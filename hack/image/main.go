// Command image packs programs into a container image archive, with no
// container engine. containerd, Docker, Podman, crane and skopeo read the result.
//
//	image [-base NAME@DIGEST [-arch ARCH]] -tag NAME:TAG -o FILE PROGRAM...
//
// The programs go to /usr/bin of the base, which must be able to run them.
// Without a base, as for the lab, they get this machine's glibc and nothing is
// pulled. FILE.digest holds the image's digest, and FILE is left alone while that
// stays the same.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"runtime"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

type options struct {
	tag, out, entrypoint, arch string
	// base is nil for an image with this machine's glibc.
	base     *name.Digest
	programs []string
}

func main() {
	log.SetFlags(0)
	var o options
	flag.StringVar(&o.tag, "tag", "", "name and tag of the image")
	flag.StringVar(&o.out, "o", "", "archive to write")
	flag.StringVar(&o.entrypoint, "entrypoint", "", "program that the image runs by default")
	flag.StringVar(&o.arch, "arch", runtime.GOARCH, "architecture of the base and the programs")
	flag.Func("base", "image to build on, as REGISTRY/NAME@DIGEST", o.setBase)
	flag.Parse()
	o.programs = flag.Args()
	if err := o.run(); err != nil {
		log.Fatal("image: ", err)
	}
}

func (o *options) setBase(value string) error {
	// Without strict validation, a name that lacks a registry would mean Docker Hub.
	base, err := name.NewDigest(value, name.StrictValidation)
	o.base = &base
	return err
}

func (o *options) run() error {
	if o.tag == "" || o.out == "" || len(o.programs) == 0 {
		return errors.New("usage: image [-base NAME@DIGEST [-arch ARCH]] -tag NAME:TAG -o FILE PROGRAM [PROGRAM]")
	}
	reference, err := name.NewTag(o.tag)
	if err != nil {
		return err
	}
	image, err := o.build()
	if err != nil {
		return err
	}
	if o.entrypoint != "" {
		if image, err = withEntrypoint(image, o.entrypoint); err != nil {
			return err
		}
	}
	return write(o.out, reference, image)
}

func (o *options) build() (v1.Image, error) {
	if o.base != nil {
		return buildOnBase(*o.base, o.arch, o.programs)
	}
	if o.arch != runtime.GOARCH {
		return nil, fmt.Errorf("an image for %s needs -base: this machine's glibc is for %s", o.arch, runtime.GOARCH)
	}
	return buildOnHostGlibc(o.programs)
}

func withEntrypoint(image v1.Image, entrypoint string) (v1.Image, error) {
	file, err := image.ConfigFile()
	if err != nil {
		return nil, err
	}
	config := file.Config
	config.Entrypoint = []string{entrypoint}
	return mutate.Config(image, config)
}

func write(out string, reference name.Tag, image v1.Image) error {
	digest, err := image.Digest()
	if err != nil {
		return err
	}
	stamp := fmt.Sprintf("%s@%s\n", reference, digest)
	if old, err := os.ReadFile(out + ".digest"); err == nil && string(old) == stamp {
		if _, err := os.Stat(out); err == nil {
			return nil
		}
	}
	if err := os.RemoveAll(out + ".digest"); err != nil {
		return err
	}
	if err := tarball.WriteToFile(out, reference, image); err != nil {
		return err
	}
	return os.WriteFile(out+".digest", []byte(stamp), 0o644)
}
