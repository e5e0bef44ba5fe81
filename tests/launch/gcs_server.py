"""An emulator of GCS on loopback, with one bucket. It keeps its objects in the working folder."""

import signal

from gcp_storage_emulator.server import create_server

if __name__ == "__main__":
    # It stops between requests, since a kill could cut short its index of the objects.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with create_server("127.0.0.1", 9000, in_memory=False, default_bucket="bucket"):
        signal.sigwait([signal.SIGTERM])
