package recovery

import (
	"k8s.io/client-go/tools/cache"

	"github.com/gpupack/gpupack/internal/informer"
)

// These are typed wrappers of an informer's methods. A nil informer has no objects.

func get[T any](source cache.SharedIndexInformer, key string) *T {
	if source == nil {
		return nil
	}
	object, _, _ := source.GetStore().GetByKey(key) // An informer's store returns no errors.
	return informer.As[T](object)
}

func list[T any](source cache.SharedIndexInformer, node string) []*T {
	if source == nil {
		return nil
	}
	objects, _ := source.GetIndexer().ByIndex(byNode, node) // It fails only for an unknown index.
	typed := make([]*T, len(objects))
	for i, object := range objects {
		typed[i] = informer.As[T](object)
	}
	return typed
}

func addIndex[T any](source cache.SharedIndexInformer, nodes func(*T) []string) error {
	return source.AddIndexers(cache.Indexers{
		byNode: func(object any) ([]string, error) { return nodes(informer.As[T](object)), nil },
	})
}

func onChange[T any](source cache.SharedIndexInformer, changed func(old, current *T)) error {
	_, err := source.AddEventHandler(informer.OnChange(changed))
	return err
}
