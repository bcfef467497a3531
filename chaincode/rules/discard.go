package rules

type discardArgs struct {
	roundRef
	QuorumCertificate []string `json:"basis"` // a quorum whose attestations of the same round agree
}

// recordDiscard handles Discard: it writes an organisation's receipt for deleting a final round's updates. It is
// accepted after the organisation has left and after the job has ended. The audit checks whether the job's settings
// allowed the deletion.
func recordDiscard(t *tx, a discardArgs) error {
	r, err := t.loadRoundAsMember(a.roundRef, 1)
	if err != nil {
		return err
	}
	r.discards.prefetch(t.Caller.Organisation)
	_, notFinalErr := r.verifyQuorumCertificate(a.QuorumCertificate, r.number)
	return r.discards.put(t.Caller.Organisation, marker{}, r.discards.checkUnwritten(t.Caller.Organisation), notFinalErr)
}
