package rules

import (
	"cmp"
	"encoding/json"
	"slices"
)

// pool is the state of a job's shared data pool, on the pool channel.
type pool struct {
	*tx
	membership
	ballotSet[contributionBallot]
	contributions table[int, contribution]
	purges        table[int, marker]
}

// loadPool loads the pool of job id. It queries the training channel for the job's membership.
func (t *tx) loadPool(id string) (*pool, error) {
	if err := checkID("job", id); err != nil {
		return nil, err
	}
	response, err := t.state.QueryTrainingChannel("Standing", t.encodeJSON(jobRef{id}))
	if err != nil {
		return nil, err
	}
	p := &pool{tx: t, contributions: newTable[int, contribution](t, "share", id), purges: newTable[int, marker](t, "purge", id)}
	t.recordError(json.Unmarshal(response, &p.membership))
	p.ballotSet = newBallotSet[contributionBallot](t, p.jobDefinition, 0)
	return p, nil
}

// loadPoolAsMember loads the pool for a caller from a member organisation, even one that has left.
func (t *tx) loadPoolAsMember(id string) (*pool, error) {
	p, err := t.loadPool(id)
	if err != nil {
		return nil, err
	}
	return p, cmp.Or(p.checkMember(t.Caller), codeInvalid.errorUnless(p.Proposal.Pool.Enabled, "job %s has no pool", id))
}

// loadPoolAsActiveMember is like loadPoolAsMember, but refuses a member that has left.
func (t *tx) loadPoolAsActiveMember(id string) (*pool, error) {
	p, err := t.loadPoolAsMember(id)
	if err != nil {
		return nil, err
	}
	return p, checkCallerNotLeft(t.Caller, slices.Contains(p.Left, t.Caller.Organisation))
}

// resolveAcceptedClients returns the clients whose contributions are accepted, and whether the pool is sealed: the
// ballots decide every client, or are frozen.
func (p *pool) resolveAcceptedClients() (accepted []int, sealed bool) {
	p.freezeVotes.prefetch(p.Members...)
	accepted, decided := p.countBallots(p.clientIndices(), p.Members)
	if !decided && !p.isFrozen() {
		return nil, false
	}
	return accepted, true
}

// contributionBallot is a ballot on the pool's contributions. It rejects every client that it does not accept, with or
// without a reason.
type contributionBallot struct {
	Accepted   list[int]         `json:"accepted"`
	Rejections dict[int, string] `json:"refused"`
}

func (b contributionBallot) permits(clientIndex int) bool {
	return slices.Contains(b.Accepted, clientIndex)
}

type voteSharesArgs struct {
	jobRef
	contributionBallot
}

// castContributionBallot handles VoteShares: it writes an organisation's ballot, which may accept only complete
// contributions.
func castContributionBallot(t *tx, a voteSharesArgs) error {
	p, err := t.loadPoolAsActiveMember(a.Job)
	if err != nil {
		return err
	}
	if err := checkSubset("accepted", a.Accepted, p.clientIndices(), "participating clients"); err != nil {
		return err
	}
	incomplete := difference(a.Accepted, p.filterComplete(a.Accepted))
	return p.castBallot(t.Caller.Organisation, contributionBallot{union(a.Accepted), a.Rejections},
		checkRejections(a.Rejections, difference(p.clientIndices(), a.Accepted), "participating clients that are not accepted"),
		p.TerminationReason.checkNotEnded(),
		codePhase.errorUnless(len(incomplete) == 0, "clients %v have not given all their chunks", incomplete),
	)
}

type freezeSharesArgs struct {
	jobRef
	Ballots []string `json:"ballots"`
}

// voteToFreezePool handles FreezeShares: it writes an organisation's vote to stop waiting for the pool's ballots.
func voteToFreezePool(t *tx, a freezeSharesArgs) error {
	p, err := t.loadPoolAsActiveMember(a.Job)
	if err != nil {
		return err
	}
	return p.castFreezeVote(t.Caller.Organisation, a.Ballots, p.TerminationReason.checkNotEnded())
}

// poolView is the response of Pool.
type poolView struct {
	Contributions list[contributionView]           `json:"shares"`
	Ballots       dict[string, contributionBallot] `json:"ballots"`
	FreezeVotes   list[string]                     `json:"freeze_votes"`
	Sealed        bool                             `json:"sealed"`
	Accepted      list[int]                        `json:"accepted"`
	Purged        list[int]                        `json:"purged"`
}

type contributionView struct {
	ClientIndex int `json:"seat"`
	contribution
	Complete bool `json:"complete"`
}

// queryPool handles Pool: it returns the contributions, the ballots and their result.
func queryPool(t *tx, a jobRef) (v poolView, err error) {
	p, err := t.loadPool(a.Job)
	if err != nil {
		return v, err
	}
	clientIndices := p.clientIndices()
	p.contributions.prefetch(clientIndices...)
	p.purges.prefetch(clientIndices...)
	v.Accepted, v.Sealed = p.resolveAcceptedClients()
	v.Ballots, v.FreezeVotes = p.ballots.getAll(p.Members), p.freezeVotes.existingIDs(p.Members)
	v.Purged = p.purges.existingIDs(clientIndices)
	complete := p.filterComplete(clientIndices)
	for _, clientIndex := range p.contributions.existingIDs(clientIndices) {
		v.Contributions = append(v.Contributions,
			contributionView{clientIndex, p.contributions.get(clientIndex), slices.Contains(complete, clientIndex)})
	}
	return v, nil
}
