package rules

import (
	"cmp"
	"slices"
)

// In a secret-shared job every member reveals one value at each step of a round. Each key is written once, so all
// members see the same value, and a round reveals at most one sum. The step "coins" reveals the random seeds.
var (
	setupRevealSteps = []string{"key"}
	roundRevealSteps = []string{"coins", "projections", "grams", "sum"}
)

// reveal is the digest of the value that a member publishes at one step.
type reveal struct {
	Value string `json:"value"`
}

type openArgs struct {
	stepArgs
	reveal
	Step     string   `json:"step"`
	ClosedBy []string `json:"closed_by"`
}

// revealSteps returns the names of this round's steps, in order.
func (r *round) revealSteps() []string {
	if r.number == 0 {
		return setupRevealSteps
	}
	return roundRevealSteps
}

func (r *round) revealTable(step string) table[string, reveal] {
	return newTable[string, reveal](r.tx, "opening", r.Proposal.Job, r.number, step)
}

// revealValue handles Open: it writes a member's value for one step of a secret-shared round.
func revealValue(t *tx, a openArgs) error {
	r, err := t.loadRoundAsMember(a.roundRef, 0)
	if err != nil {
		return err
	}
	if !slices.Contains(r.revealSteps(), a.Step) {
		return codeInvalid.errorf("step must be one of %v in round %d", r.revealSteps(), r.number)
	}
	organisation, reveals := t.Caller.Organisation, r.revealTable(a.Step)
	reveals.prefetch(organisation)
	r.prefetchTerminationKeys()
	orderErr := r.checkRevealOrder(a)
	return reveals.put(organisation, a.reveal,
		checkDigest("value", a.Value),
		r.checkNotLeft(),
		reveals.checkUnwritten(organisation),
		r.checkNotEnded(),
		orderErr,
	)
}

// checkRevealOrder requires a closed round for the first step (the random seeds), and every member's ballot and
// previous step for each later step. The set of updates is therefore final before anything about them is revealed.
func (r *round) checkRevealOrder(a openArgs) error {
	if r.number == 0 {
		return nil
	}
	if stepIndex := slices.Index(roundRevealSteps, a.Step); stepIndex > 0 {
		r.ballots.prefetch(r.Members...)
		previousStep := roundRevealSteps[stepIndex-1]
		return cmp.Or(
			r.revealTable(previousStep).checkWritten(r.Members, "opening of the "+previousStep),
			r.ballots.checkWritten(r.Members, "ballot"),
		)
	}
	if err := r.loadPreviousOutcome(a.QuorumCertificate); err != nil {
		return err
	}
	return r.checkClosed(a.ClosedBy)
}

// queryReveals handles Openings: it returns a round's revealed values by step and organisation.
func queryReveals(t *tx, a roundRef) (map[string]map[string]string, error) {
	j, err := t.loadJob(a.Job)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(checkRange("round", a.Round, 0, j.Proposal.RoundCount), j.checkStarted()); err != nil {
		return nil, err
	}
	r, response := j.newRound(a.Round), map[string]map[string]string{}
	for _, step := range r.revealSteps() {
		r.revealTable(step).prefetch(r.Members...)
	}
	for _, step := range r.revealSteps() {
		response[step] = map[string]string{}
		for name, revealed := range r.revealTable(step).getAll(r.Members) {
			response[step][name] = revealed.Value
		}
	}
	return response, nil
}
