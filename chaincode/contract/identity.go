package contract

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"slices"
	"strings"

	"github.com/hyperledger/fabric-protos-go-apiv2/msp"
	"google.golang.org/protobuf/proto"

	"fedloom/chaincode/rules"
)

// roleUnits maps each role to its sorted organisational units. A certificate must carry exactly one of these sets.
var roleUnits = map[rules.Role][]string{
	rules.Admin:      {"admin"},
	rules.Aggregator: {"aggregator", "client"},
	rules.Node:       {"client", "node"},
}

// parseCaller extracts the caller from a serialised identity, whose certificate the peer has already verified.
func parseCaller(creator []byte) (rules.Caller, error) {
	errUnreadable := errors.New("forbidden: the caller has no readable X.509 certificate")
	var identity msp.SerializedIdentity
	if proto.Unmarshal(creator, &identity) != nil {
		return rules.Caller{}, errUnreadable
	}
	block, _ := pem.Decode(identity.IdBytes)
	if block == nil {
		return rules.Caller{}, errUnreadable
	}
	certificate, err := x509.ParseCertificate(block.Bytes)
	if err != nil {
		return rules.Caller{}, errUnreadable
	}
	units := certificate.Subject.OrganizationalUnit
	slices.Sort(units)
	for role, expected := range roleUnits {
		if slices.Equal(units, expected) {
			return rules.Caller{Organisation: identity.Mspid, Name: certificate.Subject.CommonName, Role: role}, nil
		}
	}
	return rules.Caller{}, errors.New("forbidden: a certificate's units must be admin, client+aggregator or client+node, not " +
		strings.Join(units, "+"))
}
