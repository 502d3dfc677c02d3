"""Credentials for one attempt at a run: two certificates, each trusted by the other side alone."""

import hashlib
import ssl
from dataclasses import dataclass, field

from roving._runner.bootstrap import tls_context

PREAMBLE_BYTES = 16


@dataclass(frozen=True)
class Credentials:
    """One side's key and certificate, and the certificate that the other side must show."""

    key: str = field(repr=False)
    certificate: str = field(repr=False)
    trusted: str = field(repr=False)

    @property
    def preamble(self) -> bytes:
        """The bytes that a job sends before TLS, so that other callers cost the driver no memory.

        They cross in the clear, and so prove nothing: that is left to the certificates.
        """
        both = "".join(sorted((self.certificate, self.trusted)))
        return hashlib.sha256(both.encode()).digest()[:PREAMBLE_BYTES]

    def context(self, *, server: bool) -> ssl.SSLContext:
        return tls_context(self.key, self.certificate, self.trusted, server)


def issue() -> tuple[Credentials, Credentials]:
    """Make new credentials, and return the driver's and its jobs'."""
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
