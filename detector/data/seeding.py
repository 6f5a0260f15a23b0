"""Randomness keyed by where it is used, so that no draw depends on the draws before it."""

import secrets
import zlib

import numpy as np

from detector import distributed


def keyed_rng(seed: int, purpose: str, *place: int) -> np.random.Generator:
    """Return a generator of its own for this seed, purpose and place. Neighbouring keys share nothing."""
    key = (zlib.crc32(purpose.encode()), *place)
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=key))


def keyed_seed(seed: int, purpose: str, *place: int) -> int:
    """Return a 63-bit seed of its own for this seed, purpose and place."""
    return draw_seed(keyed_rng(seed, purpose, *place))


def draw_seed(rng: np.random.Generator) -> int:
    """Draw a 63-bit seed."""
    return int(rng.integers(2**63))


def shared_seed() -> int:
    """Return a fresh seed that every rank agrees on. All ranks must call it."""
    return distributed.broadcast(secrets.randbits(31))
