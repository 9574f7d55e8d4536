package cli

import "testing"

func TestFraction(t *testing.T) {
	for text, want := range map[string]fraction{"0": 0, "1": 1, ".6": 0.6, "60%": 0.6, "60 %": 0.6, "100%": 1} {
		var got fraction
		if err := got.Set(text); err != nil || got != want {
			t.Errorf("%q is %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"", "%", "60", "0,6", "-0.1", "101%", "NaN"} {
		if new(fraction).Set(text) == nil {
			t.Errorf("%q was taken", text)
		}
	}
}
