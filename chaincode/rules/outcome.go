package rules

import (
	"fmt"
	"slices"
	"sort"
)

// result is what an organisation computed for a round.
type result struct {
	ModelDigest  string    `json:"model"`
	ReportDigest string    `json:"verdicts"`
	NextClients  list[int] `json:"next"`
	PoolDigest   string    `json:"pool"`
}

// outcome holds every field on which the attestations of a quorum must agree.
type outcome struct {
	result
	PreviousModel string    `json:"previous"`
	Permitted     list[int] `json:"permitted"`
	Absent        list[int] `json:"absent"`
}

func (o outcome) equal(other outcome) bool {
	return o.ModelDigest == other.ModelDigest && o.ReportDigest == other.ReportDigest &&
		o.PoolDigest == other.PoolDigest && o.PreviousModel == other.PreviousModel &&
		slices.Equal(o.NextClients, other.NextClients) &&
		slices.Equal(o.Permitted, other.Permitted) && slices.Equal(o.Absent, other.Absent)
}

// attestation is one organisation's outcome for a round. TargetReached is not part of the agreement.
type attestation struct {
	outcome
	TargetReached bool `json:"reached"`
}

func (j *job) attestationTable(roundNumber int) table[string, attestation] {
	return newTable[string, attestation](j.tx, "attestation", j.Proposal.Job, roundNumber)
}

// findAgreedOutcome returns the outcome that a quorum among organisations attests, and the attesters; or no attesters
// if there is none. An organisation attests once and any two quorums intersect, so a round has at most one such
// outcome.
func (j *job) findAgreedOutcome(roundNumber int, organisations []string) (outcome, []string) {
	attestations := j.attestationTable(roundNumber).getAll(organisations)
	attesters := j.attestationTable(roundNumber).existingIDs(organisations)
	for _, candidate := range attesters {
		agreed := filter(attesters, func(other string) bool {
			return attestations[other].equal(attestations[candidate].outcome)
		})
		if len(agreed) >= j.quorumSize() {
			return attestations[candidate].outcome, agreed
		}
	}
	return outcome{}, nil
}

// verifyQuorumCertificate returns a round's final outcome. It reads only the attestations of the organisations in
// quorumCertificate, which must all agree.
func (j *job) verifyQuorumCertificate(quorumCertificate []string, roundNumber int) (outcome, error) {
	if err := j.checkQuorum("basis", quorumCertificate); err != nil {
		return outcome{}, err
	}
	description := fmt.Sprint("attestation of round ", roundNumber)
	if err := j.attestationTable(roundNumber).checkWritten(quorumCertificate, description); err != nil {
		return outcome{}, err
	}
	agreedOutcome, agreed := j.findAgreedOutcome(roundNumber, quorumCertificate)
	return agreedOutcome, codeInvalid.errorUnless(len(agreed) == len(quorumCertificate),
		"%v do not agree on round %d", quorumCertificate, roundNumber)
}

// isFinal reports whether a quorum has attested the same outcome for the round.
func (j *job) isFinal(roundNumber int) bool {
	_, agreed := j.findAgreedOutcome(roundNumber, j.Members)
	return len(agreed) > 0
}

// findCurrentRound returns the first round that is not final. A round can be attested only after the previous one is
// final, so binary search applies. A roundHint that is correct or one too low avoids the search and its reads; any
// other value gives the same result.
func (j *job) findCurrentRound(roundHint int) int {
	isOpen := func(roundNumber int) bool { return !j.isFinal(roundNumber) }
	for _, roundNumber := range []int{roundHint, roundHint + 1} {
		if isOpen(roundNumber) && (roundNumber == 0 || !isOpen(roundNumber-1)) {
			return roundNumber
		}
	}
	return sort.Search(j.Proposal.RoundCount+1, isOpen)
}
