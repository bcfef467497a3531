package rules

// updateBallot is a ballot on a round's updates. It permits every client that it does not reject.
type updateBallot struct {
	Rejections dict[int, string] `json:"refused"`
	Tested     bool              `json:"tested"`
}

func (b updateBallot) permits(clientIndex int) bool {
	_, rejected := b.Rejections[clientIndex]
	return !rejected
}

type permitArgs struct {
	stepArgs
	updateBallot
	ClosedBy []string `json:"closed_by"`
}

// castUpdateBallot handles Permit: it writes an organisation's ballot on the updates of a closed round.
func castUpdateBallot(t *tx, a permitArgs) error {
	r, err := t.loadRoundAsMember(a.roundRef, 1)
	if err != nil {
		return err
	}
	r.ballots.prefetch(t.Caller.Organisation)
	r.freezeVotes.prefetch(r.Members...)
	r.prefetchTerminationKeys()
	if err := r.loadPreviousOutcome(a.QuorumCertificate); err != nil {
		return err
	}
	return r.castBallot(t.Caller.Organisation, a.updateBallot,
		r.checkNotEnded(),
		r.checkClosed(a.ClosedBy),
		checkRejections(a.Rejections, r.submittedClients(), "clients that submitted"),
	)
}

// checkClosed requires the Close votes of the quorum closedBy or, if closedBy is empty, a full round.
func (r *round) checkClosed(closedBy []string) error {
	if len(closedBy) == 0 {
		return codePhase.errorUnless(r.hasAllSubmissions(),
			"round %d still awaits updates; if a quorum closed it, name them in closed_by", r.number)
	}
	if err := r.checkQuorum("closed_by", closedBy); err != nil {
		return err
	}
	return r.closeVotes.checkWritten(closedBy, "vote to close")
}

type freezeArgs struct {
	roundRef
	Ballots []string `json:"ballots"`
}

// voteToFreeze handles Freeze: it writes an organisation's vote to stop waiting for a round's ballots.
func voteToFreeze(t *tx, a freezeArgs) error {
	r, err := t.loadRoundAsMember(a.roundRef, 1)
	if err != nil {
		return err
	}
	r.prefetchTerminationKeys()
	if err := r.checkNotLeft(); err != nil {
		return err
	}
	return r.castFreezeVote(t.Caller.Organisation, a.Ballots, r.checkNotEnded())
}
