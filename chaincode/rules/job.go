package rules

import (
	"cmp"
	"slices"
)

// storageFormat is the version of a job's key and value layout. It lets a later chaincode tell how to read a running
// job.
const storageFormat = 1

// jobSpec is the immutable record that Propose writes. The settings have their own key: they are large, and no rule
// reads them.
type jobSpec struct {
	Format   int      `json:"format"`
	Proposer string   `json:"proposer"`
	Proposal proposal `json:"proposal"`
}

// participants is the immutable record that Start writes: the member organisations and their clients.
type participants struct {
	Members list[string] `json:"members"`
	Clients list[client] `json:"roster"`
}

// client is a node that an organisation has registered in a job.
type client struct {
	Index        int    `json:"seat"`
	Organisation string `json:"organisation"`
	Name         string `json:"name"`
}

func (t *tx) jobTable() table[string, jobSpec]     { return newTable[string, jobSpec](t, "job") }
func (t *tx) settingsTable() table[string, string] { return newTable[string, string](t, "settings") }
func (t *tx) participantsTable() table[string, participants] {
	return newTable[string, participants](t, "lineup")
}

// jobDefinition is the part of a job that never changes once written, so both channels may rely on it.
type jobDefinition struct {
	jobSpec
	participants
}

func (d jobDefinition) hasStarted() bool { return len(d.Members) > 0 }

// quorumSize returns the smallest majority of the invited organisations, however many of them participate.
func (d jobDefinition) quorumSize() int { return len(d.Proposal.Organisations)/2 + 1 }

func (d jobDefinition) invitedOrganisations() (names []string) {
	for _, invitation := range d.Proposal.Organisations {
		names = append(names, invitation.Name)
	}
	return names
}

func (d jobDefinition) clientIndices() (clientIndices []int) {
	for _, node := range d.Clients {
		clientIndices = append(clientIndices, node.Index)
	}
	return clientIndices
}

// findClientIndex returns the client index of caller, or -1 if caller is not registered in the job.
func (d jobDefinition) findClientIndex(caller Caller) int {
	for _, node := range d.Clients {
		if node.Organisation == caller.Organisation && node.Name == caller.Name {
			return node.Index
		}
	}
	return -1
}

func (d jobDefinition) checkStarted() error {
	return codePhase.errorUnless(d.hasStarted(), "job %s has not started", d.Proposal.Job)
}

func (d jobDefinition) checkInvited(caller Caller) error {
	return codeForbidden.errorUnless(slices.Contains(d.invitedOrganisations(), caller.Organisation),
		"%s is not invited to job %s", caller.Organisation, d.Proposal.Job)
}

// checkMember requires a started job and a caller from a member organisation. A node must also be registered in the
// job.
func (d jobDefinition) checkMember(caller Caller) error {
	return cmp.Or(
		d.checkInvited(caller),
		d.checkStarted(),
		codeForbidden.errorUnless(slices.Contains(d.Members, caller.Organisation),
			"%s had not approved job %s when it started", caller.Organisation, d.Proposal.Job),
		codeForbidden.errorUnless(caller.Role != Node || d.findClientIndex(caller) >= 0,
			"%s did not enter node %q in job %s", caller.Organisation, caller.Name, d.Proposal.Job),
	)
}

// checkQuorum requires names to be a quorum of members. Call it before building any key from names.
func (d jobDefinition) checkQuorum(field string, names []string) error {
	return cmp.Or(
		checkSubset(field, names, d.Members, "the job's members"),
		codeInvalid.errorUnless(len(names) >= d.quorumSize(), "%s must name at least %d organisations", field, d.quorumSize()),
	)
}

// checkSampleCount requires sampleCount to be from 1 to the proposal's MaxSamples.
func (d jobDefinition) checkSampleCount(sampleCount int64) error {
	return cmp.Or(
		codeInvalid.errorUnless(sampleCount != 0, "a node with zero samples has nothing to contribute"),
		checkRange("samples", sampleCount, 1, d.Proposal.MaxSamples),
	)
}

// job is a job's state on the training channel. Each of its tables has one key per organisation.
type job struct {
	*tx
	jobDefinition
	approvals   table[string, list[string]]
	declines    table[string, string]
	startVotes  table[string, marker]
	cancelVotes table[string, string]
	leaves      table[string, string]
	targetVotes table[string, marker]
}

// loadJob reads the definition of job id. It refuses an unknown job, and one in another storageFormat.
func (t *tx) loadJob(id string) (*job, error) {
	if err := checkID("job", id); err != nil {
		return nil, err
	}
	t.participantsTable().prefetch(id)
	definition := jobDefinition{t.jobTable().get(id), t.participantsTable().get(id)}
	return &job{
			tx:            t,
			jobDefinition: definition,
			approvals:     newTable[string, list[string]](t, "approval", id),
			declines:      newTable[string, string](t, "decline", id),
			startVotes:    newTable[string, marker](t, "start", id),
			cancelVotes:   newTable[string, string](t, "cancel", id),
			leaves:        newTable[string, string](t, "leave", id),
			targetVotes:   newTable[string, marker](t, "reached", id),
		}, cmp.Or(
			codeMissing.errorUnless(t.jobTable().has(id), "there is no job %s", id),
			codeInvalid.errorUnless(definition.Format == storageFormat,
				"job %s is stored in format %d, and this chaincode reads %d", id, definition.Format, storageFormat),
		)
}
