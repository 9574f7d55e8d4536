package main

import (
	"archive/tar"
	"errors"
	"io"
	"path"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
)

// maxLinks is how many links Linux follows in one path.
const maxLinks = 40

// rootFS is an image's file system in memory, by absolute path.
type rootFS struct {
	content map[string][]byte
	// links holds absolute targets.
	links map[string]string
}

func readRootFS(image v1.Image) (rootFS, error) {
	root := rootFS{content: map[string][]byte{}, links: map[string]string{}}
	flattened := mutate.Extract(image)
	defer flattened.Close()
	for archive := tar.NewReader(flattened); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			// A failed download is reported only after the end of the archive.
			_, err = io.Copy(io.Discard, flattened)
			return root, err
		}
		if err != nil {
			return root, err
		}
		name := path.Join("/", header.Name)
		switch {
		case header.Typeflag == tar.TypeReg:
			if root.content[name], err = io.ReadAll(archive); err != nil {
				return root, err
			}
		case header.Typeflag == tar.TypeSymlink && !path.IsAbs(header.Linkname):
			root.links[name] = path.Join(path.Dir(name), header.Linkname)
		case header.Typeflag == tar.TypeSymlink, header.Typeflag == tar.TypeLink:
			root.links[name] = path.Join("/", header.Linkname)
		}
	}
}

// read returns the content of a file, following links.
func (r rootFS) read(name string) ([]byte, bool) {
	for range maxLinks {
		next, followed := r.followFirstLink(name)
		if !followed {
			content, ok := r.content[name]
			return content, ok
		}
		name = next
	}
	return nil, false
}

func (r rootFS) followFirstLink(name string) (string, bool) {
	prefix := "/"
	for element := range strings.SplitSeq(name, "/") {
		prefix = path.Join(prefix, element)
		if target, ok := r.links[prefix]; ok {
			return path.Join(target, strings.TrimPrefix(name, prefix)), true
		}
	}
	return name, false
}
