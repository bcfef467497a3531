package rules

import "cmp"

// roundView is the response of Round.
type roundView struct {
	Round             int                           `json:"round"`
	Phase             string                        `json:"phase"`
	QuorumCertificate list[string]                  `json:"basis"`
	PreviousModel     string                        `json:"previous"`
	Selected          list[int]                     `json:"selected"`
	Awaited           list[int]                     `json:"awaited"`
	Submissions       list[submission]              `json:"submissions"`
	CloseVotes        list[string]                  `json:"close_votes"`
	ClosedBy          list[string]                  `json:"closed_by"`
	Ballots           dict[string, updateBallot]    `json:"ballots"`
	FreezeVotes       list[string]                  `json:"freeze_votes"`
	FrozenBy          list[string]                  `json:"frozen_by"`
	Permitted         list[int]                     `json:"permitted"`
	Attestations      dict[string, attestationView] `json:"attestations"`
	Result            *result                       `json:"result"`
	Agreed            list[string]                  `json:"agreed"`
	Dissenters        list[string]                  `json:"dissenters"`
	Metrics           dict[string, counts]          `json:"measures"`
	Discarded         list[string]                  `json:"discarded"`
}

type attestationView struct {
	result
	TargetReached bool `json:"reached"`
}

// buildView returns the round's view. Its phase is "waiting", "submit", "permit", "attest" or "final".
func (r *round) buildView() *roundView {
	v := &roundView{Round: r.number, Phase: "attest", Attestations: dict[string, attestationView]{}}
	r.attestations.prefetch(r.Members...)
	if r.number > 0 {
		r.populateSteps(v)
	}
	for name, a := range r.attestations.getAll(r.Members) {
		v.Attestations[name] = attestationView{a.result, a.TargetReached}
	}
	if agreedOutcome, agreed := r.findAgreedOutcome(r.number, r.Members); len(agreed) > 0 {
		v.Phase, v.Result, v.Agreed = "final", &agreedOutcome.result, agreed
		v.Dissenters = difference(r.attestations.existingIDs(r.Members), agreed)
	}
	return v
}

// populateSteps sets the fields of v for the steps before attestation, and the phase that the round has reached.
func (r *round) populateSteps(v *roundView) {
	previousOutcome, agreed := r.findAgreedOutcome(r.number-1, r.Members)
	if len(agreed) == 0 {
		v.Phase = "waiting"
		return
	}
	r.previousOutcome = previousOutcome
	r.submissions.prefetch(r.selectedClients()...)
	r.closeVotes.prefetch(r.Members...)
	r.ballots.prefetch(r.Members...)
	r.freezeVotes.prefetch(r.Members...)
	r.metrics.prefetch(r.Members...)
	r.discards.prefetch(r.Members...)

	v.QuorumCertificate, v.PreviousModel = agreed[:r.quorumSize()], previousOutcome.ModelDigest
	v.Selected, v.Awaited = r.selectedClients(), r.awaitedClients()
	for _, clientIndex := range r.submittedClients() {
		v.Submissions = append(v.Submissions, r.submissions.get(clientIndex))
	}
	v.CloseVotes, v.FreezeVotes = r.closeVotes.existingIDs(r.Members), r.freezeVotes.existingIDs(r.Members)
	v.Ballots, v.Metrics = r.ballots.getAll(r.Members), r.metrics.getAll(r.Members)
	v.Discarded = r.discards.existingIDs(r.Members)

	if !r.hasAllSubmissions() {
		if !r.isClosedByVote() {
			v.Phase = "submit"
			return
		}
		v.ClosedBy = v.CloseVotes[:r.quorumSize()]
	}
	permitted, decided := r.countBallots(r.submittedClients(), r.Members)
	if !decided {
		if !r.isFrozen() {
			v.Phase = "permit"
			return
		}
		v.FrozenBy = v.FreezeVotes[:r.quorumSize()]
	}
	v.Permitted = permitted
}

// queryRound handles Round: it returns the view of one round of a started job.
func queryRound(t *tx, a roundRef) (*roundView, error) {
	j, err := t.loadJob(a.Job)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(checkRange("round", a.Round, 0, j.Proposal.RoundCount), j.checkStarted()); err != nil {
		return nil, err
	}
	return j.newRound(a.Round).buildView(), nil
}

type roundsArgs struct {
	jobRef
	First int `json:"first"`
	Limit int `json:"limit"`
}

type roundsPage struct {
	Rounds list[*roundView] `json:"rounds"`
}

// queryRounds handles Rounds: it returns the views of up to Limit consecutive rounds, starting at First.
func queryRounds(t *tx, a roundsArgs) (page roundsPage, err error) {
	j, err := t.loadJob(a.Job)
	err = cmp.Or(err, checkRange("first", a.First, 0, maxRounds+1), checkRange("limit", a.Limit, 1, maxPageSize))
	if err != nil || !j.hasStarted() {
		return page, err
	}
	end := min(a.First+a.Limit, j.Proposal.RoundCount+1)
	for roundNumber := a.First; roundNumber < end; roundNumber++ {
		j.attestationTable(roundNumber).prefetch(j.Members...)
	}
	for roundNumber := a.First; roundNumber < end; roundNumber++ {
		page.Rounds = append(page.Rounds, j.newRound(roundNumber).buildView())
	}
	return page, nil
}
