package main

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestServerRequiresEverySettingAndMutualTLS(t *testing.T) {
	environment := map[string]string{"CHAINCODE_ADDRESS": "127.0.0.1:0", "CHAINCODE_ID": "fedloom:1"}
	for _, name := range []string{"CERT", "KEY", "CLIENT_CA"} {
		path := filepath.Join(t.TempDir(), name)
		if err := os.WriteFile(path, []byte(name), 0o600); err != nil {
			t.Fatal(err)
		}
		environment["CHAINCODE_TLS_"+name] = path
	}
	server, err := newServer(func(name string) string { return environment[name] })
	if err != nil {
		t.Fatal(err)
	}
	if tls := server.TLSProps; tls.Disabled || string(tls.Cert) != "CERT" || string(tls.Key) != "KEY" || string(tls.ClientCACerts) != "CLIENT_CA" {
		t.Errorf("TLS is set up as %+v", tls)
	}
	for omitted := range environment {
		remaining := maps.Clone(environment)
		delete(remaining, omitted)
		if _, err := newServer(func(name string) string { return remaining[name] }); err == nil || !strings.Contains(err.Error(), omitted) {
			t.Errorf("without %s: %v", omitted, err)
		}
	}
}
