// Package workload reads what a pod asks for, which workload it belongs to, and
// which other pods must be placed with it. It knows nothing of nodes or devices.
package workload
