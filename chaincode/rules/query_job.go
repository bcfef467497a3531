package rules

import (
	"cmp"
	"strings"
)

// jobView is the response of Job.
type jobView struct {
	Proposal          proposal                   `json:"proposal"`
	Proposer          string                     `json:"proposer"`
	Approvals         dict[string, list[string]] `json:"approvals"`
	Declined          dict[string, string]       `json:"declined"`
	StartVotes        list[string]               `json:"start_votes"`
	CancelVotes       dict[string, string]       `json:"cancel_votes"`
	Left              dict[string, string]       `json:"left"`
	TargetVotes       list[string]               `json:"reached"`
	Phase             string                     `json:"phase"`
	TerminationReason terminationReason          `json:"ending"`
	participants
	Round int `json:"round"`
}

// buildView returns the job's view without its settings. It passes roundHint to findCurrentRound.
func (j *job) buildView(roundHint int) jobView {
	invited := j.invitedOrganisations()
	for roundNumber := roundHint - 1; roundNumber <= roundHint+1; roundNumber++ {
		j.attestationTable(roundNumber).prefetch(j.Members...)
	}
	j.prefetchTerminationKeys()
	j.declines.prefetch(invited...)
	j.startVotes.prefetch(invited...)
	v := jobView{
		Proposal:          j.Proposal,
		Proposer:          j.Proposer,
		Approvals:         j.approvals.getAll(invited),
		Declined:          j.declines.getAll(invited),
		StartVotes:        j.startVotes.existingIDs(invited),
		CancelVotes:       j.cancelVotes.getAll(invited),
		Left:              j.leaves.getAll(j.Members),
		TargetVotes:       j.targetVotes.existingIDs(j.Members),
		Phase:             "proposed",
		TerminationReason: j.findTerminationReason(),
		participants:      j.participants,
		Round:             j.findCurrentRound(roundHint),
	}
	if v.TerminationReason != "" {
		v.Phase = "ended"
	} else if j.hasStarted() {
		v.Phase = "running"
	} else if _, notReadyErr := j.resolveParticipants(); notReadyErr == nil {
		v.Phase = "ready"
	}
	return v
}

// queryJob handles Job: it returns the job's view with its settings.
func queryJob(t *tx, a jobRef) (jobView, error) {
	j, err := t.loadJob(a.Job)
	if err != nil {
		return jobView{}, err
	}
	t.settingsTable().prefetch(a.Job)
	v := j.buildView(0)
	v.Proposal.Settings = t.settingsTable().get(a.Job)
	return v, nil
}

// statusView is the response of Status. Round is nil before the start and after the last round.
type statusView struct {
	Job   jobView    `json:"job"`
	Round *roundView `json:"round"`
}

// queryStatus handles Status: it returns the job, without settings or clients, and its current round. The argument's
// round is only a hint.
func queryStatus(t *tx, a roundRef) (statusView, error) {
	j, err := t.loadJob(a.Job)
	if err != nil {
		return statusView{}, err
	}
	if err := checkRange("round", a.Round, 0, j.Proposal.RoundCount); err != nil {
		return statusView{}, err
	}
	status := statusView{Job: j.buildView(a.Round)}
	status.Job.Clients = nil
	if j.hasStarted() && status.Job.Round <= j.Proposal.RoundCount {
		status.Round = j.newRound(status.Job.Round).buildView()
	}
	return status, nil
}

// membership is the job state that the pool channel needs. No field ever reverts, so a stale value is incomplete but
// never wrong.
type membership struct {
	jobDefinition
	Left              list[string]      `json:"left"`
	TerminationReason terminationReason `json:"ending"`
}

// queryMembership handles Standing, which the pool channel calls.
func queryMembership(t *tx, a jobRef) (membership, error) {
	j, err := t.loadJob(a.Job)
	if err != nil {
		return membership{}, err
	}
	j.prefetchTerminationKeys()
	return membership{j.jobDefinition, j.leaves.existingIDs(j.Members), j.findTerminationReason()}, nil
}

type jobsArgs struct {
	Cursor string `json:"bookmark"` // the id of the page's first job
	Limit  int    `json:"limit"`
}

type jobsPage struct {
	Jobs   list[string] `json:"jobs"`
	Cursor string       `json:"bookmark"`
}

// queryJobs handles Jobs: it returns one page of job ids, and the cursor of the next page if there is one.
func queryJobs(t *tx, a jobsArgs) (page jobsPage, err error) {
	if a.Cursor != "" {
		err = checkID("bookmark", a.Cursor)
	}
	if err := cmp.Or(err, checkRange("limit", a.Limit, 1, maxPageSize)); err != nil {
		return page, err
	}
	prefix := t.jobTable().prefix
	keys, err := t.state.ListKeys(prefix+a.Cursor, prefix+"~", a.Limit+1) // "~" sorts after every id
	t.recordError(err)
	for _, key := range keys {
		page.Jobs = append(page.Jobs, strings.TrimPrefix(key, prefix))
	}
	if len(page.Jobs) > a.Limit {
		page.Jobs, page.Cursor = page.Jobs[:a.Limit], page.Jobs[a.Limit]
	}
	return page, nil
}
