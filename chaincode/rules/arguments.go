package rules

import (
	"bytes"
	"cmp"
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"
)

const (
	maxArgumentBytes = 256 << 10
	maxSettingsBytes = 32 << 10
	maxPurposeBytes  = 2000
	maxReasonBytes   = 200
	maxNestingDepth  = 4
	maxOrganisations = 32
	maxClients       = 1000
	maxRounds        = 100_000
	maxPageSize      = 100
	maxMetrics       = 64
	maxCounts        = 16_384
	maxDifficulty    = 32
	maxChunks        = 1024
	maxChunkBytes    = 999_999
	maxSafeInteger   = 1<<53 - 1 // the largest integer that every JSON parser represents exactly
)

var (
	idPattern     = regexp.MustCompile(`^[A-Za-z0-9_.-]{1,64}$`)
	namePattern   = regexp.MustCompile(`^\P{Cc}{1,64}$`)
	digestPattern = regexp.MustCompile(`^[0-9a-f]{64}$`)
	noncePattern  = regexp.MustCompile(`^[0-9]{1,20}$`)
	keyPattern    = regexp.MustCompile(`^([a-z_]+|0|[1-9][0-9]*)$`) // a field name or a client index
)

// jobRef identifies a job in an argument.
type jobRef struct {
	Job string `json:"job"`
}

// roundRef identifies a round in an argument. It is also the payload of every event.
type roundRef struct {
	jobRef
	Round int `json:"round"`
}

func (r jobRef) eventPayload() roundRef   { return roundRef{jobRef: r} }
func (r roundRef) eventPayload() roundRef { return r }

// decodeArgument decodes argument into target. It must be one JSON object that has no field unknown to target.
func decodeArgument(argument []byte, target any) error {
	if len(argument) > maxArgumentBytes {
		return codeInvalid.errorf("the argument has %d bytes, and the limit is %d", len(argument), maxArgumentBytes)
	}
	if !utf8.Valid(argument) || !json.Valid(argument) {
		return codeInvalid.errorf("the argument must be one JSON object, in UTF-8")
	}
	tokens := json.NewDecoder(bytes.NewReader(argument))
	tokens.UseNumber()
	if err := checkUnambiguous(tokens, "the argument", 0); err != nil {
		return err
	}
	decoder := json.NewDecoder(bytes.NewReader(argument))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(target); err != nil {
		return codeInvalid.errorf("the argument does not fit this function (%.200s)", err)
	}
	return nil
}

// checkUnambiguous traverses one valid JSON value. It refuses input that Go accepts but an auditor's parser might read
// differently: nulls, duplicate keys, and non-canonical spellings of a field ("Digest") or a client index ("01").
func checkUnambiguous(tokens *json.Decoder, field string, depth int) error {
	token, _ := tokens.Token()
	delimiter, nested := token.(json.Delim)
	if !nested {
		return codeInvalid.errorUnless(token != nil, "%.64s must not be null", field)
	}
	if depth == maxNestingDepth {
		return codeInvalid.errorf("%.64s is nested too deeply", field)
	}
	seen := map[string]bool{}
	for tokens.More() {
		innerField := field
		if delimiter == '{' {
			token, _ = tokens.Token()
			innerField, _ = token.(string)
			if seen[innerField] || field != "counts" && !keyPattern.MatchString(innerField) {
				return codeInvalid.errorf("the key %.64q is misspelt or given twice", innerField)
			}
			seen[innerField] = true
		}
		if err := checkUnambiguous(tokens, innerField, depth+1); err != nil {
			return err
		}
	}
	_, err := tokens.Token()
	return err
}

// checkID requires id to be usable as a key component and as a directory name.
func checkID(field, id string) error {
	return codeInvalid.errorUnless(idPattern.MatchString(id) && strings.Trim(id, ".") != "",
		"%s must be 1 to 64 letters, digits, '_', '.' or '-', and not dots alone", field)
}

// checkNames requires distinct names of 1 to 64 characters without control characters.
func checkNames(field string, names []string) error {
	return codeInvalid.errorUnless(allDistinct(names) && !slices.ContainsFunc(names, func(name string) bool {
		return !namePattern.MatchString(name)
	}), "%s must be distinct, of 1 to 64 characters, and free of control characters", field)
}

// checkDigest requires a SHA-256 digest in lower-case hex.
func checkDigest(field, digest string) error {
	return codeInvalid.errorUnless(digestPattern.MatchString(digest), "%s must be 64 lower-case hex digits", field)
}

// checkRange requires minimum <= value <= maximum.
func checkRange[N int | int64](field string, value, minimum, maximum N) error {
	return codeInvalid.errorUnless(minimum <= value && value <= maximum,
		"%s must be from %d to %d, not %d", field, minimum, maximum, value)
}

func checkLength(field, text string, maxBytes int) error {
	return codeInvalid.errorUnless(len(text) <= maxBytes, "%s has %d bytes, and the limit is %d", field, len(text), maxBytes)
}

// checkSubset requires values to be distinct elements of allowed. The message calls the allowed values description.
func checkSubset[V cmp.Ordered](field string, values, allowed []V, description string) error {
	return codeInvalid.errorUnless(len(values) <= len(allowed) && allDistinct(values) && len(difference(values, allowed)) == 0,
		"%s must name only %s, each once", field, description)
}

// checkRejections requires every key of rejections to be in clientIndices, and every reason to fit maxReasonBytes.
func checkRejections(rejections map[int]string, clientIndices []int, description string) error {
	rejectedIndices := sortedKeys(rejections)
	err := checkSubset("refused", rejectedIndices, clientIndices, description)
	for _, clientIndex := range rejectedIndices {
		err = cmp.Or(err, checkLength("a reason", rejections[clientIndex], maxReasonBytes))
	}
	return err
}
