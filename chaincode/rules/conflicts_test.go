package rules

import (
	"strings"
	"testing"
)

// endorseAll endorses every call of the steps against the same state.
func (l *memoryLedger) endorseAll(t *testing.T, steps ...string) (all []*endorsement) {
	for _, step := range steps {
		for _, c := range parseCalls(t, step) {
			e := l.endorse(c)
			if e.err != nil {
				t.Fatalf("%s: %v", step, e.err)
			}
			all = append(all, e)
		}
	}
	return all
}

func TestConcurrentCallsHaveNoReadWriteConflicts(t *testing.T) {
	for _, test := range []struct{ name, setup, steps string }{
		{"approvals", "A Propose", "A,B,C Approve"},
		{"declines", "A Propose", "A,B,C Decline"},
		{"votes to start", "A Propose \n use approvals", "A,B,C VoteStart"},
		{"votes to cancel", "use open", "A,B,C Cancel"},
		{"leaves", "use open", "A,B,C Leave"},
		{"round 0", "use started", "A,B,C Attest0"},
		{"submissions", "use open", "a0,a1,b2,c3 Submit"},
		{"reports and a submission", "use absent", `b2,c3 Report; a1 Submit {"round":2}`},
		{"votes to close", "use open \n a0,a1 Submit", "A,B,C Close"},
		{"ballots", "use full", "A,B,C Permit"},
		{"votes to freeze", "use decided", "A,B,C Freeze"},
		{"attestations", "use decided", `A,B,C Attest {"reached":true}`},
		{"attestations and a late ballot", "use decided", "A,B Attest; C Permit"},
		{"a late attester, metrics and the next round", "use final", `C Attest; A,B,C Measure; A,B,C Discard; a0,c3 Submit {"round":2}`},
		{"a target reached again", "use decided \n C Attest0 {\"reached\":true} \n A,B Attest", `C Attest {"reached":true}; a0 Submit {"round":2}`},
		{"offers", "use pool", "a0,a1,b2,c3 Offer"},
		{"chunks", "use pool \n a0,b2 Offer", `a0,b2 Give {"index":0}; a0,b2 Give {"index":1}; c3 Offer`},
		{"ballots on contributions", "use uploaded", `A,B,C VoteShares {"accepted":[0,2]}`},
		{"purges", "use uploaded \n A,B Cancel", `A,B,C Purge {"seat":0}`},
	} {
		t.Run(test.name, func(t *testing.T) {
			all := runScript(t, test.setup).endorseAll(t, strings.Split(test.steps, ";")...)
			for _, writer := range all {
				for _, reader := range difference(all, []*endorsement{writer}) {
					for key := range writer.writes {
						if _, read := reader.reads[key]; read {
							t.Errorf("%s's %s reads %q", reader.Caller.Name, reader.Function, key)
						}
					}
				}
			}
		})
	}
}

func TestStaleEndorsementCannotCommit(t *testing.T) {
	for _, test := range []struct{ name, setup, stale, intervening string }{
		{"a submission after the close", "use open \n a0,a1 Submit \n A Close", "c3 Submit", "B Close"},
		{"a submission after termination", "use open", "c3 Submit", "A,B Cancel"},
		{"a submission after leaving", "use open", "c3 Submit", "C Leave"},
		{"a second submission", "use open", "c3 Submit", `c3 Submit {"digest":"#f"}`},
		{"a report after the last submission", "use absent", "c3 Report", `a1,a0 Submit {"round":2}`},
		{"a report after a reporter's submission", "use absent \n b2 Report \n a0,a1 Submit {\"round\":2}", "c3 Report", `b2 Submit {"round":2}`},
		{"a ballot after the freeze", "use decided \n A Freeze", "C Permit", "B Freeze"},
		{"a second attestation", "use decided", `A Attest {"model":"#f"}`, "A Attest"},
		{"a second response to a proposal", "A Propose", "A Approve", "A Decline"},
		{"an approval after the start", "A Propose \n A Approve {\"nodes\":[\"a0\",\"a1\"]} \n B Approve \n A,B VoteStart", "C Approve", "A Start"},
		{"a start after termination", "A Propose \n use approvals", "A Start", "B,C Cancel"},
		{"a chunk after the seal", "use pool \n a0 Offer", "a0 Give", "A,B VoteShares"},
		{"a chunk after its purge", "use pool \n a0 Offer", "a0 Give", "A,B Cancel \n A Purge"},
	} {
		t.Run(test.name, func(t *testing.T) {
			l := runScript(t, test.setup)
			stale := l.endorseAll(t, test.stale)[0]
			l.runScript(t, test.intervening)
			if stale.commit() || l.endorse(stale.Call).err == nil {
				t.Error("the stale call was accepted")
			}
		})
	}
}

func TestRoundStepsBatchReadsAndSkipSettings(t *testing.T) {
	for _, test := range []struct {
		setup, step string
		maxRequests int
	}{
		{"use open", "a0 Submit", 2},
		{"use full", "A Permit", 3},
		{"use decided", "A Attest", 3},
		{"use final", "A Measure", 2},
		{"use full", "A Status", 3},
		{"use final", `A Status {"round":1}`, 3},
	} {
		e := runScript(t, test.setup).endorseAll(t, test.step)[0]
		if _, read := e.reads["training settings/j"]; read || e.requestCount > test.maxRequests {
			t.Errorf("%s made %d requests, for %v", test.step, e.requestCount, sortedKeys(e.reads))
		}
	}
}
