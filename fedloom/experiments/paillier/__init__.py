"""The Paillier privacy mode, which exists only in simulation."""
