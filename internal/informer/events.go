package informer

import "k8s.io/client-go/tools/cache"

// OnChange returns a handler that calls one function for all events. The old object is nil
// for an addition, and the current one for a deletion.
func OnChange[T any](changed func(old, current *T)) cache.ResourceEventHandler {
	return cache.ResourceEventHandlerFuncs{
		AddFunc:    func(object any) { changed(nil, As[T](object)) },
		UpdateFunc: func(old, object any) { changed(As[T](old), As[T](object)) },
		DeleteFunc: func(object any) {
			if old := As[T](object); old != nil {
				changed(old, nil)
			}
		},
	}
}

// As returns an informer's object, also from a tombstone. It is nil for any other type.
func As[T any](object any) *T {
	if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
		object = tombstone.Obj
	}
	typed, _ := object.(*T)
	return typed
}
