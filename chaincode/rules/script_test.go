package rules

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
)

// Tests are scripts of one step a line:
//
//	CALLERS Function {fields that differ from defaultArguments} => expectation
//
// A caller is an organisation ("A"), in the first role that may call the function, or a node ("a0": of A, with client index 0).
// Several, joined by commas, call one after another. "#5" stands for a digest of fives, and "#x" and "#y" for those of
// the chunks "x" and "y". The expectation is the start of a refusal, or a subset of the response; without one the call must
// commit. A line "use NAME" runs the script of that name in setupScripts.

var defaultArguments = map[string]string{
	"Propose": `{"purpose":"a test", "settings":"seed = 1", "model":"#0", "rules":1, "rounds":2, "min_updates":2, "max_samples":100,
		"organisations":[{"name":"A","nodes":2}, {"name":"B","nodes":1}, {"name":"C","nodes":1}]}`,
	"Submit":       `{"round":1, "basis":["A","B"], "digest":"#d", "samples":10}`,
	"Report":       `{"round":2, "basis":["A","B"]}`,
	"Close":        `{"round":1, "basis":["A","B"], "submitted":[0,1]}`,
	"Permit":       `{"round":1, "basis":["A","B"], "tested":true}`,
	"Freeze":       `{"round":1, "ballots":["A","B"]}`,
	"Attest":       `{"round":1, "basis":["A","B"], "ballots":["A","B"], "previous":"#0", "permitted":[0,1,2,3], "model":"#1", "verdicts":"#e", "next":[0,1,2,3]}`,
	"Attest0":      `{"round":0, "model":"#0", "next":[0,1,2,3]}`,
	"Attest2":      `{"round":2, "basis":["A","B"], "ballots":["A","B"], "previous":"#1", "permitted":[0,1,2,3], "model":"#2", "verdicts":"#e"}`,
	"Measure":      `{"round":1, "basis":["A","B"], "counts":{"Correct":[9,8]}}`,
	"Discard":      `{"round":1, "basis":["A","B"]}`,
	"Round":        `{"round":1}`,
	"Rounds":       `{"first":0, "limit":100}`,
	"Jobs":         `{"limit":100}`,
	"Offer":        `{"nonce":"0", "samples":5, "key":"#c", "chunks":[{"digest":"#x","bytes":1}, {"digest":"#y","bytes":1}]}`,
	"FreezeShares": `{"ballots":["A","B"]}`,
}

var setupScripts = map[string]string{
	"approvals": `A Approve {"nodes":["a0","a1"]}
		B Approve {"nodes":["b2"]}
		C Approve {"nodes":["c3"]}`,
	"started": "A Propose \n use approvals \n A Start",
	"open":    "use started \n A,B Attest0",
	"full":    "use open \n a0,a1,b2,c3 Submit",
	"decided": "use full \n A,B Permit",
	"final":   "use decided \n A,B Attest",
	// Round 2 is open, and b2 and c3 missed round 1.
	"absent": `use open
		a0,a1 Submit
		A,B Close
		A,B Permit {"closed_by":["A","B"]}
		A,B Attest {"permitted":[0,1]}`,
	"pool": `A Propose {"pool":{"enabled":true, "difficulty":0, "max_bytes":3}}
		use approvals
		A Start`,
	"uploaded": `use pool
		a0,b2 Offer
		a0,b2 Give {"index":0}
		a0,b2 Give {"index":1}`,
}

var digestShorthand = regexp.MustCompile(`#[0-9a-fxy]`)

func expandDigests(text string) string {
	return digestShorthand.ReplaceAllStringFunc(text, func(shorthand string) string {
		if shorthand[1] >= 'x' {
			return describeChunk([]byte(shorthand[1:])).Digest
		}
		return strings.Repeat(shorthand[1:], 64)
	})
}

func parseJSON[V any](t testing.TB, text []byte) (value V) {
	t.Helper()
	if err := json.Unmarshal(text, &value); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return value
}

// parseCalls converts a step without its expectation into one call for each caller.
func parseCalls(t testing.TB, step string) (result []Call) {
	t.Helper()
	words := strings.SplitN(strings.TrimSpace(step)+" ", " ", 3)
	name := strings.TrimRight(words[1], "02")
	fields := map[string]json.RawMessage{"job": []byte(`"j"`)}
	if name == "Jobs" {
		clear(fields)
	}
	for _, fieldsJSON := range []string{defaultArguments[words[1]], words[2]} {
		if fieldsJSON != "" {
			for key, value := range parseJSON[map[string]json.RawMessage](t, []byte(expandDigests(fieldsJSON))) {
				fields[key] = value
			}
		}
	}
	argument, _ := json.Marshal(fields)
	chunk := []byte("x")
	if string(fields["index"]) == "1" {
		chunk = []byte("y")
	}
	for _, callerName := range strings.Split(words[0], ",") {
		caller := Caller{strings.ToUpper(callerName[:1]), callerName, Node}
		if len(callerName) == 1 {
			caller.Role = functions[name].roles[0]
		}
		result = append(result, Call{functions[name].channel, name, argument, caller, chunk})
	}
	return result
}

func parseCall(t testing.TB, step string) Call { return parseCalls(t, step)[0] }

// runScript runs script on a new ledger, and returns that ledger.
func runScript(t testing.TB, script string) *memoryLedger {
	t.Helper()
	return newMemoryLedger().runScript(t, script)
}

func (l *memoryLedger) runScript(t testing.TB, script string) *memoryLedger {
	t.Helper()
	for lineIndex, line := range strings.Split(script, "\n") {
		line = strings.TrimSpace(line)
		if setup, ok := strings.CutPrefix(line, "use "); ok {
			l.runScript(t, setupScripts[setup])
		} else if line != "" && line[0] != '#' {
			step, expectation, _ := strings.Cut(line, " => ")
			for _, c := range parseCalls(t, step) {
				if e := l.endorse(c); !matchesExpectation(t, e, expectation) {
					t.Fatalf("line %d: %.300s\n%s got %s, %v", lineIndex+1, line, c.Caller.Name, e.response, e.err)
				}
			}
		}
	}
	return l
}

func matchesExpectation(t testing.TB, e *endorsement, expectation string) bool {
	switch {
	case expectation == "":
		return e.commit()
	case expectation[0] == '{':
		return e.err == nil && containsJSON(parseJSON[any](t, e.response), parseJSON[any](t, []byte(expandDigests(expectation))))
	default:
		return strings.HasPrefix(fmt.Sprint(e.err), expectation)
	}
}

// containsJSON reports whether actual matches expected. An object may have additional fields, unless the expected
// object is empty.
func containsJSON(actual, expected any) bool {
	switch expected := expected.(type) {
	case map[string]any:
		fields, matches := actual.(map[string]any)
		for key := range expected {
			value, present := fields[key]
			matches = matches && present && containsJSON(value, expected[key])
		}
		return matches && (len(expected) > 0 || len(fields) == 0)
	case []any:
		items, matches := actual.([]any)
		matches = matches && len(items) == len(expected)
		for i := range expected {
			matches = matches && containsJSON(items[i], expected[i])
		}
		return matches
	}
	return reflect.DeepEqual(actual, expected)
}

func TestScenarios(t *testing.T) {
	paths, _ := filepath.Glob("testdata/*.txt")
	if len(paths) == 0 {
		t.Fatal("there are no scenarios")
	}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		// Each scenario starts with a line "== its title", on a new ledger.
		for _, scenario := range bytes.Split(text, []byte("== "))[1:] {
			title, script, _ := strings.Cut(string(scenario), "\n")
			t.Run(title, func(t *testing.T) { runScript(t, script) })
		}
	}
}
