# The network of `fedloom network up`, with its peers and orderers in Fabric's official images.
# The service `fedloom` writes their keys and configuration from fabric-network/, and runs the rest.
name: fedloom

x-server: &server
  network_mode: host
  volumes: ["network:/net"]
  restart: unless-stopped
  depends_on:
    fedloom: {condition: service_healthy}
  environment:
    FABRIC_CFG_PATH: .
    FABRIC_LOGGING_SPEC: warning

x-peer: &peer
  <<: *server
  image: hyperledger/fabric-peer:3.1.5
  entrypoint: [sh, -c, 'umask 077 && cd "$$0" && exec peer node start']

x-orderer: &orderer
  <<: *server
  image: hyperledger/fabric-orderer:3.1.5
  entrypoint: [sh, -c, 'umask 077 && cd "$$0" && exec orderer']

services:
  fedloom:
    build: .
    command: [network, up, --containers, /net]
    init: true
    network_mode: host
    volumes: ["network:/net"]
    restart: unless-stopped
    # Healthy once the servers' files are written. It then waits for the servers.
    healthcheck:
      test: [CMD, test, -f, /net/programs.json]
      interval: 1s
      retries: 120

  org1-peer0: {<<: *peer, command: [/net/Org1/peer0]}
  org1-peer1: {<<: *peer, command: [/net/Org1/peer1]}
  org1-orderer0: {<<: *orderer, command: [/net/Org1/orderer0]}
  org1-orderer1: {<<: *orderer, command: [/net/Org1/orderer1]}
  org2-peer0: {<<: *peer, command: [/net/Org2/peer0]}
  org2-peer1: {<<: *peer, command: [/net/Org2/peer1]}
  org2-orderer0: {<<: *orderer, command: [/net/Org2/orderer0]}
  org2-orderer1: {<<: *orderer, command: [/net/Org2/orderer1]}
  org3-peer0: {<<: *peer, command: [/net/Org3/peer0]}
  org3-peer1: {<<: *peer, command: [/net/Org3/peer1]}
  org3-orderer0: {<<: *orderer, command: [/net/Org3/orderer0]}

volumes:
  network:
