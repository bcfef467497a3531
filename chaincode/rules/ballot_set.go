package rules

import "cmp"

// ballot is one organisation's vote on every client.
type ballot interface{ permits(clientIndex int) bool }

// ballotSet is a vote on which clients are permitted: on a round's updates, or on the pool's contributions.
type ballotSet[B ballot] struct {
	definition  jobDefinition
	ballots     table[string, B]
	freezeVotes table[string, marker]
}

func newBallotSet[B ballot](t *tx, definition jobDefinition, roundNumber int) ballotSet[B] {
	return ballotSet[B]{
		definition:  definition,
		ballots:     newTable[string, B](t, "ballot", definition.Proposal.Job, roundNumber),
		freezeVotes: newTable[string, marker](t, "freeze", definition.Proposal.Job, roundNumber),
	}
}

// countBallots returns the clients that the ballots of voters permit, and whether those ballots decide every client. A
// client is permitted once a quorum permits it, and excluded once the members that have not rejected it are fewer than
// a quorum. No further ballot can change either, so all sets of ballots that decide every client give the same result.
func (p ballotSet[B]) countBallots(clientIndices []int, voters []string) (permitted []int, decided bool) {
	ballots := p.ballots.getAll(voters)
	outstandingBallots := len(p.definition.Members) - len(ballots)
	decided = len(ballots) > 0
	for _, clientIndex := range clientIndices {
		permitCount := 0
		for _, b := range ballots {
			if b.permits(clientIndex) {
				permitCount++
			}
		}
		if permitCount >= p.definition.quorumSize() {
			permitted = append(permitted, clientIndex)
		} else if permitCount+outstandingBallots >= p.definition.quorumSize() {
			decided = false
		}
	}
	return permitted, decided
}

// isFrozen reports whether a quorum has voted to freeze the ballots.
func (p ballotSet[B]) isFrozen() bool {
	return len(p.freezeVotes.existingIDs(p.definition.Members)) >= p.definition.quorumSize()
}

// castBallot writes the ballot of voter if all checks are nil. It reads every freeze vote, so a ballot endorsed before
// the freeze cannot commit after it.
func (p ballotSet[B]) castBallot(voter string, b B, checks ...error) error {
	return p.ballots.put(voter, b,
		p.ballots.checkUnwritten(voter),
		cmp.Or(checks...),
		codePhase.errorUnless(!p.isFrozen(), "the ballots are frozen"),
	)
}

// castFreezeVote writes the vote of voter that the ballot phase has timed out. The ballots argument must name a quorum
// of organisations whose ballots exist.
func (p ballotSet[B]) castFreezeVote(voter string, ballots []string, checks ...error) error {
	if err := p.definition.checkQuorum("ballots", ballots); err != nil {
		return err
	}
	return p.freezeVotes.put(voter, marker{},
		p.freezeVotes.checkUnwritten(voter),
		cmp.Or(checks...),
		p.ballots.checkWritten(ballots, "ballot"),
	)
}
