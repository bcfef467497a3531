package rules

import (
	"cmp"
	"slices"
)

// proposal is the argument of Propose.
type proposal struct {
	jobRef
	Purpose       string           `json:"purpose"`
	Settings      string           `json:"settings"`
	ModelDigest   string           `json:"model"`
	RulesVersion  int64            `json:"rules"`
	Organisations list[invitation] `json:"organisations"`
	RoundCount    int              `json:"rounds"`
	MinUpdates    int              `json:"min_updates"`
	MaxSamples    int64            `json:"max_samples"`
	Pool          poolSpec         `json:"pool"`
}

// invitation names an invited organisation and the maximum number of nodes that it may register.
type invitation struct {
	Name      string `json:"name"`
	NodeCount int    `json:"nodes"`
}

// poolSpec configures a job's shared data pool. Difficulty is the proof of work in leading zero bits.
type poolSpec struct {
	Enabled    bool  `json:"enabled"`
	Difficulty int   `json:"difficulty"`
	MaxBytes   int64 `json:"max_bytes"`
}

// validate checks every field of the proposal against its limits.
func (p proposal) validate() error {
	err := checkRange("the number of organisations", len(p.Organisations), 1, maxOrganisations)
	clientCount := 0
	for _, invited := range p.Organisations {
		err = cmp.Or(err, checkID("an organisation's name", invited.Name), checkRange("nodes", invited.NodeCount, 0, maxClients))
		clientCount += invited.NodeCount
	}
	return cmp.Or(
		checkID("job", p.Job),
		err,
		checkLength("purpose", p.Purpose, maxPurposeBytes),
		checkLength("settings", p.Settings, maxSettingsBytes),
		checkDigest("model", p.ModelDigest),
		checkRange("rules", p.RulesVersion, 1, maxSafeInteger),
		checkRange("the number of clients", clientCount, 1, maxClients),
		checkRange("rounds", p.RoundCount, 1, maxRounds),
		checkRange("min_updates", p.MinUpdates, 1, clientCount),
		checkRange("max_samples", p.MaxSamples, 1, maxSafeInteger),
		checkRange("pool.difficulty", p.Pool.Difficulty, 0, maxDifficulty),
		checkRange("pool.max_bytes", p.Pool.MaxBytes, 0, maxSafeInteger),
		codeInvalid.errorUnless(p.Pool.MaxBytes > 0 || !p.Pool.Enabled,
			"pool.max_bytes must be above 0 when the pool is enabled"),
	)
}

// proposeJob handles Propose: it writes a new job's specification and, under a separate key, its settings.
func proposeJob(t *tx, p proposal) error {
	if err := p.validate(); err != nil {
		return err
	}
	settings := p.Settings
	p.Settings = ""
	definition := jobDefinition{jobSpec: jobSpec{Format: storageFormat, Proposer: t.Caller.Organisation, Proposal: p}}
	if err := t.jobTable().put(p.Job, definition.jobSpec,
		codeInvalid.errorUnless(allDistinct(definition.invitedOrganisations()), "an organisation is invited twice"),
		definition.checkInvited(t.Caller),
		codeRepeated.errorUnless(!t.jobTable().has(p.Job), "there is already a job %s; choose another id", p.Job),
	); err != nil {
		return err
	}
	return t.settingsTable().put(p.Job, settings)
}

// loadJobAsInvitee loads job id, and requires the caller's organisation to be invited to it.
func (t *tx) loadJobAsInvitee(id string) (*job, error) {
	j, err := t.loadJob(id)
	if err != nil {
		return nil, err
	}
	return j, j.checkInvited(t.Caller)
}

func (j *job) checkNotStarted() error {
	return codePhase.errorUnless(!j.hasStarted(), "job %s has already started", j.Proposal.Job)
}

// checkNotResponded requires that the caller's organisation has neither approved nor declined, and that the job has not
// started.
func (j *job) checkNotResponded() error {
	organisation := j.Caller.Organisation
	return cmp.Or(
		codeRepeated.errorUnless(!j.approvals.has(organisation) && !j.declines.has(organisation),
			"%s has already answered job %s", organisation, j.Proposal.Job),
		j.checkNotStarted(),
	)
}

func (j *job) checkApprover() error {
	return codeForbidden.errorUnless(j.approvals.has(j.Caller.Organisation),
		"%s has not approved job %s", j.Caller.Organisation, j.Proposal.Job)
}

type approveArgs struct {
	jobRef
	Nodes []string `json:"nodes"`
}

// approveJob handles Approve: it writes the names of the nodes that the caller's organisation registers.
func approveJob(t *tx, a approveArgs) error {
	j, err := t.loadJobAsInvitee(a.Job)
	if err != nil {
		return err
	}
	callerInvitation := j.Proposal.Organisations[slices.Index(j.invitedOrganisations(), t.Caller.Organisation)]
	return j.approvals.put(callerInvitation.Name, a.Nodes,
		checkRange("the number of nodes", len(a.Nodes), 0, callerInvitation.NodeCount),
		checkNames("the nodes' names", a.Nodes),
		j.checkNotResponded(),
		j.checkNotEnded(),
	)
}

type reasonArgs struct {
	jobRef
	Reason string `json:"reason"`
}

// declineJob handles Decline: it writes the organisation's reason for not participating.
func declineJob(t *tx, a reasonArgs) error {
	j, err := t.loadJobAsInvitee(a.Job)
	if err != nil {
		return err
	}
	return j.declines.put(t.Caller.Organisation, a.Reason,
		checkLength("reason", a.Reason, maxReasonBytes),
		j.checkNotResponded(),
		j.checkNotEnded(reasonAbandoned),
	)
}

// voteToStart handles VoteStart: it writes an approver's vote to start without the organisations that have not
// approved.
func voteToStart(t *tx, a jobRef) error {
	j, err := t.loadJobAsInvitee(a.Job)
	if err != nil {
		return err
	}
	return j.startVotes.put(t.Caller.Organisation, marker{},
		j.checkApprover(),
		j.startVotes.checkUnwritten(t.Caller.Organisation),
		j.checkNotStarted(),
		j.checkNotEnded(),
	)
}

// startJob handles Start: it writes the participants.
func startJob(t *tx, a jobRef) error {
	j, err := t.loadJobAsInvitee(a.Job)
	if err != nil {
		return err
	}
	resolved, notReadyErr := j.resolveParticipants()
	return t.participantsTable().put(a.Job, resolved,
		j.checkApprover(),
		t.participantsTable().checkUnwritten(a.Job),
		j.checkNotEnded(),
		notReadyErr,
	)
}

// resolveParticipants returns the participants if the job started now, and a refusal if it cannot start yet. Each
// invitation reserves a range of client indices, whether or not its organisation fills it.
func (j *job) resolveParticipants() (resolved participants, notReadyErr error) {
	invited := j.invitedOrganisations()
	j.startVotes.prefetch(invited...)
	resolved.Members = j.approvals.existingIDs(invited)
	firstIndex := 0
	for _, invitation := range j.Proposal.Organisations {
		for i, name := range j.approvals.get(invitation.Name) {
			resolved.Clients = append(resolved.Clients, client{firstIndex + i, invitation.Name, name})
		}
		firstIndex += invitation.NodeCount
	}
	return resolved, cmp.Or(
		codePhase.errorUnless(len(resolved.Members) == len(invited) || len(j.startVotes.existingIDs(invited)) >= j.quorumSize(),
			"the job needs the approval of %v, or %d votes to start without it", difference(invited, resolved.Members), j.quorumSize()),
		codePhase.errorUnless(len(resolved.Clients) >= j.Proposal.MinUpdates,
			"the approvers entered %d nodes, and the job needs %d", len(resolved.Clients), j.Proposal.MinUpdates),
	)
}
