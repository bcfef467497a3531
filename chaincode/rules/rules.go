// Package rules is Fedloom's contract: jobs, rounds and the pool, as plain functions over a State.
// It has no network, disk, clock, randomness or floating point, so every endorser computes the same result.
//
// Fabric invalidates a transaction if a key in its read set, present or absent, has changed by the time it commits.
// Callers of one step therefore write their own keys and read no other caller's, and the argument of the next step names
// the quorum that it relies on.
//
// JSON tags, key prefixes, function names and refusal codes are the stored and wire format. Several differ from the Go
// names: "seat" is a client index, "basis" a quorum certificate, "verdicts" the aggregation report's digest, "ending" a
// termination reason, "opening" a reveal and "share" a pool contribution.
package rules

import (
	"cmp"
	"encoding/json"
	"slices"
)

// The names of the two channels.
const (
	TrainingChannel = "training"
	PoolChannel     = "pool"
)

// Role is the single role that a certificate grants.
type Role string

// The roles that a certificate can grant.
const (
	Admin      Role = "admin"
	Aggregator Role = "aggregator"
	Node       Role = "node"
)

// Caller identifies the signer of a call.
type Caller struct {
	Organisation string
	Name         string
	Role         Role
}

// Call is one chaincode invocation.
type Call struct {
	Channel  string
	Function string
	Argument []byte
	Caller   Caller
	Chunk    []byte // the transient field, which stays out of the block
}

// State is one transaction's view of its channel's world state. Reads do not see the transaction's own writes.
type State interface {
	// Get returns one value for each key, nil where there is none.
	Get(keys ...string) ([][]byte, error)
	// ListKeys returns at most limit keys in [startKey, endKey), in order. Only queries use it.
	ListKeys(startKey, endKey string, limit int) ([]string, error)
	// Put adds a value to the write set.
	Put(key string, value []byte) error
	// EmitEvent sets the transaction's chaincode event.
	EmitEvent(name string, payload []byte) error
	// GetPrivate returns a value of the private data collection, nil if this peer has none.
	GetPrivate(key string) ([]byte, error)
	// PutPrivate writes a value to the private data collection.
	PutPrivate(key string, value []byte) error
	// PurgePrivate removes a key and its history from the private data collection.
	PurgePrivate(key string) error
	// QueryTrainingChannel runs a query on the training channel. Its reads are not validated at commit.
	QueryTrainingChannel(function string, argument []byte) ([]byte, error)
}

// functionSpec declares a chaincode function: its channel, the roles that may call it, and its handler.
type functionSpec struct {
	channel string
	roles   []Role
	handler func(*tx) ([]byte, error)
}

var (
	adminRoles      = []Role{Admin}
	aggregatorRoles = []Role{Aggregator}
	nodeRoles       = []Role{Node}
	operatorRoles   = []Role{Admin, Aggregator}
	allRoles        = []Role{Admin, Aggregator, Node}
)

// functions maps each function name on the wire to its specification.
var functions = map[string]functionSpec{
	"Propose":   {TrainingChannel, adminRoles, newWriteHandler(proposeJob)},
	"Approve":   {TrainingChannel, adminRoles, newWriteHandler(approveJob)},
	"Decline":   {TrainingChannel, adminRoles, newWriteHandler(declineJob)},
	"VoteStart": {TrainingChannel, adminRoles, newWriteHandler(voteToStart)},
	"Start":     {TrainingChannel, operatorRoles, newWriteHandler(startJob)},
	"Cancel":    {TrainingChannel, adminRoles, newWriteHandler(voteToCancel)},
	"Leave":     {TrainingChannel, adminRoles, newWriteHandler(leaveJob)},

	"Submit":  {TrainingChannel, nodeRoles, newWriteHandler(submitUpdate)},
	"Report":  {TrainingChannel, nodeRoles, newWriteHandler(reportAvailability)},
	"Close":   {TrainingChannel, aggregatorRoles, newWriteHandler(voteToClose)},
	"Permit":  {TrainingChannel, aggregatorRoles, newWriteHandler(castUpdateBallot)},
	"Freeze":  {TrainingChannel, aggregatorRoles, newWriteHandler(voteToFreeze)},
	"Attest":  {TrainingChannel, aggregatorRoles, newWriteHandler(attestRound)},
	"Open":    {TrainingChannel, aggregatorRoles, newWriteHandler(revealValue)},
	"Measure": {TrainingChannel, aggregatorRoles, newWriteHandler(recordMetrics)},
	"Discard": {TrainingChannel, aggregatorRoles, newWriteHandler(recordDiscard)},

	"Job":      {TrainingChannel, allRoles, newQueryHandler(queryJob)},
	"Jobs":     {TrainingChannel, allRoles, newQueryHandler(queryJobs)},
	"Round":    {TrainingChannel, allRoles, newQueryHandler(queryRound)},
	"Rounds":   {TrainingChannel, allRoles, newQueryHandler(queryRounds)},
	"Status":   {TrainingChannel, allRoles, newQueryHandler(queryStatus)},
	"Openings": {TrainingChannel, allRoles, newQueryHandler(queryReveals)},
	"Standing": {TrainingChannel, allRoles, newQueryHandler(queryMembership)},

	"Offer":        {PoolChannel, nodeRoles, newWriteHandler(offerContribution)},
	"Give":         {PoolChannel, nodeRoles, newWriteHandler(uploadChunk)},
	"VoteShares":   {PoolChannel, aggregatorRoles, newWriteHandler(castContributionBallot)},
	"FreezeShares": {PoolChannel, aggregatorRoles, newWriteHandler(voteToFreezePool)},
	"Purge":        {PoolChannel, operatorRoles, newWriteHandler(purgeContribution)},
	"Pool":         {PoolChannel, allRoles, newQueryHandler(queryPool)},
	"Chunk":        {PoolChannel, aggregatorRoles, newRawHandler(queryChunk)},

	"Append":  {TrainingChannel, adminRoles, newQueryHandler(appendEntries)}, // a write without an event
	"Entries": {TrainingChannel, adminRoles, newQueryHandler(queryEntries)},
}

// Invoke authorises and runs call, and returns the response payload. After an error the transaction must be discarded.
func Invoke(state State, call Call) ([]byte, error) {
	spec, known := functions[call.Function]
	if err := cmp.Or(
		codeInvalid.errorUnless(known, "there is no function %.64q", call.Function),
		codeInvalid.errorUnless(spec.channel == call.Channel, "%s belongs on channel %s", call.Function, spec.channel),
		codeForbidden.errorUnless(slices.Contains(spec.roles, call.Caller.Role),
			"%s needs a role in %v, and the caller's is %q", call.Function, spec.roles, call.Caller.Role),
	); err != nil {
		return nil, err
	}
	t := &tx{Call: call, state: state, cache: map[string][]byte{}}
	response, err := spec.handler(t)
	// The rules cannot distinguish a failed read from a missing key, so stateErr takes precedence over their result.
	if err := cmp.Or(t.stateErr, err); err != nil {
		return nil, err
	}
	return response, nil
}

// newRawHandler returns a handler that decodes the call's argument, passes it to rule and returns rule's bytes
// unchanged.
func newRawHandler[A any](rule func(*tx, A) ([]byte, error)) func(*tx) ([]byte, error) {
	return func(t *tx) ([]byte, error) {
		var argument A
		if err := decodeArgument(t.Argument, &argument); err != nil {
			return nil, err
		}
		return rule(t, argument)
	}
}

// newQueryHandler returns a handler that responds with rule's result encoded as JSON.
func newQueryHandler[A, R any](rule func(*tx, A) (R, error)) func(*tx) ([]byte, error) {
	return newRawHandler(func(t *tx, argument A) ([]byte, error) {
		result, err := rule(t, argument)
		if err != nil {
			return nil, err
		}
		return json.Marshal(result)
	})
}

// newWriteHandler returns a handler that runs rule, emits an event named after the function if rule succeeds, and
// responds with an empty object.
func newWriteHandler[A interface{ eventPayload() roundRef }](rule func(*tx, A) error) func(*tx) ([]byte, error) {
	return newQueryHandler(func(t *tx, argument A) (marker, error) {
		if err := rule(t, argument); err != nil {
			return marker{}, err
		}
		return marker{}, t.state.EmitEvent(t.Function, t.encodeJSON(argument.eventPayload()))
	})
}
