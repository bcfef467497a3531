package contract

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"math/big"
	"strings"
	"testing"

	"github.com/hyperledger/fabric-chaincode-go/v2/shim"
	"github.com/hyperledger/fabric-protos-go-apiv2/msp"
	"google.golang.org/protobuf/proto"

	"fedloom/chaincode/rules"
)

func serialiseIdentity(certificate []byte) []byte {
	identity, _ := proto.Marshal(&msp.SerializedIdentity{Mspid: "Org1", IdBytes: certificate})
	return identity
}

func newCreator(t *testing.T, units ...string) []byte {
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: "ward 7", OrganizationalUnit: units}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		t.Fatal(err)
	}
	return serialiseIdentity(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
}

func TestCertificateDeterminesCallerAndRole(t *testing.T) {
	for units, role := range map[string]rules.Role{
		"admin": rules.Admin, "client aggregator": rules.Aggregator, "client node": rules.Node,
	} {
		caller, err := parseCaller(newCreator(t, strings.Fields(units)...))
		if expected := (rules.Caller{Organisation: "Org1", Name: "ward 7", Role: role}); caller != expected {
			t.Errorf("%s: got %v, %v", units, caller, err)
		}
	}
}

func TestCallerWithoutExactlyOneRoleIsRefused(t *testing.T) {
	creators := [][]byte{nil, {0xff}, serialiseIdentity([]byte("text")), serialiseIdentity(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE"}))}
	for _, units := range []string{
		"", "client", "node", "peer", "Admin", "admin client", "admin node", "client+node", "client node aggregator",
	} {
		creators = append(creators, newCreator(t, strings.Fields(units)...))
	}
	for i, identity := range creators {
		if caller, err := parseCaller(identity); err == nil || !strings.HasPrefix(err.Error(), "forbidden: ") {
			t.Errorf("creator %d: got %v, %v", i, caller, err)
		}
	}
}

// argsOnlyStub implements only GetArgs. Every other stub method panics.
type argsOnlyStub struct {
	shim.ChaincodeStubInterface
	count int
}

func (s argsOnlyStub) GetArgs() [][]byte { return make([][]byte, s.count) }

func TestFunctionTakesExactlyOneArgument(t *testing.T) {
	for _, count := range []int{0, 1, 3} {
		if response := (Contract{}).Invoke(argsOnlyStub{count: count}); !strings.HasPrefix(response.Message, "invalid: ") {
			t.Errorf("%d arguments: %v", count, response)
		}
	}
}

func TestPanicFailsOnlyItsCall(t *testing.T) {
	response := Contract{}.Invoke(argsOnlyStub{count: 2})
	if response.Status != shim.ERROR || !strings.HasPrefix(response.Message, "the chaincode failed") {
		t.Error(response)
	}
}
