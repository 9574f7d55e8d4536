package intern

import (
	"context"
	"runtime"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

func TestValuesAreSharedUntilUnused(t *testing.T) {
	var table Table[string]
	get := func(key string) *string { return table.Get([]byte(key), func(key string) *string { return &key }) }
	kept := get("kept")
	if dropped := get("dropped"); *dropped != "dropped" {
		t.Fatalf("got %q for another key", *dropped)
	}
	hasForgotten := func(context.Context) (bool, error) {
		runtime.GC()
		table.mutex.Lock()
		defer table.mutex.Unlock()
		return len(table.values) == 1, nil
	}
	if err := wait.PollUntilContextTimeout(t.Context(), time.Millisecond, time.Minute, true, hasForgotten); err != nil {
		t.Fatalf("the table keeps a value that nothing refers to: %v", err)
	}
	if get("kept") != kept {
		t.Error("a value in use was created again")
	}
}
