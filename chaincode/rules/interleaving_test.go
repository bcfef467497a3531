package rules

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// simulation is a job whose members make random calls, often out of order or dishonest, and whose endorsed calls commit
// late and in any order.
type simulation struct {
	*testing.T
	*memoryLedger
	random      *rand.Rand
	members     []string // each has two nodes
	pending     []*endorsement
	invariants  map[string]string // observed values that must never change
	eventCounts map[string]int    // the number of occurrences of each event type
}

const simulatedRoundCount = 3

func toJSON(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

// sampleValues keeps each of values with a probability of percent/100.
func sampleValues[V any](sim *simulation, values []V, percent int) list[V] {
	return filter(values, func(V) bool { return sim.random.IntN(100) < percent })
}

func formatNodeName(member string, i int) string { return fmt.Sprint(strings.ToLower(member), i) }

func (sim *simulation) startJob(organisationCount int) {
	var invited []invitation
	for _, name := range strings.Split("ABCDE"[:organisationCount], "") {
		invited, sim.members = append(invited, invitation{name, 2}), append(sim.members, name)
	}
	if organisationCount > 3 {
		sim.members = sim.members[sim.random.IntN(2):]
	}
	sim.runScript(sim, fmt.Sprintf(`A Propose {"organisations":%s, "rounds":%d}`, toJSON(invited), simulatedRoundCount))
	for _, member := range sim.members {
		sim.runScript(sim, fmt.Sprintf("%s Approve {\"nodes\":[%q,%q]} \n %[1]s VoteStart", member, formatNodeName(member, 0), formatNodeName(member, 1)))
	}
	sim.runScript(sim, "B Start")
}

func (sim *simulation) queryRound(roundNumber int) roundView {
	return parseJSON[roundView](sim, sim.endorse(parseCall(sim, fmt.Sprintf(`A Round {"round":%d}`, roundNumber))).response)
}

// endorseRandomCall endorses one random call. Its votes and ballots are guesses, which the rules must refuse if they
// are invalid.
func (sim *simulation) endorseRandomCall(job jobView) {
	roundNumber := min(max(job.Round-sim.random.IntN(8)/7, 0), simulatedRoundCount)
	v := sim.queryRound(roundNumber)
	callerName := sim.members[sim.random.IntN(len(sim.members))]
	fields := map[string]any{"round": roundNumber, "basis": v.QuorumCertificate}
	var submitted, clientIndices []int
	for _, s := range v.Submissions {
		submitted = append(submitted, s.ClientIndex)
	}
	for _, node := range job.Clients {
		clientIndices = append(clientIndices, node.Index)
	}
	choices := []string{"Submit", "Submit", "Submit", "Report", "Close", "Permit", "Permit", "Freeze", "Attest", "Attest"}
	name := choices[sim.random.IntN(len(choices))]
	switch {
	case roundNumber == 0:
		name, fields = "Attest0", map[string]any{"next": clientIndices}
	case name == "Submit" || name == "Report":
		callerName = formatNodeName(callerName, sim.random.IntN(2))
	case name == "Close":
		fields["submitted"] = sampleValues(sim, submitted, 80)
	case name == "Permit":
		rejections := map[int]string{}
		for _, clientIndex := range sampleValues(sim, submitted, 25) {
			rejections[clientIndex] = "no"
		}
		fields["closed_by"], fields["refused"] = sampleValues(sim, v.CloseVotes, 100*sim.random.IntN(2)), rejections
	case name == "Freeze":
		fields = map[string]any{"round": roundNumber, "ballots": sampleValues(sim, sortedKeys(v.Ballots), 90)}
	case name == "Attest":
		ballots := sampleValues(sim, sortedKeys(v.Ballots), 85)
		fields["permitted"] = list[int](filter(submitted, func(clientIndex int) bool {
			return sim.isQuorum(job, len(filter(ballots, func(voter string) bool { return v.Ballots[voter].Rejections[clientIndex] == "" })))
		}))
		fields["ballots"], fields["frozen_by"] = ballots, sampleValues(sim, v.FreezeVotes, 100*sim.random.IntN(2))
		fields["previous"], fields["model"] = v.PreviousModel, fmt.Sprintf("%063x%x", roundNumber, sim.random.IntN(10)/9)
		if fields["next"] = clientIndices; roundNumber == simulatedRoundCount {
			fields["next"] = []int{}
		}
	}
	if e := sim.endorse(parseCall(sim, callerName+" "+name+" "+toJSON(fields))); e.err == nil {
		sim.pending = append(sim.pending, e)
		if name == "Attest" {
			sim.assertUnchanged("the permitted set", roundNumber, fields["permitted"])
		}
	}
}

func (sim *simulation) isQuorum(job jobView, count int) bool {
	return 2*count > len(job.Proposal.Organisations)
}

// assertUnchanged fails the test if value differs from an earlier value with the same description and roundNumber.
func (sim *simulation) assertUnchanged(description string, roundNumber int, value any) {
	key, actual := fmt.Sprint(description, " of round ", roundNumber), toJSON(value)
	if expected, known := sim.invariants[key]; known && expected != actual {
		sim.Fatalf("%s was %s, and is now %s", key, expected, actual)
	}
	sim.invariants[key] = actual
}

// commitRandomCall commits one pending call, unless it conflicts, and checks the invariants of its round.
func (sim *simulation) commitRandomCall(job jobView) {
	i := sim.random.IntN(len(sim.pending))
	e := sim.pending[i]
	sim.pending = slices.Delete(sim.pending, i, i+1)
	roundNumber := parseJSON[roundRef](sim, e.Argument).Round
	before := sim.queryRound(roundNumber)
	if !e.commit() {
		sim.eventCounts["conflicting "+e.Function]++
		return
	}
	sim.eventCounts[e.Function]++
	v := sim.queryRound(roundNumber)
	phaseIndex := func(v roundView) int { return slices.Index([]string{"submit", "permit", "attest", "final"}, v.Phase) }
	if phaseIndex(v) < phaseIndex(before) {
		sim.Fatalf("%s took round %d from %s back to %s", e.Function, roundNumber, before.Phase, v.Phase)
	}
	if phaseIndex(v) >= 1 || len(v.Ballots) > 0 {
		sim.assertUnchanged("the submissions", roundNumber, v.Submissions)
	}
	if phaseIndex(v) >= 2 {
		sim.assertUnchanged("the permitted set", roundNumber, v.Permitted)
	}
	votes := map[string]int{}
	for _, a := range v.Attestations {
		if votes[toJSON(a.result)]++; sim.isQuorum(job, votes[toJSON(a.result)]) {
			sim.assertUnchanged("the result", roundNumber, a.result)
			sim.assertUnchanged("the result", roundNumber, v.Result)
		}
	}
	if v.Result != nil {
		sim.eventCounts["closed by vote"] += len(v.ClosedBy)
		sim.eventCounts["frozen"] += len(v.FrozenBy)
		sim.eventCounts["dissent"] += len(v.Dissenters)
	}
}

func TestInterleavingsPreserveSubmissionsPermittedSetAndResult(t *testing.T) {
	eventCounts := map[string]int{}
	for seed := range uint64(30) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			sim := &simulation{T: t, memoryLedger: newMemoryLedger(), random: rand.New(rand.NewPCG(seed, 0)), invariants: map[string]string{}, eventCounts: eventCounts}
			sim.startJob(3 + int(seed%3))
			for range 700 {
				job := parseJSON[jobView](t, sim.endorse(parseCall(t, "A Job")).response)
				if job.TerminationReason != "" && len(sim.pending) == 0 {
					eventCounts["finished"]++
					return
				}
				if len(sim.pending) > 0 && sim.random.IntN(4) == 0 {
					sim.commitRandomCall(job)
				} else {
					sim.endorseRandomCall(job)
				}
			}
		})
	}
	for _, event := range []string{
		"finished", "Report", "closed by vote", "frozen", "dissent", "conflicting Submit", "conflicting Report", "conflicting Permit",
	} {
		if eventCounts[event] == 0 {
			t.Errorf("no run produced %q: %v", event, eventCounts)
		}
	}
}
