// Command chaincode serves Fedloom's contract to Fabric peers, as a service behind mutual TLS.
package main

import (
	"fmt"
	"log"
	"os"

	"github.com/hyperledger/fabric-chaincode-go/v2/shim"

	"fedloom/chaincode/contract"
)

func main() {
	server, err := newServer(os.Getenv)
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(server.Start())
}

// newServer builds the chaincode server from environment variables. All are required, so TLS cannot be disabled by
// mistake.
func newServer(getenv func(string) string) (*shim.ChaincodeServer, error) {
	server := &shim.ChaincodeServer{
		Address: getenv("CHAINCODE_ADDRESS"),
		CCID:    getenv("CHAINCODE_ID"),
		CC:      contract.Contract{},
	}
	if server.Address == "" || server.CCID == "" {
		return nil, fmt.Errorf("set CHAINCODE_ADDRESS to the host:port to listen on, and CHAINCODE_ID to the package id")
	}
	for _, file := range []struct {
		variable string
		content  *[]byte
	}{
		{"CHAINCODE_TLS_CERT", &server.TLSProps.Cert},
		{"CHAINCODE_TLS_KEY", &server.TLSProps.Key},
		{"CHAINCODE_TLS_CLIENT_CA", &server.TLSProps.ClientCACerts},
	} {
		var err error
		if *file.content, err = os.ReadFile(getenv(file.variable)); err != nil {
			return nil, fmt.Errorf("set %s to the path of a PEM file: %w", file.variable, err)
		}
	}
	return server, nil
}
