package rules

import "cmp"

// stepArgs holds the fields that the arguments of a round's steps share.
type stepArgs struct {
	roundRef
	QuorumCertificate []string `json:"basis"` // a quorum whose attestations of the previous round agree
}

// round is the state of one round of a started job.
type round struct {
	*job
	ballotSet[updateBallot]
	number              int
	submissions         table[int, submission]
	availabilityReports table[int, marker]
	closeVotes          table[string, marker]
	attestations        table[string, attestation]
	metrics             table[string, counts]
	discards            table[string, marker]

	// previousOutcome is the agreed outcome of the previous round. It selects this round's clients.
	previousOutcome outcome
}

func (j *job) newRound(roundNumber int) *round {
	id := j.Proposal.Job
	return &round{
		job:                 j,
		ballotSet:           newBallotSet[updateBallot](j.tx, j.jobDefinition, roundNumber),
		number:              roundNumber,
		submissions:         newTable[int, submission](j.tx, "submission", id, roundNumber),
		availabilityReports: newTable[int, marker](j.tx, "report", id, roundNumber),
		closeVotes:          newTable[string, marker](j.tx, "close", id, roundNumber),
		attestations:        j.attestationTable(roundNumber),
		metrics:             newTable[string, counts](j.tx, "measure", id, roundNumber),
		discards:            newTable[string, marker](j.tx, "discard", id, roundNumber),
	}
}

// loadRoundAsMember loads the round ref for a caller that participates in its job. The round number must be at least
// minRound.
func (t *tx) loadRoundAsMember(ref roundRef, minRound int) (*round, error) {
	j, err := t.loadJob(ref.Job)
	if err != nil {
		return nil, err
	}
	j.leaves.prefetch(t.Caller.Organisation)
	return j.newRound(ref.Round), cmp.Or(j.checkMember(t.Caller), checkRange("round", ref.Round, minRound, j.Proposal.RoundCount))
}

// loadPreviousOutcome sets previousOutcome from the attestations that quorumCertificate names, and refuses a member
// that has left. It issues a step's first batched read, so the step must prefetch its other keys beforehand.
func (r *round) loadPreviousOutcome(quorumCertificate []string) (err error) {
	r.previousOutcome, err = r.verifyQuorumCertificate(quorumCertificate, r.number-1)
	return cmp.Or(r.checkNotLeft(), err)
}

// selectedClients returns the indices of the clients that train in this round.
func (r *round) selectedClients() []int { return r.previousOutcome.NextClients }

// presumedAvailableClients returns the selected clients that need not call Report, because they submitted in the last
// round that selected them.
func (r *round) presumedAvailableClients() []int {
	return difference(r.selectedClients(), r.previousOutcome.Absent)
}

// awaitedClients returns the clients that may submit: the expected ones, and the absent ones that have called Report.
func (r *round) awaitedClients() []int {
	return union(r.presumedAvailableClients(), r.availabilityReports.existingIDs(difference(r.selectedClients(), r.presumedAvailableClients())))
}

// submittedClients returns the indices of the clients that have submitted an update.
func (r *round) submittedClients() []int { return r.submissions.existingIDs(r.selectedClients()) }

// hasAllSubmissions reports whether the round has closed without a vote, because all awaited clients, and at least
// MinUpdates, have submitted. Only awaited clients can submit, so comparing the counts is sufficient.
func (r *round) hasAllSubmissions() bool {
	r.submissions.prefetch(r.selectedClients()...)
	awaitedCount := len(r.awaitedClients())
	return awaitedCount >= r.Proposal.MinUpdates && len(r.submittedClients()) == awaitedCount
}

// isClosedByVote reports whether a quorum has voted to close the round.
func (r *round) isClosedByVote() bool {
	return len(r.closeVotes.existingIDs(r.Members)) >= r.quorumSize()
}
