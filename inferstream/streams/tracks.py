"""The names of tracks, and how a checkpoint's are carried over when the configuration has changed. Pure.

A checkpoint counts the requests of a track that it does not name as answered. So a backlog must pass to every track
that its requests may now be on. Where that is more than one, replies may repeat, but none is skipped.
"""

from collections.abc import Mapping

from inferstream.streams.checkpoint import Backlog, Checkpoint

_SOURCE = "source:"


def track_name(format: str, model: str | None) -> str:
    """`model` is as the request names it."""
    return f"{format}/{model or ''}"


def inherit(checkpoint: Checkpoint, formats: Mapping[str, str]) -> Checkpoint:
    """`checkpoint` in the tracks of `formats`, each of which comes with the model of a request that names none."""
    old = checkpoint.context.formats if checkpoint.context else None
    if old is None:
        sources = [track.partition("/") for track in checkpoint.backlogs if track.startswith(_SOURCE)]
        old = {name: model for name, _, model in sources} or dict(formats)
    backlogs: dict[str, Backlog] = {}
    for track, backlog in checkpoint.backlogs.items():
        heirs = _heirs(track, old, formats)
        if heirs is None:
            return Checkpoint(checkpoint.offset)
        for heir in heirs:
            backlogs[heir] = _union(backlog, backlogs.get(heir, backlog))
    return Checkpoint(checkpoint.read, backlogs)


def _heirs(track: str, old: Mapping[str, str], now: Mapping[str, str]) -> set[str] | None:
    """The tracks that the requests of `track` are on now, or None if there is no telling."""
    owner = next((name for name in old if track.startswith(f"{name}/")), None)
    if owner is None:
        return None
    model = track.removeprefix(f"{owner}/")
    added = [name for name in now if name not in old]
    names = [owner] if owner in now else [name for name in added if now[name] == old[owner]] or added
    if any(name.startswith(_SOURCE) != owner.startswith(_SOURCE) for name in names):
        return None
    by_default = {track_name(name, now[name]) for name in names}
    if owner.startswith(_SOURCE):
        return by_default
    return {track_name(name, model) for name in names} | (by_default if model == old[owner] else set())


def _union(one: Backlog, other: Backlog) -> Backlog:
    start = min(one.start, other.start)
    return Backlog(frozenset(offset for offset in one.passed | other.passed if offset < start), start)
