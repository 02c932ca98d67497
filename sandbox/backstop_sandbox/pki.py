"""Throw-away keys for servers on loopback."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

Key = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey


def write_keys(folder: Path) -> None:
    """Writes ca.crt and ca.key, and tls.crt and tls.key for 127.0.0.1.

    Kueue replaces an authority that is not RSA or lacks its names, which would break its conversion webhook.
    """
    authority, server = rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)

    def certificate(name: str, key: Key, *hosts: x509.GeneralName) -> x509.CertificateBuilder:
        return (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .issuer_name(x509.Name.from_rfc4514_string("CN=sandbox-ca"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(hours=1))
            .not_valid_after(now + timedelta(days=365))
            .add_extension(x509.BasicConstraints(key is authority, None), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), False)
            .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        )

    signing = x509.KeyUsage(True, False, False, False, False, True, False, False, False)
    # The second is the Service `kubernetes`, at which a real kubelet's pods look for the API server.
    addresses = (x509.IPAddress(ipaddress.ip_address(address)) for address in ("127.0.0.1", "10.96.0.1"))
    hosts = *addresses, x509.DNSName("kueue-webhook-service.kueue-system.svc")
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    folder.mkdir(parents=True, exist_ok=True)
    pairs: list[tuple[str, Key, x509.CertificateBuilder]] = [
        ("ca", authority, certificate("sandbox-ca", authority, x509.DNSName("kueue-ca")).add_extension(signing, True)),
        ("tls", server, certificate("sandbox", server, *hosts)),
    ]
    for name, key, builder in pairs:
        (folder / f"{name}.crt").write_bytes(builder.sign(authority, hashes.SHA256()).public_bytes(pem))
        (folder / f"{name}.key").write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.TraditionalOpenSSL, plain)
        )
