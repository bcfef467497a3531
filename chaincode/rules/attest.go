package rules

import (
	"cmp"
	"slices"
)

type attestArgs struct {
	stepArgs
	result
	Ballots       []string `json:"ballots"`
	FrozenBy      []string `json:"frozen_by"`
	PreviousModel string   `json:"previous"`
	Permitted     []int    `json:"permitted"`
	TargetReached bool     `json:"reached"`
}

// attestRound handles Attest: it writes the outcome that an organisation computed for a round. It reads only keys that
// can no longer change and the organisation's own keys, so it is accepted at any later time.
func attestRound(t *tx, a attestArgs) error {
	r, err := t.loadRoundAsMember(a.roundRef, 0)
	if err != nil {
		return err
	}
	organisation := t.Caller.Organisation
	r.attestations.prefetch(organisation)
	check := r.checkTrainedRound
	if r.number == 0 {
		check = r.checkRoundZero
	}
	if err := check(a); err != nil {
		return err
	}
	absent := difference(union(r.previousOutcome.Absent, r.selectedClients()), r.submittedClients())
	if err := r.attestations.put(organisation, attestation{outcome{a.result, a.PreviousModel, a.Permitted, absent}, a.TargetReached},
		r.checkNextClients(a.NextClients),
		r.attestations.checkUnwritten(organisation),
	); err != nil {
		return err
	}
	// Every submission and ballot reads this key, so rewriting it each round would invalidate those in flight.
	if a.TargetReached && !r.targetVotes.has(organisation) {
		return r.targetVotes.put(organisation, marker{})
	}
	return nil
}

// checkRoundZero validates an attestation of round 0, which confirms the proposal's model and the pool's digest.
func (r *round) checkRoundZero(a attestArgs) error {
	poolErr := codeInvalid.errorUnless(a.PoolDigest == "", "pool must be empty in a job without a pool")
	if r.Proposal.Pool.Enabled {
		poolErr = checkDigest("pool", a.PoolDigest)
	}
	trainingFieldsLength := len(a.QuorumCertificate) + len(a.Ballots) + len(a.FrozenBy) + len(a.Permitted) +
		len(a.PreviousModel) + len(a.ReportDigest)
	return cmp.Or(
		r.checkNotLeft(),
		codeInvalid.errorUnless(trainingFieldsLength == 0,
			"basis, ballots, frozen_by, permitted, previous and verdicts must be empty in round 0"),
		codeInvalid.errorUnless(a.ModelDigest == r.Proposal.ModelDigest,
			"model must be the proposal's, %s", r.Proposal.ModelDigest),
		poolErr,
	)
}

// checkTrainedRound validates an attestation of a round after 0 against the previous outcome and the ballots.
func (r *round) checkTrainedRound(a attestArgs) error {
	if err := r.loadPreviousOutcome(a.QuorumCertificate); err != nil {
		return err
	}
	permitted, err := r.resolvePermittedClients(a.Ballots, a.FrozenBy)
	return cmp.Or(
		checkDigest("model", a.ModelDigest),
		checkDigest("verdicts", a.ReportDigest),
		codeInvalid.errorUnless(a.PoolDigest == "", "pool must be empty after round 0"),
		codeInvalid.errorUnless(a.PreviousModel == r.previousOutcome.ModelDigest,
			"previous must be the agreed model, %s", r.previousOutcome.ModelDigest),
		err,
		codeInvalid.errorUnless(slices.Equal(a.Permitted, permitted), "permitted must be the decided set, %v", permitted),
	)
}

// resolvePermittedClients returns the clients that the named ballots permit or, if frozenBy names a quorum, that all
// ballots permit. A ballot exists only after the round has closed, so one ballot proves that the set of submissions is
// final.
func (r *round) resolvePermittedClients(ballots, frozenBy []string) ([]int, error) {
	if err := checkSubset("ballots", ballots, r.Members, "the job's members"); err != nil {
		return nil, err
	}
	r.submissions.prefetch(r.selectedClients()...)
	if len(frozenBy) == 0 {
		missingBallotsErr := r.ballots.checkWritten(ballots, "ballot")
		permitted, decided := r.countBallots(r.submittedClients(), ballots)
		return permitted, cmp.Or(missingBallotsErr, codePhase.errorUnless(decided, "the ballots of %v do not decide every update", ballots))
	}
	if err := r.checkQuorum("frozen_by", frozenBy); err != nil {
		return nil, err
	}
	r.freezeVotes.prefetch(frozenBy...)
	permitted, _ := r.countBallots(r.submittedClients(), r.Members)
	return permitted, r.freezeVotes.checkWritten(frozenBy, "vote to freeze")
}

// checkNextClients validates the clients that an attestation selects for the next round.
func (r *round) checkNextClients(nextClients []int) error {
	if r.number == r.Proposal.RoundCount {
		return codeInvalid.errorUnless(len(nextClients) == 0, "next must be empty in the last round")
	}
	return cmp.Or(
		checkSubset("next", nextClients, r.clientIndices(), "participating clients"),
		codeInvalid.errorUnless(slices.IsSorted(nextClients) && len(nextClients) >= r.Proposal.MinUpdates,
			"next must be sorted, and name at least %d clients", r.Proposal.MinUpdates),
	)
}

// counts maps the name of a metric to an organisation's integer counts for it.
type counts = dict[string, list[int64]]

type measureArgs struct {
	roundRef
	QuorumCertificate []string `json:"basis"` // a quorum whose attestations of the same round agree
	Counts            counts   `json:"counts"`
}

// recordMetrics handles Measure: it writes an organisation's evaluation counts for a final round.
func recordMetrics(t *tx, a measureArgs) error {
	r, err := t.loadRoundAsMember(a.roundRef, 1)
	if err != nil {
		return err
	}
	r.metrics.prefetch(t.Caller.Organisation)
	_, notFinalErr := r.verifyQuorumCertificate(a.QuorumCertificate, r.number)
	valueCount := 0
	for _, values := range a.Counts {
		valueCount += len(values)
	}
	return r.metrics.put(t.Caller.Organisation, a.Counts,
		r.checkNotLeft(),
		checkRange("the number of measures", len(a.Counts), 0, maxMetrics),
		checkRange("the number of counts", valueCount, 0, maxCounts),
		checkNames("the measures' names", sortedKeys(a.Counts)),
		r.metrics.checkUnwritten(t.Caller.Organisation),
		notFinalErr,
	)
}
