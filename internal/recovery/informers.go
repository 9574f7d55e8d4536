package recovery

import "k8s.io/client-go/tools/cache"

// These give types to an informer's methods. A nil informer has no objects.

func get[T any](informer cache.SharedIndexInformer, key string) *T {
	if informer == nil {
		return nil
	}
	object, _, _ := informer.GetStore().GetByKey(key) // An informer's store returns no errors.
	return as[T](object)
}

func list[T any](informer cache.SharedIndexInformer, node string) []*T {
	if informer == nil {
		return nil
	}
	objects, _ := informer.GetIndexer().ByIndex(byNode, node) // It fails only for an unknown index.
	typed := make([]*T, len(objects))
	for i, object := range objects {
		typed[i] = as[T](object)
	}
	return typed
}

func addIndex[T any](informer cache.SharedIndexInformer, nodes func(*T) []string) error {
	return informer.AddIndexers(cache.Indexers{byNode: func(object any) ([]string, error) { return nodes(as[T](object)), nil }})
}

// onChange passes nil as the old state of a new object, and as the new state of
// one that is gone.
func onChange[T any](informer cache.SharedIndexInformer, changed func(old, current *T)) error {
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { changed(nil, as[T](object)) },
		UpdateFunc: func(old, object any) { changed(as[T](old), as[T](object)) },
		DeleteFunc: func(object any) {
			if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
				object = tombstone.Obj
			}
			if old := as[T](object); old != nil {
				changed(old, nil)
			}
		},
	})
	return err
}

func as[T any](object any) *T {
	typed, _ := object.(*T) // Nil for anything else.
	return typed
}

// either returns the last known state of an object.
func either[T any](old, current *T) *T {
	if current != nil {
		return current
	}
	return old
}
