"""Makes and renews the stream's certificates. The keys are those of a Secret's data."""

import contextlib
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from backstop_core import names

AUTHORITY_LIFETIME = timedelta(days=3650)
BACKDATED = timedelta(hours=1)
"""For nodes whose clocks are behind."""
PEM = serialization.Encoding.PEM

Files = Mapping[str, bytes]


def expiry(files: Files) -> float:
    """When the server's certificate expires. Raises ValueError unless it has its key and an authority."""
    if missing := [name for name in ("tls.crt", "tls.key", "ca.crt") if not files.get(name)]:
        raise ValueError(f"{missing[0]} is missing")
    certificate = x509.load_pem_x509_certificate(files["tls.crt"])
    x509.load_pem_x509_certificates(files["ca.crt"])
    if serialization.load_pem_private_key(files["tls.key"], None).public_key() != certificate.public_key():
        raise ValueError("tls.key is not the key of tls.crt")
    return certificate.not_valid_after_utc.timestamp()


def renewed(files: Files, lifetime: float, now: float) -> Files:
    """New files if the certificate has under a third of `lifetime` left, or more than `lifetime`. Else the same."""
    with contextlib.suppress(ValueError):
        if lifetime / 3 < expiry(files) - now <= lifetime + BACKDATED.total_seconds():
            return files
    start = datetime.fromtimestamp(now, UTC)
    end = start + timedelta(seconds=lifetime)
    if not (found := _authority(files, end)):
        key = ec.generate_private_key(ec.SECP256R1())
        usage = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
        name = x509.Name.from_rfc4514_string(f"CN=gpu-backstop {now:.0f}")
        builder = _builder(name, name, key, start, start + AUTHORITY_LIFETIME).add_extension(usage, critical=True)
        found = builder.add_extension(x509.BasicConstraints(True, 0), critical=True).sign(key, hashes.SHA256()), key
    authority, signer = found
    key = ec.generate_private_key(ec.SECP256R1())
    builder = _builder(x509.Name.from_rfc4514_string(f"CN={names.RECONCILER}"), authority.subject, key, start, end)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(names.SERVER_NAME)]), critical=False)
    builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    return {
        "ca.crt": authority.public_bytes(PEM),
        "ca.key": _pem(signer),
        "tls.crt": builder.sign(signer, hashes.SHA256()).public_bytes(PEM),
        "tls.key": _pem(key),
    }


def _authority(files: Files, until: datetime) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey] | None:
    try:
        certificate = x509.load_pem_x509_certificate(files.get("ca.crt", b""))
        key = serialization.load_pem_private_key(files.get("ca.key", b""), None)
    except ValueError:
        return None
    if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certificate.public_key():
        return None
    return (certificate, key) if certificate.not_valid_after_utc > until else None


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, start: datetime, end: datetime
) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), start - BACKDATED, end
    )


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
