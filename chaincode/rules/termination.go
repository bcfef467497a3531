package rules

import (
	"cmp"
	"slices"
)

// terminationReason is why a job ended. No key stores it: it is derived from write-once keys, so it never reverts.
type terminationReason string

const (
	reasonCancelled       terminationReason = "cancelled"
	reasonAbandoned       terminationReason = "abandoned"
	reasonTargetReached   terminationReason = "target"
	reasonRoundsCompleted terminationReason = "rounds"
)

// findTerminationReason returns why the job has ended, or "". A vote for one reason passes that reason in ignored,
// which keeps the other votes for it out of the read set.
func (j *job) findTerminationReason(ignored ...terminationReason) terminationReason {
	applies := func(reason terminationReason) bool {
		switch reason {
		case reasonCancelled:
			return len(j.cancelVotes.existingIDs(j.invitedOrganisations())) >= j.quorumSize()
		case reasonAbandoned:
			withdrawals, candidates := j.withdrawalTable()
			return len(candidates)-len(withdrawals.existingIDs(candidates)) < j.quorumSize()
		case reasonTargetReached:
			return len(j.targetVotes.existingIDs(j.Members)) >= j.quorumSize()
		default:
			return j.isFinal(j.Proposal.RoundCount)
		}
	}
	// Cancel and Leave are refused once the job has ended for another reason, but Attest is not. So if reasonCancelled
	// or reasonAbandoned applies, it applied first.
	for _, reason := range []terminationReason{reasonCancelled, reasonAbandoned, reasonTargetReached, reasonRoundsCompleted} {
		if !slices.Contains(ignored, reason) && applies(reason) {
			return reason
		}
	}
	return ""
}

// withdrawalTable returns the table that records withdrawals in the job's current phase (declines before the start,
// leaves after it), and the organisations that may withdraw.
func (j *job) withdrawalTable() (table[string, string], []string) {
	if j.hasStarted() {
		return j.leaves, j.Members
	}
	return j.declines, j.invitedOrganisations()
}

// prefetchTerminationKeys adds every key that findTerminationReason reads to the next batched read.
func (j *job) prefetchTerminationKeys() {
	withdrawals, candidates := j.withdrawalTable()
	withdrawals.prefetch(candidates...)
	j.cancelVotes.prefetch(j.invitedOrganisations()...)
	j.targetVotes.prefetch(j.Members...)
	j.attestationTable(j.Proposal.RoundCount).prefetch(j.Members...)
}

func (j *job) checkNotEnded(ignored ...terminationReason) error {
	return j.findTerminationReason(ignored...).checkNotEnded()
}

func (r terminationReason) checkNotEnded() error {
	return codePhase.errorUnless(r == "", "the job has ended (%s)", r)
}

func (j *job) checkNotLeft() error {
	return checkCallerNotLeft(j.Caller, j.leaves.has(j.Caller.Organisation))
}

func checkCallerNotLeft(caller Caller, hasLeft bool) error {
	return codeForbidden.errorUnless(!hasLeft, "%s has left the job", caller.Organisation)
}

// voteToCancel handles Cancel: it writes the organisation's vote to end the job.
func voteToCancel(t *tx, a reasonArgs) error {
	j, err := t.loadJobAsInvitee(a.Job)
	if err != nil {
		return err
	}
	if j.hasStarted() {
		err = cmp.Or(j.checkMember(t.Caller), j.checkNotLeft())
	}
	return j.cancelVotes.put(t.Caller.Organisation, a.Reason,
		err,
		checkLength("reason", a.Reason, maxReasonBytes),
		j.cancelVotes.checkUnwritten(t.Caller.Organisation),
		j.checkNotEnded(reasonCancelled),
	)
}

// leaveJob handles Leave: it writes a member's permanent withdrawal from a started job.
func leaveJob(t *tx, a reasonArgs) error {
	j, err := t.loadJobAsInvitee(a.Job)
	if err != nil {
		return err
	}
	return j.leaves.put(t.Caller.Organisation, a.Reason,
		j.checkMember(t.Caller),
		checkLength("reason", a.Reason, maxReasonBytes),
		j.leaves.checkUnwritten(t.Caller.Organisation),
		j.checkNotEnded(reasonAbandoned),
	)
}
