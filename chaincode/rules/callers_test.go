package rules

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
)

// validCalls has, for every function, the roles that may call it, a setup, and a call that is valid after that setup.
var validCalls = []struct{ roles, setup, step string }{
	{"admin", "", "A Propose"},
	{"admin", "A Propose", `A Approve {"nodes":["a0"]}`},
	{"admin", "A Propose", `A Decline {"reason":"no"}`},
	{"admin", "A Propose \n A Approve", "A VoteStart"},
	{"admin aggregator", "A Propose \n use approvals", "A Start"},
	{"admin", "use open", "A Cancel"},
	{"admin", "use open", "A Leave"},
	{"node", "use open", "a0 Submit"},
	{"node", "use absent", "b2 Report"},
	{"aggregator", "use full", "A Close"},
	{"aggregator", "use full", `A Permit {"refused":{"1":"no"}}`},
	{"aggregator", "use decided", "A Freeze"},
	{"aggregator", "use started", "A Attest0"},
	{"aggregator", "use decided", `A Attest {"reached":true}`},
	{"aggregator", "use full", `A Open {"round":1, "basis":["A","B"], "step":"coins", "value":"#a"}`},
	{"aggregator", "use final", "A Measure"},
	{"aggregator", "use final", "A Discard"},
	{"node", "use pool", "a0 Offer"},
	{"node", "use pool \n a0 Offer", `a0 Give {"index":0}`},
	{"aggregator", "use uploaded", `A VoteShares {"accepted":[0]}`},
	{"aggregator", "use uploaded \n A,B VoteShares", "A FreezeShares"},
	{"admin aggregator", "use uploaded \n A,B Cancel", `A Purge {"seat":0}`},
	{"aggregator", "use uploaded", `A Chunk {"seat":0, "index":0}`},
	{anyRole, "use uploaded", "A Pool"},
	{anyRole, "use final", "A Job"},
	{anyRole, "use final", "A Jobs"},
	{anyRole, "use final", "A Round"},
	{anyRole, "use final", "A Rounds"},
	{anyRole, "use final", "A Openings"},
	{anyRole, "use final", "A Status"},
	{anyRole, "use final", "A Standing"},
}

const anyRole = "admin aggregator node"

func forEachValidCall(t *testing.T, test func(t *testing.T, l *memoryLedger, c Call, roles string)) {
	for _, valid := range validCalls {
		t.Run(strings.Fields(valid.step)[1], func(t *testing.T) {
			test(t, runScript(t, valid.setup), parseCall(t, valid.step), valid.roles)
		})
	}
}

func (l *memoryLedger) assertResultCode(t *testing.T, c Call, expectedCode string) {
	t.Helper()
	if e := l.endorse(c); e.resultCode() != expectedCode {
		t.Errorf("%v calling %s %.200s: expected %s, got %v", c.Caller, c.Function, c.Argument, expectedCode, e.err)
	}
}

func withField(t *testing.T, c Call, field string, value any) Call {
	fields := parseJSON[map[string]any](t, c.Argument)
	fields[field] = value
	c.Argument, _ = json.Marshal(fields)
	return c
}

func TestEveryFunctionHasAValidCall(t *testing.T) {
	names := []string{"Append", "Entries"} // They take no job: see register_test.go.
	for _, valid := range validCalls {
		names = append(names, parseCall(t, valid.step).Function)
	}
	if untested := difference(sortedKeys(functions), names); len(untested) > 0 {
		t.Errorf("add %v to validCalls", untested)
	}
}

func TestOnlyAllowedRolesMayCall(t *testing.T) {
	forEachValidCall(t, func(t *testing.T, l *memoryLedger, c Call, roles string) {
		for _, c.Caller.Role = range []Role{Admin, Aggregator, Node, "peer", ""} {
			if slices.Contains(strings.Fields(roles), string(c.Caller.Role)) {
				l.assertResultCode(t, c, "ok")
			} else {
				l.assertResultCode(t, c, "forbidden")
			}
		}
	})
}

func TestUninvitedOrganisationMayOnlyQuery(t *testing.T) {
	forEachValidCall(t, func(t *testing.T, l *memoryLedger, c Call, roles string) {
		c.Caller.Organisation = "D"
		if roles == anyRole {
			l.assertResultCode(t, c, "ok")
		} else {
			l.assertResultCode(t, c, "forbidden")
		}
	})
}

func TestWrongJobRoundFieldOrChannelIsRefused(t *testing.T) {
	forEachValidCall(t, func(t *testing.T, l *memoryLedger, c Call, _ string) {
		if c.Function != "Propose" && c.Function != "Jobs" {
			l.assertResultCode(t, withField(t, c, "job", "other"), "missing")
		}
		l.assertResultCode(t, withField(t, c, "job", "j/1"), "invalid")
		l.assertResultCode(t, withField(t, c, "round", -1), "invalid")
		l.assertResultCode(t, withField(t, c, "round", 3), "invalid")
		l.assertResultCode(t, withField(t, c, "surplus", 1), "invalid")
		for _, c.Channel = range difference([]string{TrainingChannel, PoolChannel, "other"}, []string{c.Channel}) {
			l.assertResultCode(t, c, "invalid")
		}
	})
}

func TestWriteEmitsOneEventAndCannotBeRepeated(t *testing.T) {
	forEachValidCall(t, func(t *testing.T, l *memoryLedger, c Call, roles string) {
		e := l.endorse(c)
		if roles == anyRole || c.Function == "Chunk" {
			if len(e.writes)+len(e.events) > 0 {
				t.Errorf("a query wrote %v and emitted %v", e.writes, e.events)
			}
			return
		}
		event := fmt.Sprintf(`%s {"job":"j","round":%d}`, c.Function, parseJSON[roundRef](t, c.Argument).Round)
		if !e.commit() || e.usedRangeQuery || !slices.Equal(e.events, []string{event}) {
			t.Errorf("error %v, range read %v, events %v", e.err, e.usedRangeQuery, e.events)
		}
		if c.Function == "Purge" {
			l.assertResultCode(t, c, "ok")
		} else {
			l.assertResultCode(t, c, "repeated")
		}
	})
}

func TestEachStepIsAcceptedOnlyInItsPhases(t *testing.T) {
	closed := "use open \n a0,a1 Submit \n A,B Close \n"
	decided := closed + `A,B Permit {"closed_by":["A","B"]}` + "\n"
	final := decided + `A,B Attest {"permitted":[0,1]}` + "\n"
	stages := []string{
		"A Propose \n use approvals", "use started", "use open \n a0,a1 Submit", closed, decided, final, final + "A,B Cancel",
	}
	// One character per stage: proposed, started, open, closed, decided, final, cancelled. "+" is accepted, "-" is a "phase" refusal.
	for step, accepted := range map[string]string{
		`C VoteStart`:                      "+------",
		`C Cancel`:                         "+++++++",
		`C Leave`:                          "-+++++-",
		`C Attest0`:                        "-++++++",
		`c3 Submit`:                        "--+----",
		`C Close`:                          "--++++-",
		`C Permit {"closed_by":["A","B"]}`: "---+++-",
		`C Freeze`:                         "----++-",
		`C Attest {"permitted":[0,1]}`:     "----+++",
		`C Measure`:                        "-----++",
		`C Round`:                          "-++++++",
		`c3 Report`:                        "-----+-",
		`a0 Submit {"round":2}`:            "-----+-",
		`C Close {"round":2}`:              "-------",
		`C Permit {"round":2}`:             "-------",
		`C Freeze {"round":2}`:             "-------",
		`C Attest2`:                        "-------",
		`C Measure {"round":2}`:            "-------",
	} {
		for i, stage := range stages {
			t.Run(fmt.Sprint(step, " at stage ", i), func(t *testing.T) {
				runScript(t, stage).assertResultCode(t, parseCall(t, step), map[byte]string{'+': "ok", '-': "phase"}[accepted[i]])
			})
		}
	}
}

// failingState fails one of a call's read requests.
type failingState struct {
	*endorsement
	failAt int
}

var errDisk = errors.New("the disk failed")

func (s failingState) Get(keys ...string) ([][]byte, error) {
	if s.requestCount == s.failAt {
		return nil, errDisk
	}
	return s.endorsement.Get(keys...)
}

func TestFailedReadIsNotTreatedAsMissingKey(t *testing.T) {
	forEachValidCall(t, func(t *testing.T, l *memoryLedger, c Call, _ string) {
		for failAt := range l.endorse(c).requestCount {
			e := l.endorse(c)
			e.requestCount = 0
			if _, err := Invoke(failingState{e, failAt}, c); !errors.Is(err, errDisk) {
				t.Errorf("request %d failed, and the call returned %v", failAt, err)
			}
		}
	})
}

func TestUnknownStorageFormatIsRefused(t *testing.T) {
	l := runScript(t, "use open")
	const key = "training job/j"
	l.values[key] = []byte(strings.Replace(string(l.values[key]), `"format":1`, `"format":2`, 1))
	l.runScript(t, "a0 Submit => invalid: job j is stored in format 2")
}
