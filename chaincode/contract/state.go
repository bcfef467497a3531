package contract

import (
	"errors"

	"github.com/hyperledger/fabric-chaincode-go/v2/shim"

	"fedloom/chaincode/rules"
)

const (
	chaincodeName  = "fedloom"
	collectionName = "samples"
)

// peerState implements rules.State on top of a peer's chaincode stub.
type peerState struct{ stub shim.ChaincodeStubInterface }

func (s peerState) Get(keys ...string) ([][]byte, error) { return s.stub.GetMultipleStates(keys...) }

func (s peerState) Put(key string, value []byte) error { return s.stub.PutState(key, value) }

func (s peerState) EmitEvent(name string, payload []byte) error {
	return s.stub.SetEvent(name, payload)
}

func (s peerState) GetPrivate(key string) ([]byte, error) {
	return s.stub.GetPrivateData(collectionName, key)
}

func (s peerState) PurgePrivate(key string) error {
	return s.stub.PurgePrivateData(collectionName, key)
}

func (s peerState) PutPrivate(key string, value []byte) error {
	return s.stub.PutPrivateData(collectionName, key, value)
}

func (s peerState) ListKeys(startKey, endKey string, limit int) ([]string, error) {
	page, _, err := s.stub.GetStateByRangeWithPagination(startKey, endKey, int32(limit), "")
	if err != nil {
		return nil, err
	}
	defer page.Close()
	var keys []string
	for page.HasNext() {
		entry, err := page.Next()
		if err != nil {
			return nil, err
		}
		keys = append(keys, entry.Key)
	}
	return keys, nil
}

func (s peerState) QueryTrainingChannel(function string, argument []byte) ([]byte, error) {
	response := s.stub.InvokeChaincode(chaincodeName, [][]byte{[]byte(function), argument}, rules.TrainingChannel)
	if response.Status != shim.OK {
		// The shim puts its own errors in the payload, and the chaincode's refusals in the message.
		return nil, errors.New(response.Message + string(response.Payload))
	}
	return response.Payload, nil
}
