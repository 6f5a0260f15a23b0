"""What a run tells people while it goes: its metrics and its progress."""

__all__: list[str] = []
