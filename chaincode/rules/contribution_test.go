package rules

import (
	"bytes"
	"testing"
)

// The nonces come from Python's hashlib. With 1010, node a0 of A has exactly 12 zero bits in job j; with 12236, 11.
func TestProofOfWorkIsBoundToNodeAndJob(t *testing.T) {
	l := runScript(t, `
		A Propose {"pool":{"enabled":true, "difficulty":12, "max_bytes":2}}
		A Propose {"pool":{"enabled":true, "difficulty":12, "max_bytes":2}, "job":"k"}
		A Approve {"nodes":["a0","a1"]}
		A,B,C Approve {"nodes":["a0"], "job":"k"}
		B,C Approve {"nodes":["a0"]}
		A Start
		A Start {"job":"k"}
		a0 Offer {"nonce":"12236"} => invalid: nonce does not solve
		a0 Offer {"nonce":"1010", "job":"k"} => invalid: nonce does not solve
		a1 Offer {"nonce":"1010"} => invalid: nonce does not solve`)
	solved := parseCall(t, `a0 Offer {"nonce":"1010"}`)
	l.assertResultCode(t, solved, "ok")
	solved.Caller.Organisation = "B"
	l.assertResultCode(t, solved, "invalid")
}

func TestChunkIsStoredOnlyInPrivateCollectionAndReadBackUnchanged(t *testing.T) {
	data := []byte("\x00\xffsamples")
	l := runScript(t, `A Propose {"pool":{"enabled":true, "max_bytes":9}}
		use approvals
		A Start`)
	l.endorse(withField(t, parseCall(t, "a0 Offer"), "chunks", []chunk{describeChunk(data)})).commit()
	c := parseCall(t, "a0 Give")
	c.Chunk = data
	upload := l.endorse(c)
	for key, value := range upload.writes {
		if key != "private chunk/j/0/0" && string(value) != "{}" {
			t.Errorf("%s holds %q", key, value)
		}
	}
	if !upload.commit() || !bytes.Equal(l.endorse(parseCall(t, "B Chunk")).response, data) {
		t.Errorf("Chunk did not return the uploaded bytes (%v)", upload.err)
	}
}
