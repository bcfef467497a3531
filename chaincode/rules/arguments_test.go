package rules

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
)

func TestArgumentMustBeOneUnambiguousJSONObject(t *testing.T) {
	l := runScript(t, "use full")
	c := parseCall(t, "A Permit")
	const prefix = `{"job":"j","round":1,"basis":["A","B"]`
	c.Argument = []byte(prefix + "}")
	l.assertResultCode(t, c, "ok")
	for _, argument := range []string{
		"", "null", "[]", `"j"`, prefix, prefix + "}{}", prefix + "} x",
		prefix + `,"round":1}`,
		prefix + `,"Tested":true}`,
		prefix + `,"teſted":true}`,
		prefix + `,"tested":1}`,
		prefix + `,"refused":null}`,
		prefix + `,"refused":{"01":""}}`,
		prefix + `,"refused":{"1":"","1":""}}`,
		prefix + `,"refused":{"1":"` + "\xff" + `"}}`,
		prefix + `,"closed_by":` + strings.Repeat("[", 5000) + strings.Repeat("]", 5000) + "}",
		prefix + strings.Repeat(" ", maxArgumentBytes) + "}",
		`{"job":"j","round":1.0,"basis":["A","B"]}`,
		`{"job":"j","round":18446744073709551617,"basis":["A","B"]}`,
	} {
		c.Argument = []byte(argument)
		l.assertResultCode(t, c, "invalid")
	}
	c.Function = "permit"
	l.assertResultCode(t, c, "invalid")
}

func TestLimitsAreInclusive(t *testing.T) {
	makeText := func(n int) any { return strings.Repeat("x", n) }
	for _, test := range []struct {
		setup, step, field string
		limit              int
		makeValue          func(int) any
	}{
		{"", "A Propose", "job", 64, makeText},
		{"", "A Propose", "purpose", 2000, makeText},
		{"", "A Propose", "settings", 32 << 10, makeText},
		{"", "A Propose", "organisations", 32, func(n int) any {
			invited := []invitation{{"A", 2}}
			for i := 1; i < n; i++ {
				invited = append(invited, invitation{Name: fmt.Sprint(i)})
			}
			return invited
		}},
		{"A Propose", "A Decline", "reason", 200, makeText},
		{"use open", "A Cancel", "reason", 200, makeText},
		{"use open", "A Leave", "reason", 200, makeText},
		{"use full", "A Permit", "refused", 200, func(n int) any { return map[int]any{0: makeText(n)} }},
		{"use final", "A Measure", "counts", 16_384, func(n int) any { return counts{"a": {1}, "b": make([]int64, n-1)} }},
		{"use final", "A Measure", "counts", 64, func(n int) any {
			metrics := counts{}
			for i := range n {
				metrics[fmt.Sprint(i)] = nil
			}
			return metrics
		}},
		{"A Propose {\"pool\":{\"enabled\":true, \"max_bytes\":9999}} \n use approvals \n A Start", "a0 Offer", "chunks", 1024, func(n int) any {
			chunks := make([]chunk, n)
			for i := range chunks {
				chunks[i] = describeChunk([]byte("x"))
			}
			return chunks
		}},
	} {
		l, c := runScript(t, test.setup), parseCall(t, test.step)
		l.assertResultCode(t, withField(t, c, test.field, test.makeValue(test.limit)), "ok")
		l.assertResultCode(t, withField(t, c, test.field, test.makeValue(test.limit+1)), "invalid")
	}
}

// FuzzArguments gives each function arbitrary bytes, in a state where its seed is valid.
// Run it with: go test ./rules -fuzz Arguments
func FuzzArguments(f *testing.F) {
	var ledgers []*memoryLedger
	var seeds, queries []Call
	for i, valid := range validCalls {
		c := parseCall(f, valid.step)
		ledgers, seeds = append(ledgers, runScript(f, valid.setup)), append(seeds, c)
		if valid.roles == anyRole {
			queries = append(queries, c)
		}
		f.Add(uint8(i), c.Argument)
		f.Add(uint8(i), []byte(`{"job":"j"}`))
		f.Add(uint8(i), bytes.ReplaceAll(c.Argument, []byte(":0"), []byte(":-9223372036854775808")))
		f.Add(uint8(i), bytes.ReplaceAll(c.Argument, []byte(":1"), []byte(":9223372036854775807")))
	}
	f.Fuzz(func(t *testing.T, seedIndex uint8, argument []byte) {
		i := int(seedIndex) % len(seeds)
		l, c := ledgers[i].clone(), seeds[i]
		c.Argument = argument
		e := l.endorse(c)
		if repeated := l.endorse(c); !reflect.DeepEqual(e, repeated) {
			t.Fatalf("two endorsers differ:\n%v\n%v", e, repeated)
		}
		checkResponse(t, e)
		if e.commit() {
			for _, query := range queries {
				checkResponse(t, l.endorse(query))
			}
		}
	})
}

// checkResponse requires a short refusal with a known code, or a response whose lists and maps are not null.
func checkResponse(t *testing.T, e *endorsement) {
	if e.err != nil {
		if !slices.Contains([]refusalCode{codeInvalid, codeForbidden, codeMissing, codePhase, codeRepeated}, refusalCode(e.resultCode())) || len(e.err.Error()) > 1000 {
			t.Fatalf("%s failed with %v", e.Function, e.err)
		}
	} else if e.Function != "Chunk" && hasNull(parseJSON[any](t, e.response)) {
		t.Fatalf("%s answered %s", e.Function, e.response)
	}
}

func hasNull(value any) bool {
	switch value := value.(type) {
	case []any:
		return slices.ContainsFunc(value, hasNull)
	case map[string]any:
		for key, inner := range value {
			if optional := key == "round" || key == "result"; hasNull(inner) && (inner != nil || !optional) {
				return true
			}
		}
	}
	return value == nil
}
