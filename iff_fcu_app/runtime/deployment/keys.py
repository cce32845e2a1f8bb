"""Makes the server's certificate, and makes and reads the keys by which the server knows the sites."""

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
# The arguments of x509.KeyUsage, all of which must be given.
USES = [
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "key_cert_sign",
    "crl_sign",
    "encipher_only",
    "decipher_only",
]


def certificates(host: str) -> dict[str, bytes]:
    """Return the contents of ca.crt, server.crt and server.key for a server at `host`, by file name.

    The authority's key is thrown away, so nobody can pose as the server with it.
    """
    authority_key = _new_key()
    server_key = _new_key()
    now = datetime.now(UTC)

    def signed(name: str, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        is_authority = key is authority_key
        allowed_use = "key_cert_sign" if is_authority else "digital_signature"
        usage = x509.KeyUsage(**{use: use == allowed_use for use in USES})
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=iff-fcu authority"),
            subject_name=x509.Name.from_rfc4514_string(f"CN=iff-fcu {name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=VALID_DAYS),
        )
        builder = builder.add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        builder = builder.add_extension(usage, critical=True)
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(authority_key, hashes.SHA384()).public_bytes(forms.Encoding.PEM)

    distinct_hosts = dict.fromkeys([host, LOOPBACK, "localhost"])
    names = x509.SubjectAlternativeName([_subject(name) for name in distinct_hosts])
    return {
        "ca.crt": signed("authority", authority_key),
        "server.crt": signed("server", server_key, names, x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH])),
        "server.key": server_key.private_bytes(
            forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
        ),
    }


def host_in(certificate: bytes) -> str:
    """Return the host for which `certificates` has made the server's `certificate`."""
    extensions = x509.load_pem_x509_certificate(certificate).extensions
    return str(extensions.get_extension_for_class(x509.SubjectAlternativeName).value[0].value)


def site_keys() -> tuple[bytes, str]:
    """Return a new private key for a site, and its public key, both as OpenSSH writes them."""
    key = _new_key()
    private = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption())
    return private, as_line(key.public_key())


def public_key(text: str, source: object) -> ec.EllipticCurvePublicKey:
    """Return the ECDSA public key in OpenSSH's `text`, or raise an InputError that names its `source`."""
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
    """Raise an InputError that names `source`, unless `content` is an ECDSA key without a passphrase."""
    try:
        key = forms.load_ssh_private_key(content, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{source} is not an ECDSA private key without a passphrase. {KEYGEN}")


def as_line(key: ec.EllipticCurvePublicKey) -> str:
    """Return `key` as one line in OpenSSH's format, which is how server.toml holds it."""
    return key.public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH).decode()


def as_pem(key: ec.EllipticCurvePublicKey) -> bytes:
    """Return `key` in PEM format, which is how the SuperLink registers it."""
    return key.public_bytes(forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo)


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _subject(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)
