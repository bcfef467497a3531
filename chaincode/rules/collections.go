package rules

import (
	"cmp"
	"encoding/json"
	"slices"
)

// list is a slice that is encoded as [] in JSON when it is nil.
type list[V any] []V

func (l list[V]) MarshalJSON() ([]byte, error) {
	if l == nil {
		return []byte("[]"), nil
	}
	return json.Marshal([]V(l))
}

// dict is a map that is encoded as {} in JSON when it is nil.
type dict[K comparable, V any] map[K]V

func (d dict[K, V]) MarshalJSON() ([]byte, error) {
	if d == nil {
		return []byte("{}"), nil
	}
	return json.Marshal(map[K]V(d))
}

func sortedKeys[K cmp.Ordered, V any](m map[K]V) []K {
	keys := make([]K, 0, len(m))
	for key := range m {
		keys = append(keys, key)
	}
	slices.Sort(keys)
	return keys
}

// union returns the distinct values of all parts, sorted.
func union[V cmp.Ordered](parts ...[]V) []V {
	all := slices.Concat(parts...)
	slices.Sort(all)
	return slices.Compact(all)
}

func allDistinct[V cmp.Ordered](values []V) bool { return len(union(values)) == len(values) }

func filter[V any](values []V, keep func(V) bool) []V {
	return slices.DeleteFunc(slices.Clone(values), func(value V) bool { return !keep(value) })
}

// difference returns the values that are not in removed, in their original order.
func difference[V comparable](values, removed []V) []V {
	return filter(values, func(value V) bool { return !slices.Contains(removed, value) })
}
