"""A site's key, and the coordinator's key with the certificate that invitations carry."""

import ipaddress
from datetime import timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedrobust.core.files import write_text
from fedrobust.core.stored import now

KEY_FILE = "key.pem"
CERTIFICATE_FILE = "certificate.pem"
_VALID = timedelta(days=3650)


def own_key(folder: Path) -> bytes:
    """Made at the first call."""
    path = folder / KEY_FILE
    if not path.exists():
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        write_text(path, ec.generate_private_key(ec.SECP384R1()).private_bytes(*form).decode(), durable=True)
    path.chmod(0o600)
    return path.read_bytes()


def write_certificate(folder: Path, host: str) -> None:
    """Self-signed: a site trusts this one certificate, and no authority."""
    key = serialization.load_pem_private_key(own_key(folder), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    name = x509.Name.from_rfc4514_string("CN=fedrobust coordinator")
    try:
        subject: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        subject = x509.DNSName(host)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now() - timedelta(days=1), now() + _VALID
    )
    certificate = builder.add_extension(x509.SubjectAlternativeName([subject]), False).sign(key, hashes.SHA256())
    write_text(folder / CERTIFICATE_FILE, certificate.public_bytes(serialization.Encoding.PEM).decode(), durable=True)


def fingerprint(certificate: str) -> str:
    """For two people to compare. Raises ValueError for text that is no certificate."""
    return x509.load_pem_x509_certificate(certificate.encode()).fingerprint(hashes.SHA256()).hex()[:32]
