"""A self-signed certificate for the loopback address."""

import subprocess


def make_certificate(directory):
    """Write a certificate and its private key to `directory`, and return both paths."""
    certificate_path = directory / "certificate.pem"
    key_path = directory / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    output_options = ["-keyout", key_path, "-out", certificate_path]
    subprocess.run([*command.split(), *output_options], check=True, capture_output=True)
    return certificate_path, key_path
