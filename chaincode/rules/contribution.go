package rules

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"
)

// contribution describes the samples that a node offers to the pool, or holds its reason for offering none.
type contribution struct {
	SampleCount   int64       `json:"samples"`
	Chunks        list[chunk] `json:"chunks"`
	Key           string      `json:"key"`
	RefusalReason string      `json:"refusal"`
}

// chunk is the digest and length of one part of a contribution.
type chunk struct {
	Digest    string `json:"digest"`
	ByteCount int64  `json:"bytes"`
}

func describeChunk(data []byte) chunk {
	return chunk{fmt.Sprintf("%x", sha256.Sum256(data)), int64(len(data))}
}

func (c contribution) chunkIndices() (indices []int) {
	for index := range c.Chunks {
		indices = append(indices, index)
	}
	return indices
}

// chunkTable returns the markers of a client's uploaded chunks. The private collection holds the chunks under the same
// keys.
func (p *pool) chunkTable(clientIndex int) table[int, marker] {
	return newTable[int, marker](p.tx, "chunk", p.Proposal.Job, clientIndex)
}

// filterComplete returns those of clientIndices that offered samples and have uploaded every chunk.
func (p *pool) filterComplete(clientIndices []int) []int {
	contributions := p.contributions.getAll(clientIndices)
	for _, clientIndex := range clientIndices {
		p.chunkTable(clientIndex).prefetch(contributions[clientIndex].chunkIndices()...)
	}
	return filter(clientIndices, func(clientIndex int) bool {
		indices := contributions[clientIndex].chunkIndices()
		return len(indices) > 0 && len(p.chunkTable(clientIndex).existingIDs(indices)) == len(indices)
	})
}

// checkOpen refuses a client's offer or chunk once it can no longer be accepted. The training channel's response is not
// validated at commit, but the purge marker is, so no chunk can commit after its contribution's purge and remain for
// ever.
func (p *pool) checkOpen(clientIndex int) error {
	p.purges.prefetch(clientIndex)
	_, sealed := p.resolveAcceptedClients()
	return cmp.Or(
		p.TerminationReason.checkNotEnded(),
		codePhase.errorUnless(!p.purges.has(clientIndex), "the contribution of client %d has been purged", clientIndex),
		codePhase.errorUnless(!sealed, "the pool is sealed"),
	)
}

// countProofOfWorkBits returns the number of leading zero bits, at most 32, of the proof-of-work hash. The hash binds
// nonce to one node in one job.
func countProofOfWorkBits(job string, node Caller, nonce string) int {
	hash := sha256.Sum256(fmt.Appendf(nil, "fedloom-puzzle\n%s\n%s\n%s\n%s", job, node.Organisation, node.Name, nonce))
	return bits.LeadingZeros32(binary.BigEndian.Uint32(hash[:]))
}

type offerArgs struct {
	jobRef
	contribution
	Nonce string `json:"nonce"`
}

// offerContribution handles Offer: it writes a node's contribution record.
func offerContribution(t *tx, a offerArgs) error {
	p, err := t.loadPoolAsActiveMember(a.Job)
	if err != nil {
		return err
	}
	clientIndex := p.findClientIndex(t.Caller)
	p.contributions.prefetch(clientIndex)
	closedErr := p.checkOpen(clientIndex)
	return p.contributions.put(clientIndex, a.contribution, p.checkOffer(a), p.contributions.checkUnwritten(clientIndex), closedErr)
}

// checkOffer validates an offer: either a refusal reason alone, or chunks within the limits and a proof of work.
func (p *pool) checkOffer(a offerArgs) error {
	if a.RefusalReason != "" {
		return cmp.Or(
			checkLength("refusal", a.RefusalReason, maxReasonBytes),
			codeInvalid.errorUnless(a.Nonce == "" && a.SampleCount == 0 && len(a.Chunks) == 0 && a.Key == "",
				"a refusal comes alone, without nonce, samples, chunks or key"),
		)
	}
	err := checkRange("the number of chunks", len(a.Chunks), 1, maxChunks)
	var totalBytes int64
	for _, c := range a.Chunks {
		err = cmp.Or(err, checkDigest("a chunk's digest", c.Digest), checkRange("a chunk's bytes", c.ByteCount, 1, maxChunkBytes))
		totalBytes += c.ByteCount
	}
	return cmp.Or(
		p.checkSampleCount(a.SampleCount),
		err,
		checkRange("the contribution's bytes", totalBytes, 1, p.Proposal.Pool.MaxBytes),
		checkDigest("key", a.Key),
		codeInvalid.errorUnless(noncePattern.MatchString(a.Nonce), "nonce must be a string of 1 to 20 digits"),
		codeInvalid.errorUnless(countProofOfWorkBits(a.Job, p.Caller, a.Nonce) >= p.Proposal.Pool.Difficulty,
			"nonce does not solve this node's puzzle of %d bits", p.Proposal.Pool.Difficulty),
	)
}

type giveArgs struct {
	jobRef
	Index int `json:"index"`
}

// uploadChunk handles Give: it writes the transient chunk to the private collection if it matches the offered digest
// and length.
func uploadChunk(t *tx, a giveArgs) error {
	p, err := t.loadPoolAsActiveMember(a.Job)
	if err != nil {
		return err
	}
	clientIndex := p.findClientIndex(t.Caller)
	uploadedChunks := p.chunkTable(clientIndex)
	uploadedChunks.prefetch(a.Index)
	p.contributions.prefetch(clientIndex)
	closedErr := p.checkOpen(clientIndex)
	offered := p.contributions.get(clientIndex).Chunks
	if err := cmp.Or(
		uploadedChunks.checkUnwritten(a.Index),
		closedErr,
		codePhase.errorUnless(len(offered) > 0, "client %d has offered no samples", clientIndex),
		checkRange("index", a.Index, 0, len(offered)-1),
	); err != nil {
		return err
	}
	if describeChunk(t.Chunk) != offered[a.Index] {
		return codeInvalid.errorf("the transient field \"chunk\" does not have the digest and length offered for chunk %d", a.Index)
	}
	t.recordError(t.state.PutPrivate(uploadedChunks.ledgerKey(a.Index), t.Chunk))
	return uploadedChunks.put(a.Index, marker{})
}

type clientArgs struct {
	jobRef
	ClientIndex int `json:"seat"`
}

func (p *pool) checkClientIndex(clientIndex int) error {
	return codeInvalid.errorUnless(slices.Contains(p.clientIndices(), clientIndex), "client %d is not a participant", clientIndex)
}

// purgeContribution handles Purge: it removes every chunk that a client offered, uploaded or not. It does not read its
// own marker, so all members may call it concurrently.
func purgeContribution(t *tx, a clientArgs) error {
	p, err := t.loadPoolAsMember(a.Job)
	if err != nil {
		return err
	}
	if err := cmp.Or(
		p.checkClientIndex(a.ClientIndex),
		codePhase.errorUnless(p.TerminationReason != "", "the job has not ended"),
	); err != nil {
		return err
	}
	for index := range p.contributions.get(a.ClientIndex).Chunks {
		t.recordError(t.state.PurgePrivate(p.chunkTable(a.ClientIndex).ledgerKey(index)))
	}
	return p.purges.put(a.ClientIndex, marker{})
}

type chunkArgs struct {
	clientArgs
	Index int `json:"index"`
}

// queryChunk handles Chunk: it returns the bytes of one chunk from this peer's private collection.
func queryChunk(t *tx, a chunkArgs) ([]byte, error) {
	p, err := t.loadPoolAsActiveMember(a.Job)
	if err != nil {
		return nil, err
	}
	data, err := t.state.GetPrivate(p.chunkTable(a.ClientIndex).ledgerKey(a.Index))
	t.recordError(err)
	return data, cmp.Or(
		p.checkClientIndex(a.ClientIndex),
		codeMissing.errorUnless(len(data) > 0, "this peer holds no chunk %d of client %d", a.Index, a.ClientIndex),
	)
}
