"""An emulator of GCS on loopback, with one bucket. It keeps its objects in the working folder."""

import signal

from gcp_storage_emulator.server import create_server

if __name__ == "__main__":
    create_server("127.0.0.1", 9000, in_memory=False, default_bucket="bucket").start()
    signal.pause()
