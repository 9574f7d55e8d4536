package cli

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// fraction is a flag's value from 0 to 1, which may be written as a percentage.
type fraction float64

func (f *fraction) Type() string   { return "fraction" }
func (f *fraction) String() string { return strconv.FormatFloat(float64(*f), 'g', -1, 64) }

func (f *fraction) Set(text string) error {
	number, isPercentage := strings.CutSuffix(text, "%")
	value, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if isPercentage {
		value /= 100
	}
	if inRange := value >= 0 && value <= 1; err != nil || !inRange {
		return errors.New("want 0 to 1, such as 0.6, or a percentage, such as 60%")
	}
	*f = fraction(value)
	return nil
}

// explainFlagError says what a flag takes, where pflag would quote one of Go's parsers.
func explainFlagError(_ *cobra.Command, err error) error {
	invalid, ok := errors.AsType[*pflag.InvalidValueError](err)
	if !ok {
		return err
	}
	flag := invalid.GetFlag()
	want, ok := map[string]string{
		"bool":     "true or false",
		"duration": "a duration in s, m or h, such as 90s or 1h30m",
		"int":      "a whole number",
	}[flag.Value.Type()]
	if !ok {
		return err
	}
	return fmt.Errorf("--%s is %q: want %s", flag.Name, invalid.GetValue(), want)
}
