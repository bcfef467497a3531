from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature, encode_dss_signature
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom.ledger.signatures import P256_ORDER, Signer, verify_signature

KEY = ec.derive_private_key(2024, ec.SECP256R1())
PEM = KEY.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


@settings(derandomize=True, deadline=None)
@given(st.binary())
def test_a_signature_has_a_low_s_and_its_high_s_form_is_rejected(message):
    signature = Signer("Org1", b"", PEM).sign_message(message)
    r, s = decode_dss_signature(signature)
    assert s <= P256_ORDER // 2
    assert verify_signature(KEY.public_key(), message, signature)
    assert not verify_signature(KEY.public_key(), message, encode_dss_signature(r, P256_ORDER - s))
    assert not verify_signature(KEY.public_key(), message + b"!", signature)
