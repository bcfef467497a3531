// Package contract connects the rules to Fabric's shim. It decides nothing itself.
package contract

import (
	"errors"
	"fmt"
	"log"
	"runtime/debug"

	"github.com/hyperledger/fabric-chaincode-go/v2/shim"
	"github.com/hyperledger/fabric-protos-go-apiv2/peer"

	"fedloom/chaincode/rules"
)

// Contract implements shim.Chaincode. The same chaincode runs on both channels.
type Contract struct{}

// Init does nothing: the contract has no initial state.
func (Contract) Init(shim.ChaincodeStubInterface) *peer.Response { return shim.Success(nil) }

// Invoke runs one call. It recovers from a panic and fails only that call, because the shim would exit the process.
func (Contract) Invoke(stub shim.ChaincodeStubInterface) (response *peer.Response) {
	defer func() {
		if cause := recover(); cause != nil {
			log.Printf("panic: %v\n%s", cause, debug.Stack())
			response = shim.Error(fmt.Sprintf("the chaincode failed (%v)", cause))
		}
	}()
	payload, err := invokeRules(stub)
	if err != nil {
		return shim.Error(err.Error())
	}
	return shim.Success(payload)
}

// invokeRules builds a rules.Call from the stub, runs it and returns the response payload.
func invokeRules(stub shim.ChaincodeStubInterface) ([]byte, error) {
	args := stub.GetArgs()
	if len(args) != 2 {
		return nil, errors.New("invalid: pass a function's name and exactly one argument, a JSON object")
	}
	creator, err := stub.GetCreator()
	if err != nil {
		return nil, err
	}
	caller, err := parseCaller(creator)
	if err != nil {
		return nil, err
	}
	transient, err := stub.GetTransient()
	if err != nil {
		return nil, err
	}
	stub.StartWriteBatch()
	return rules.Invoke(peerState{stub}, rules.Call{
		Channel:  stub.GetChannelID(),
		Function: string(args[0]),
		Argument: args[1],
		Caller:   caller,
		Chunk:    transient["chunk"],
	})
}
