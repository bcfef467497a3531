package rules

import (
	"cmp"
	"slices"
)

// submission is the ledger's record of one client's update.
type submission struct {
	ClientIndex int    `json:"seat"`
	Digest      string `json:"digest"`
	SampleCount int64  `json:"samples"`
}

type submitArgs struct {
	stepArgs
	Digest      string `json:"digest"`
	SampleCount int64  `json:"samples"`
}

// loadRoundAsNode loads a round and the caller's client index, and requires that client to be selected for the round.
func (t *tx) loadRoundAsNode(a stepArgs) (r *round, clientIndex int, err error) {
	if r, err = t.loadRoundAsMember(a.roundRef, 1); err != nil {
		return nil, 0, err
	}
	clientIndex = r.findClientIndex(t.Caller)
	r.submissions.prefetch(clientIndex)
	r.availabilityReports.prefetch(clientIndex)
	r.closeVotes.prefetch(r.Members...)
	r.prefetchTerminationKeys()
	if err := r.loadPreviousOutcome(a.QuorumCertificate); err != nil {
		return nil, 0, err
	}
	return r, clientIndex, codeForbidden.errorUnless(slices.Contains(r.selectedClients(), clientIndex),
		"client %d is not selected for round %d", clientIndex, r.number)
}

// submitUpdate handles Submit: it writes the digest and sample count of a client's update. It reads every Close vote,
// so an update endorsed before the close cannot commit after it. It does not call hasAllSubmissions: a round cannot be
// full while this awaited client has not submitted.
func submitUpdate(t *tx, a submitArgs) error {
	r, clientIndex, err := t.loadRoundAsNode(a.stepArgs)
	if err != nil {
		return err
	}
	return r.submissions.put(clientIndex, submission{clientIndex, a.Digest, a.SampleCount},
		checkDigest("digest", a.Digest),
		r.checkSampleCount(a.SampleCount),
		r.submissions.checkUnwritten(clientIndex),
		r.checkNotEnded(),
		codePhase.errorUnless(!r.isClosedByVote(), "round %d has closed", r.number),
		codePhase.errorUnless(!slices.Contains(r.previousOutcome.Absent, clientIndex) || r.availabilityReports.has(clientIndex),
			"client %d missed its last round, and must report before it submits", clientIndex),
	)
}

// reportAvailability handles Report: a client that missed the last round that selected it asks to be awaited again.
func reportAvailability(t *tx, a stepArgs) error {
	r, clientIndex, err := t.loadRoundAsNode(a)
	if err != nil {
		return err
	}
	// One missing update proves that the round is not full. Reading one key at a time keeps the other missing
	// updates and reports out of the read set, so concurrent Report and Submit calls seldom conflict.
	isPending := func(other int) bool { return !r.submissions.has(other) }
	return r.availabilityReports.put(clientIndex, marker{},
		codeForbidden.errorUnless(slices.Contains(r.previousOutcome.Absent, clientIndex),
			"client %d is awaited already, and can submit", clientIndex),
		r.availabilityReports.checkUnwritten(clientIndex),
		r.checkNotEnded(),
		codePhase.errorUnless(!r.isClosedByVote() && (slices.ContainsFunc(r.presumedAvailableClients(), isPending) || !r.hasAllSubmissions()),
			"round %d has closed", r.number),
	)
}

type closeArgs struct {
	stepArgs
	Submitted []int `json:"submitted"`
}

// voteToClose handles Close: it writes an organisation's vote to stop waiting for updates. The argument must name at
// least MinUpdates clients that have submitted.
func voteToClose(t *tx, a closeArgs) error {
	r, err := t.loadRoundAsMember(a.roundRef, 1)
	if err != nil {
		return err
	}
	r.closeVotes.prefetch(t.Caller.Organisation)
	r.prefetchTerminationKeys()
	if err := cmp.Or(
		r.loadPreviousOutcome(a.QuorumCertificate),
		checkSubset("submitted", a.Submitted, r.selectedClients(), "selected clients"),
		codeInvalid.errorUnless(len(a.Submitted) >= r.Proposal.MinUpdates,
			"submitted must name at least %d clients", r.Proposal.MinUpdates),
	); err != nil {
		return err
	}
	return r.closeVotes.put(t.Caller.Organisation, marker{},
		r.closeVotes.checkUnwritten(t.Caller.Organisation),
		r.checkNotEnded(),
		r.submissions.checkWritten(a.Submitted, "submission"),
	)
}
