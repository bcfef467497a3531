package rules

import (
	"cmp"
	"strings"
)

// A register is an append-only map that an organisation's admins keep on the ledger, so that restoring a backup of their
// own files does not roll it back. The rules do not interpret its values. It belongs to no job, so a write emits no event.

const maxRegisterValueBytes = 4 << 10

type registerEntry struct {
	ID    string `json:"id"`
	Value string `json:"value"`
}

// registerTable returns the caller's register of this name. An audit takes a key's second component for a job id, which
// cannot contain "@".
func (t *tx) registerTable(name string) table[string, string] {
	return newTable[string, string](t, "register", "@"+t.Caller.Organisation, name)
}

type appendArgs struct {
	Register string          `json:"register"`
	Entries  []registerEntry `json:"entries"`
}

// appendEntries handles Append: it writes the entries whose ids are new, and leaves the others unchanged. A call without
// entries is valid: once it has committed, the caller's peer has every earlier block.
func appendEntries(t *tx, a appendArgs) (marker, error) {
	err := cmp.Or(checkID("register", a.Register), checkRange("the number of entries", len(a.Entries), 0, maxPageSize))
	var ids []string
	for _, entry := range a.Entries {
		err = cmp.Or(err, checkID("id", entry.ID), checkLength("value", entry.Value, maxRegisterValueBytes))
		ids = append(ids, entry.ID)
	}
	if err := cmp.Or(err, codeInvalid.errorUnless(allDistinct(ids), "entries must have distinct ids")); err != nil {
		return marker{}, err
	}
	register := t.registerTable(a.Register)
	register.prefetch(ids...)
	for _, entry := range a.Entries {
		if !register.has(entry.ID) {
			err = cmp.Or(err, register.put(entry.ID, entry.Value))
		}
	}
	return marker{}, err
}

type entriesArgs struct {
	Register string `json:"register"`
	Cursor   string `json:"bookmark"`
}

type entriesPage struct {
	Entries dict[string, string] `json:"entries"`
	Cursor  string               `json:"bookmark"`
}

// queryEntries handles Entries: it returns one page of the caller's register, and the cursor of the next page if there is
// one.
func queryEntries(t *tx, a entriesArgs) (page entriesPage, err error) {
	if a.Cursor != "" {
		err = checkID("bookmark", a.Cursor)
	}
	if err := cmp.Or(err, checkID("register", a.Register)); err != nil {
		return page, err
	}
	register := t.registerTable(a.Register)
	ids, err := t.state.ListKeys(register.prefix+a.Cursor, register.prefix+"~", maxPageSize+1) // "~" sorts after every id
	t.recordError(err)
	for i, key := range ids {
		ids[i] = strings.TrimPrefix(key, register.prefix)
	}
	if len(ids) > maxPageSize {
		ids, page.Cursor = ids[:maxPageSize], ids[maxPageSize]
	}
	page.Entries = register.getAll(ids)
	return page, nil
}
