package catalog

import (
	"fmt"
	"strconv"
)

// ShareMode is NVIDIA's setting for what a claim that names no amount gets of a shared GPU:
// one of this many equal shares, or for 0 and 1 the whole GPU. It is a [pflag.Value].
type ShareMode int

const (
	// MemoryShares has claims share a GPU only if they name an amount of its memory.
	MemoryShares ShareMode = 0
	// UnlimitedShares is more shares than a node can have pods. Counting them all the
	// same lets an allocation tell under which mode it was made.
	UnlimitedShares ShareMode = 1000
)

// DividesEqually reports whether a claim that names no amount shares its GPU.
func (m ShareMode) DividesEqually() bool { return m > 1 }

func (m ShareMode) String() string {
	switch m {
	case MemoryShares:
		return "memory"
	case UnlimitedShares:
		return "unlimited"
	}
	return strconv.Itoa(int(m))
}

// Set parses what String returns.
func (m *ShareMode) Set(text string) error {
	switch count, _ := strconv.Atoi(text); {
	case text == MemoryShares.String():
		*m = MemoryShares
	case text == UnlimitedShares.String():
		*m = UnlimitedShares
	case count >= 1 && count <= int(UnlimitedShares):
		*m = ShareMode(count)
	default:
		return fmt.Errorf("must be memory, unlimited, or a number from 1 to %d", int(UnlimitedShares))
	}
	return nil
}

// Type names the flag's argument.
func (*ShareMode) Type() string { return "mode" }
