"""Messages between workers of one machine, through the page cache.

gloo hands each message to two more threads, and where every core holds a worker those wait milliseconds for
their turn. Here the sender writes a file and rings a named pipe, and the receiver reads the file.
"""

import contextlib
import os
import select
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor


class Mail:
    def __init__(self, folder: Path, rank: int, size: int, timeout: float) -> None:
        """Every worker calls this, with a private folder that they share."""
        self._rank, self._turn, self._timeout = rank, 0, timeout
        self._boxes: dict[tuple[int, int], list[int]] = {}
        self._bells: dict[tuple[int, int], int] = {}
        self._peers = [peer for peer in range(size) if peer != rank]
        # Opening a pipe waits for its other end, so all open them in one order.
        for pair in sorted(pair for peer in self._peers for pair in ((rank, peer), (peer, rank))):
            stem = folder / "mail-{}-{}".format(*pair)
            # A worker is at most one message ahead of another, so two boxes take turns.
            self._boxes[pair] = [os.open(f"{stem}.{turn}", os.O_RDWR | os.O_CREAT, 0o600) for turn in (0, 1)]
            with contextlib.suppress(FileExistsError):
                os.mkfifo(stem, 0o600)
            self._bells[pair] = os.open(stem, os.O_WRONLY if pair[0] == rank else os.O_RDONLY)

    def exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Send `outgoing[w]` to worker w, and fill `incoming[w]` with what it sent. All are contiguous."""
        me, self._turn = self._rank, 1 - self._turn
        for peer in self._peers:
            message, done = _bytes(outgoing[peer]), 0
            while done < len(message):
                done += os.pwrite(self._boxes[me, peer][self._turn], message[done:], done)
            with contextlib.suppress(BrokenPipeError):  # reading will tell
                os.write(self._bells[me, peer], b"!")
        incoming[me].copy_(outgoing[me])
        for peer in self._peers:
            message = _bytes(incoming[peer])
            bell = select.poll()
            bell.register(self._bells[peer, me], select.POLLIN)
            if not bell.poll(self._timeout * 1000):
                raise RuntimeError(f"Timed out waiting for worker {peer}.")
            rang = os.read(self._bells[peer, me], 1)
            if not rang or os.preadv(self._boxes[peer, me][self._turn], [message], 0) < len(message):
                raise RuntimeError(f"Worker {peer} is gone.")  # as gloo does; an OSError would blame a file


def _bytes(tensor: Tensor) -> memoryview:
    return (
        tensor.detach().view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
    )
