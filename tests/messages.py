"""Asserting on what a message says, and not on how it is worded."""


def assert_told(output, *facts):
    """One line of this text, or one of these log messages, must hold all the facts."""
    lines = output.splitlines() if isinstance(output, str) else output
    assert any(all(str(fact) in line for fact in facts) for line in lines), f"no line has {facts}: {output}"
