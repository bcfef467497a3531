package rules

import (
	"fmt"
	"strings"
	"testing"
)

func newRegisterCall(organisation string, role Role, function, argument string) Call {
	return Call{TrainingChannel, function, []byte(argument), Caller{organisation, "caller", role}, nil}
}

func (l *memoryLedger) appendToRegister(t *testing.T, organisation string, entries ...string) {
	t.Helper()
	argument := fmt.Sprintf(`{"register":"r", "entries":[%s]}`, strings.Join(entries, ","))
	if e := l.endorse(newRegisterCall(organisation, Admin, "Append", argument)); !e.commit() || len(e.events) > 0 || e.usedRangeQuery {
		t.Fatalf("error %v, events %v, range read %v", e.err, e.events, e.usedRangeQuery)
	}
}

func (l *memoryLedger) readRegisterPage(t *testing.T, organisation, cursor string) entriesPage {
	t.Helper()
	argument := fmt.Sprintf(`{"register":"r", "bookmark":%q}`, cursor)
	return parseJSON[entriesPage](t, l.endorse(newRegisterCall(organisation, Admin, "Entries", argument)).response)
}

func TestRegisterIsAppendOnlyAndPerOrganisation(t *testing.T) {
	l := newMemoryLedger()
	l.appendToRegister(t, "A")
	l.appendToRegister(t, "A", `{"id":"x", "value":"1"}`)
	l.appendToRegister(t, "A", `{"id":"x", "value":"2"}`, `{"id":"y", "value":""}`)
	l.appendToRegister(t, "AB", `{"id":"x", "value":"3"}`)
	for organisation, expected := range map[string]string{"A": "map[x:1 y:]", "AB": "map[x:3]", "C": "map[]"} {
		if actual := fmt.Sprint(l.readRegisterPage(t, organisation, "").Entries); actual != expected {
			t.Errorf("%s's register is %s, expected %s", organisation, actual, expected)
		}
	}
}

func TestRegisterIsReadInPages(t *testing.T) {
	l := newMemoryLedger()
	for index := range maxPageSize + 2 {
		l.appendToRegister(t, "A", fmt.Sprintf(`{"id":"%03d"}`, index))
	}
	first := l.readRegisterPage(t, "A", "")
	second := l.readRegisterPage(t, "A", first.Cursor)
	if len(first.Entries) != maxPageSize || len(second.Entries) != 2 || second.Cursor != "" {
		t.Errorf("the pages have %d and %d entries, and the last cursor is %q", len(first.Entries), len(second.Entries), second.Cursor)
	}
}

func TestInvalidRegisterCallIsRefused(t *testing.T) {
	l := newMemoryLedger()
	for _, function := range []string{"Append", "Entries"} {
		l.assertResultCode(t, newRegisterCall("A", Node, function, `{"register":"r"}`), "forbidden")
		l.assertResultCode(t, newRegisterCall("A", Aggregator, function, `{"register":"r"}`), "forbidden")
		l.assertResultCode(t, newRegisterCall("A", Admin, function, `{"register":"r/x"}`), "invalid")
	}
	l.assertResultCode(t, newRegisterCall("A", Admin, "Entries", `{"register":"r", "bookmark":"/"}`), "invalid")
	for _, entries := range []string{
		`{"id":"a/b"}`, `{"id":"x"}, {"id":"x"}`, fmt.Sprintf(`{"id":"x", "value":"%s"}`, strings.Repeat("v", maxRegisterValueBytes+1)),
	} {
		l.assertResultCode(t, newRegisterCall("A", Admin, "Append", `{"register":"r", "entries":[`+entries+`]}`), "invalid")
	}
}
