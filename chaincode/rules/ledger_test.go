package rules

import (
	"maps"
	"strings"
)

// memoryLedger holds both channels in memory. Each key starts with the channel's name or "private".
type memoryLedger struct {
	values   map[string][]byte
	versions map[string]int
}

func newMemoryLedger() *memoryLedger { return &memoryLedger{map[string][]byte{}, map[string]int{}} }

func (l *memoryLedger) clone() *memoryLedger {
	return &memoryLedger{maps.Clone(l.values), maps.Clone(l.versions)}
}

// endorsement is a call that has been simulated but not committed, with the read and write sets that Fabric would
// record.
type endorsement struct {
	Call
	ledger         *memoryLedger
	reads          map[string]int
	writes         map[string][]byte
	events         []string
	requestCount   int
	usedRangeQuery bool
	response       []byte
	err            error
}

func (l *memoryLedger) endorse(call Call) *endorsement {
	e := &endorsement{Call: call, ledger: l, reads: map[string]int{}, writes: map[string][]byte{}}
	e.response, e.err = Invoke(e, call)
	return e
}

// commit applies an endorsement, unless it was refused or a key that it read has been written since.
func (e *endorsement) commit() bool {
	for key, version := range e.reads {
		if e.ledger.versions[key] != version {
			return false
		}
	}
	if e.err != nil {
		return false
	}
	for key, value := range e.writes {
		e.ledger.values[key] = value
		e.ledger.versions[key]++
	}
	return true
}

// resultCode returns the refusal code, or "ok".
func (e *endorsement) resultCode() string {
	if e.err == nil {
		return "ok"
	}
	code, _, _ := strings.Cut(e.err.Error(), ": ")
	return code
}

func (e *endorsement) Get(keys ...string) (values [][]byte, _ error) {
	e.requestCount++
	for _, key := range keys {
		key = e.Channel + " " + key
		e.reads[key] = e.ledger.versions[key]
		values = append(values, e.ledger.values[key])
	}
	return values, nil
}

func (e *endorsement) ListKeys(startKey, endKey string, limit int) (keys []string, _ error) {
	e.usedRangeQuery = true
	for _, key := range sortedKeys(e.ledger.values) {
		if key, ok := strings.CutPrefix(key, e.Channel+" "); ok && startKey <= key && key < endKey && len(keys) < limit {
			keys = append(keys, key)
		}
	}
	return keys, nil
}

func (e *endorsement) Put(key string, value []byte) error {
	e.writes[e.Channel+" "+key] = value
	return nil
}

func (e *endorsement) EmitEvent(name string, payload []byte) error {
	e.events = append(e.events, name+" "+string(payload))
	return nil
}

func (e *endorsement) GetPrivate(key string) ([]byte, error) {
	return e.ledger.values["private "+key], nil
}

func (e *endorsement) PutPrivate(key string, value []byte) error {
	e.writes["private "+key] = value
	return nil
}

func (e *endorsement) PurgePrivate(key string) error { return e.PutPrivate(key, nil) }

// QueryTrainingChannel leaves its reads out of the read set, as Fabric does.
func (e *endorsement) QueryTrainingChannel(function string, argument []byte) ([]byte, error) {
	inner := e.ledger.endorse(Call{Channel: TrainingChannel, Function: function, Argument: argument, Caller: e.Caller})
	return inner.response, inner.err
}
