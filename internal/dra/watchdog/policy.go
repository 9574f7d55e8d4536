package watchdog

import (
	"fmt"
	"slices"
)

// Policy says when a claim that is over its share is stopped. It is a [pflag.Value].
type Policy string

// The policies. Each of them reports every excess.
const (
	// Protect stops a claim whose excess lasts and takes memory that another was promised.
	Protect Policy = "protect"
	// Report never stops a claim.
	Report Policy = "report"
	// Strict stops a claim whose excess lasts.
	Strict Policy = "strict"
)

func (p *Policy) String() string { return string(*p) }

// Type names the flag's value in the help.
func (*Policy) Type() string { return "policy" }

// Set parses a flag.
func (p *Policy) Set(text string) error {
	if !slices.Contains([]Policy{Protect, Report, Strict}, Policy(text)) {
		return fmt.Errorf("want %s, %s or %s", Protect, Report, Strict)
	}
	*p = Policy(text)
	return nil
}
