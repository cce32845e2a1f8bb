"""The server's certificate, and the keys by which it knows the sites."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec

from iff_fcu_app.core.errors import InputError
from iff_fcu_app.runtime.environment import LOOPBACK

VALID_DAYS = 5 * 365
KEYGEN = "`ssh-keygen -t ecdsa -b 384 -N '' -f site.key` makes site.key and site.key.pub."
USES = ["digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement"]
USES += ["key_cert_sign", "crl_sign", "encipher_only", "decipher_only"]


def certificates(host: str) -> dict[str, bytes]:
    """By file name. The authority's key is thrown away, so nobody can pose as the server with it."""
    authority, server, now = _new_key(), _new_key(), datetime.now(UTC)

    def signed(name: str, key: ec.EllipticCurvePrivateKey, *more: x509.ExtensionType) -> bytes:
        use = "key_cert_sign" if key is authority else "digital_signature"
        builder = x509.CertificateBuilder(
            x509.Name.from_rfc4514_string("CN=iff-fcu authority"),
            x509.Name.from_rfc4514_string(f"CN=iff-fcu {name}"),
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(days=1),
            now + timedelta(days=VALID_DAYS),
        )
        builder = builder.add_extension(x509.BasicConstraints(key is authority, None), critical=True)
        builder = builder.add_extension(x509.KeyUsage(**{each: each == use for each in USES}), critical=True)
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
            *more,
        ):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(authority, hashes.SHA384()).public_bytes(forms.Encoding.PEM)

    names = x509.SubjectAlternativeName(map(_subject, dict.fromkeys([host, LOOPBACK, "localhost"])))
    return {
        "ca.crt": signed("authority", authority),
        "server.crt": signed("server", server, names, x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH])),
        "server.key": server.private_bytes(
            forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
        ),
    }


def site_keys() -> tuple[bytes, str]:
    """The private and the public one, as OpenSSH writes them."""
    key = _new_key()
    private = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption())
    return private, as_line(key.public_key())


def public_key(text: str, source: object) -> ec.EllipticCurvePublicKey:
    if "PRIVATE KEY" in text:
        raise InputError(f"{source} is a private key, which should stay at its site. Give the .pub file.")
    try:
        key = forms.load_ssh_public_key(text.strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{source} is not an ECDSA public key in OpenSSH's format. {KEYGEN}")
    return key


def check_private_key(content: bytes, source: object) -> None:
    try:
        key = forms.load_ssh_private_key(content, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{source} is not an ECDSA private key without a passphrase. {KEYGEN}")


def as_line(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH).decode()


def as_pem(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo)


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _subject(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)
