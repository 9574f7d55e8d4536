package main

import (
	"bytes"
	"debug/elf"
	"io"
)

// driverNeeds are the libraries that libnvidia-ml links to, as of driver 550 on
// amd64 and arm64. It is loaded from the node at run time, so no program names them.
var driverNeeds = []string{"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"}

// needs is what a program asks of the system that runs it.
type needs struct {
	machine elf.Machine
	// loader is empty for a program that is linked statically.
	loader    string
	libraries []string
	// versions are symbol versions such as GLIBC_2.34, by library.
	versions []elf.DynamicVersionNeed
}

func needsOf(program string) (needs, error) {
	binary, err := elf.Open(program)
	if err != nil {
		return needs{}, err
	}
	defer binary.Close()
	n := needs{machine: binary.Machine}
	interp := binary.Section(".interp")
	if interp == nil {
		return n, nil
	}
	loader, err := io.ReadAll(interp.Open())
	if err != nil {
		return needs{}, err
	}
	n.loader = string(bytes.TrimRight(loader, "\x00"))
	if n.libraries, err = binary.ImportedLibraries(); err != nil {
		return needs{}, err
	}
	if binary.SectionByType(elf.SHT_GNU_VERNEED) != nil {
		n.versions, err = binary.DynamicVersionNeeds()
	}
	return n, err
}
