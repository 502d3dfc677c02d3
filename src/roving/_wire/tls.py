"""Credentials for one attempt at a run: two certificates, each trusted by the other side alone."""

import contextlib
import hashlib
import os
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field

KNOCK_BYTES = 16


@dataclass(frozen=True)
class Credentials:
    """One side's key and certificate, and the certificate that the other side must show."""

    key: str = field(repr=False)
    certificate: str = field(repr=False)
    trusted: str = field(repr=False)

    @property
    def knock(self) -> bytes:
        """What a job sends before TLS begins, so that a stranger costs the driver no memory.

        It crosses in the clear, and so proves nothing: that is left to the certificates.
        """
        both = "".join(sorted((self.certificate, self.trusted)))
        return hashlib.sha256(both.encode()).digest()[:KNOCK_BYTES]

    def context(self, *, server: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # The one trusted certificate is the identity.
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.trusted)
        with _as_path(self.certificate) as certificate, _as_path(self.key) as key:
            context.load_cert_chain(certificate, key)
        if server:
            context.num_tickets = 0
        return context


def issue() -> tuple[Credentials, Credentials]:
    """New credentials for a driver, and for its jobs."""
    driver_key, driver = _self_signed("roving driver")
    job_key, job = _self_signed("roving job")
    return Credentials(driver_key, driver, job), Credentials(job_key, job, driver)


def _self_signed(name: str) -> tuple[str, str]:
    from datetime import datetime

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # The driver's key dies with it, so dates would only add a way for a bad clock to fail.
        .not_valid_before(datetime(1970, 1, 2))
        .not_valid_after(datetime(9999, 12, 31))
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return private.decode(), certificate.public_bytes(Encoding.PEM).decode()


@contextlib.contextmanager
def _as_path(text: str) -> Iterator[str]:
    """`ssl` reads keys from paths alone. A pipe has one, and never touches a disk."""
    reader, writer = os.pipe()
    try:
        with open(writer, "w") as file:
            file.write(text)
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)
