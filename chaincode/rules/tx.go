package rules

import (
	"cmp"
	"encoding/json"
	"fmt"
)

// tx is one call in progress. It caches and batches state reads, because every request is a round trip to the peer.
type tx struct {
	Call
	state        State
	cache        map[string][]byte
	prefetchKeys []string // keys to add to the next batched read
	stateErr     error    // the first error of a state operation
}

// recordError stores the first non-nil error of a state operation, which makes the whole call fail.
func (t *tx) recordError(err error) {
	if err != nil && t.stateErr == nil {
		t.stateErr = fmt.Errorf("the ledger's state could not be used (%w)", err)
	}
}

func (t *tx) encodeJSON(value any) []byte {
	encoded, err := json.Marshal(value)
	t.recordError(err)
	return encoded
}

// prefetchKey adds key to the next batched read, unless it is cached.
func (t *tx) prefetchKey(key string) {
	if _, cached := t.cache[key]; !cached {
		t.prefetchKeys = append(t.prefetchKeys, key)
	}
}

// readKey returns the value of key, or nil. A cache miss also fetches all prefetchKeys, in the same request.
func (t *tx) readKey(key string) []byte {
	if _, cached := t.cache[key]; !cached && t.stateErr == nil {
		keys := union(t.prefetchKeys, []string{key})
		values, err := t.state.Get(keys...)
		t.recordError(err)
		for i, value := range values {
			t.cache[keys[i]] = value
		}
		t.prefetchKeys = nil
	}
	return t.cache[key]
}

// marker is the value of a key whose existence is its only information.
type marker struct{}

// table is a set of write-once keys with a common prefix and JSON values: one key per job, organisation, client or
// chunk.
type table[K comparable, V any] struct {
	tx     *tx
	prefix string
}

// newTable returns the table whose key prefix joins path, for example "ballot", a job id and a round number. No element
// of path may contain a slash.
func newTable[K comparable, V any](t *tx, path ...any) table[K, V] {
	prefix := ""
	for _, part := range path {
		prefix += fmt.Sprint(part) + "/"
	}
	return table[K, V]{t, prefix}
}

func (t table[K, V]) ledgerKey(id K) string { return t.prefix + fmt.Sprint(id) }

// prefetch adds the keys of ids to the next batched read. They enter the read set, so pass only ids that the rule may
// depend on.
func (t table[K, V]) prefetch(ids ...K) {
	for _, id := range ids {
		t.tx.prefetchKey(t.ledgerKey(id))
	}
}

func (t table[K, V]) has(id K) bool { return len(t.tx.readKey(t.ledgerKey(id))) > 0 }

// get returns the value for id, or the zero value if the key does not exist.
func (t table[K, V]) get(id K) (value V) {
	if t.has(id) {
		t.tx.recordError(json.Unmarshal(t.tx.readKey(t.ledgerKey(id)), &value))
	}
	return value
}

// existingIDs returns the ids whose keys exist, in their original order.
func (t table[K, V]) existingIDs(ids []K) []K {
	t.prefetch(ids...)
	return filter(ids, t.has)
}

// getAll returns the values of the ids whose keys exist.
func (t table[K, V]) getAll(ids []K) map[K]V {
	values := map[K]V{}
	for _, id := range t.existingIDs(ids) {
		values[id] = t.get(id)
	}
	return values
}

// checkUnwritten returns a "repeated" refusal if the key for id exists.
func (t table[K, V]) checkUnwritten(id K) error {
	return codeRepeated.errorUnless(!t.has(id), "this %s is already on the ledger, and cannot be changed", t.tx.Function)
}

// checkWritten returns a "phase" refusal unless the keys of all ids exist. The message calls the values description.
func (t table[K, V]) checkWritten(ids []K, description string) error {
	absentIDs := difference(ids, t.existingIDs(ids))
	return codePhase.errorUnless(len(absentIDs) == 0, "there is no %s yet from %v", description, absentIDs)
}

// put writes value for id if all checks are nil. Otherwise it returns the first non-nil check.
func (t table[K, V]) put(id K, value V, checks ...error) error {
	if err := cmp.Or(checks...); err != nil {
		return err
	}
	t.tx.recordError(t.tx.state.Put(t.ledgerKey(id), t.tx.encodeJSON(value)))
	return nil
}
